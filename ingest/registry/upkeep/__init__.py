"""Work on a whole registry: gc, verify, prune, copy, mirror and restore."""
