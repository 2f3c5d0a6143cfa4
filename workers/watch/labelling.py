"""Gives a watched model its aliases and tags, without undoing what somebody has done since it came.

A watcher adds every model again at each start, and whenever a file's owner or mode changes. If it labelled
those as new ones, it would undo a rollback.
"""

import time

from anyio import to_thread

from ingest import Manifest, Pipeline, Result
from ingest.registry.format.history import History
from ingest.registry.format.labels import NewLabels
from ingest.registry.format.records import Record, Tombstone
from ingest.sources.watched import Stamps
from ingest.storage.stamps import Stamp
from workers.logs import log


class Labeller:
    """Chooses among the `labels` of one watcher."""

    def __init__(self, pipeline: Pipeline, labels: NewLabels) -> None:
        self._pipeline, self._labels = pipeline, labels
        self._started = time.time_ns()
        self._added: dict[str, set[Stamp]] = {}
        """The files that were last added as each model, with no ctime."""

    async def before(self, name: str, stamps: Stamps) -> NewLabels:
        """The labels that are right whether or not the files turn out to be new."""
        if not self._labels:
            return self._labels
        return await to_thread.run_sync(self._unchanged_since, name, _written(stamps))

    async def after(self, result: Result, stamps: Stamps, given: NewLabels) -> None:
        """Give the labels that `before` held back, if the files did arrive after their last change.

        A file that is renamed into place keeps the time of its writing, so `before` can take it for older.
        An unchanged version may be one that a watcher published just before it was killed.
        """
        if not self._labels or not result.version:
            return
        files = {state.stamp._replace(ctime_ns=0) for state in stamps.values() if state}
        if given != self._labels:
            are_other_files = files != self._added.get(result.name)
            await to_thread.run_sync(self._add_rest, result, result.version, stamps, given, are_other_files)
        self._added[result.name] = files

    def _add_rest(
        self, result: Result, number: int, stamps: Stamps, given: NewLabels, are_other_files: bool
    ) -> None:
        registry, is_new = self._pipeline.registry, result.status == "published"
        arrived = max((state.stamp.ctime_ns for state in stamps.values() if state), default=0)
        if is_new and are_other_files and arrived >= self._started:
            due = self._labels
        elif (due := self._unchanged_since(result.name, arrived)).aliases:
            # A change of the files' owner or mode looks like an arrival, unless the registry had them before.
            manifest = registry.open(f"{result.name}@{number}").manifest
            published = _first_published(registry.repository.history(result.name), manifest, _written(stamps))
            due = self._unchanged_since(result.name, min(arrived, published))
        if due != given:
            registry.backend.add_labels(result.name, number, due, self._pipeline.policy)
        if is_new and (held := sorted({*self._labels.aliases} - {*given.aliases, *due.aliases})):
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


def _written(stamps: Stamps) -> int:
    return max((state.stamp.mtime_ns for state in stamps.values() if state), default=0)


def _first_published(history: History, manifest: Manifest, written: int) -> float:
    """When the model may first have had this version's files, in nanoseconds.

    A tombstone lists no files, so any removed version that was published after they were `written` counts.
    """
    times, files = [manifest.provenance.time], {file.digest for file in manifest.files}
    for head in history.storage.map(history.head_or_damage, history.numbers()):
        if isinstance(head, Record) and files and files == {file.digest for file in head.manifest.files}:
            times.append(head.manifest.provenance.time)
        elif isinstance(head, Tombstone) and (act := head.published) and act.time.timestamp() * 1e9 > written:
            times.append(act.time)
    return min(times).timestamp() * 1e9
