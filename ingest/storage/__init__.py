"""Where bytes live: a folder or a bucket."""
