"""Work on a whole registry: gc, verify, prune, copy and mirror."""
