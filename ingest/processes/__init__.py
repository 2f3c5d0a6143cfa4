"""The pool of worker processes, with its limits. Workers import this package, so it loads nothing itself."""
