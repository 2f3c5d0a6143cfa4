"""One version's job, from scanned files to a commit."""
