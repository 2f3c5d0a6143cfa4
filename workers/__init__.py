"""The programs built on `ingest`."""
