"""The worker's side of the pipeline: from a source to a draft. Start at `drafts.py`."""
