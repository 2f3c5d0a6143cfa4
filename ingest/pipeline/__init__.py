"""Async orchestration over worker processes. Workers import this package too, so it loads nothing itself."""
