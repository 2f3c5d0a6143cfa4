"""Where bytes live: a folder, a bucket or a service."""
