"""Gives a watched model its aliases and tags, without undoing what somebody has done since it came.

A watcher adds every model again at each start, and whenever a file's owner or mode changes. If it labelled
those as new ones, it would undo a rollback.
"""

import math
import time

from anyio import to_thread

from ingest import Pipeline, Result
from ingest.registry.format.labels import NewLabels
from ingest.sources.watched import Stamps
from workers.logs import log


class Labeller:
    """Chooses among the `labels` of one watcher."""

    def __init__(self, pipeline: Pipeline, labels: NewLabels) -> None:
        self._pipeline, self._labels = pipeline, labels
        self._started = time.time_ns()

    async def before(self, name: str, stamps: Stamps) -> NewLabels:
        """The labels that are right whether or not the files turn out to be new."""
        if not self._labels:
            return self._labels
        written = max((state.stamp.mtime_ns for state in stamps.values() if state), default=0)
        return await to_thread.run_sync(self._unchanged_since, name, written)

    async def after(self, result: Result, stamps: Stamps, given: NewLabels) -> None:
        """Give a new version the rest. A file that is renamed into place keeps the time of its writing."""
        if result.status != "published" or not result.version or given == self._labels:
            return
        arrived = max((state.stamp.ctime_ns for state in stamps.values() if state), default=0)
        since = math.inf if arrived >= self._started else arrived
        due = await to_thread.run_sync(self._unchanged_since, result.name, since)
        labels = NewLabels(given.aliases + due.aliases, self._labels.tags)
        add_labels = self._pipeline.registry.backend.add_labels
        await to_thread.run_sync(add_labels, result.name, result.version, labels, self._pipeline.policy)
        if held := sorted({*self._labels.aliases} - {*labels.aliases}):
            log.warning(
                "the files are older than an alias's last change, so it stays",
                model=result.name,
                aliases=held,
            )

    def _unchanged_since(self, name: str, time_ns: float) -> NewLabels:
        """The aliases with no later change, and the tags that the latest version has not had and lost."""
        history = self._pipeline.registry.repository.history(name)
        events = (now := history.labels_if_sound()).events()
        changed = {event.alias for event in events if event.time.timestamp() * 1e9 > time_ns}
        number = latest.manifest.version if events and (latest := history.latest_if_sound()) else 0
        had = {tag for event in events if event.version == number for tag in event.tags.items()}
        lost = had - now.tags.get(number, {}).items()
        return NewLabels(
            tuple(alias for alias in self._labels.aliases if alias not in changed),
            {key: value for key, value in self._labels.tags.items() if (key, value) not in lost},
        )
