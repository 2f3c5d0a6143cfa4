"""Ingests the models in a folder, and then whatever arrives there or changes."""

from workers.config import WatchSettings
from workers.watch.watcher import Watcher, watch

__all__ = ["WatchSettings", "Watcher", "watch"]
