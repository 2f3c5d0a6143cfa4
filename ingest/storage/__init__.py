"""Objects under keys, in a folder or a bucket."""
