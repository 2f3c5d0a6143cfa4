"""Keeps a symbolic link on the export of whatever a ref names."""
