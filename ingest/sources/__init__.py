"""What to ingest: files, folders, URLs and streams, and the names that their models get."""
