"""The caller's side of the pipeline: from what a user gives to results. Start at `pipeline.py`."""
