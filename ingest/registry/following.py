"""Notices when a ref comes to name another version."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

from ingest.errors import Code, IngestError
from ingest.logs import log
from ingest.net.deadlines import probing
from ingest.options import checked_seconds
from ingest.registry.contents import Contents
from ingest.registry.format import format1, lineage
from ingest.registry.format.documents import is_sealed
from ingest.registry.format.history import History
from ingest.registry.format.names import MODELS, parse_ref
from ingest.registry.refs import contents_of
from ingest.registry.repository import Repository

INTERVAL = 1.0
"""The seconds between two polls, by default."""
_PROBE_SECONDS = 10
_MARK_BYTES = 128


class _Mark(NamedTuple):
    """Something that one small request reads, and that changes when a ref may have moved."""

    read: Callable[[], object]
    known: object

    @classmethod
    def now(cls, read: Callable[[], object]) -> Self:
        return cls(read, read())


class Follower:
    """Polls one ref. Making one touches nothing.

    A poll reads one mark, and resolves the ref only if that has changed. A mark is taken before what it
    guards is read, so a change in between shows at the next poll.
    """

    def __init__(self, repository: Repository, ref: str, interval: float) -> None:
        self.interval = checked_seconds(interval, "interval")
        self._repository, self._ref = repository, ref
        self._name, self._which = parse_ref(ref)
        self._marks = deque[_Mark]()
        """Each poll reads the next one. Empty while the ref has to be resolved anew."""
        self._last_version: tuple[int, str] | None = None
        self._has_found_model = False
        self._unknown: IngestError | None = None
        """Why the ref names nothing, until a mark changes."""
        self._logged: Code | None = None
        """The problem that the log has last told of, until it ends."""

    def poll(self) -> Contents | None:
        """The version that the ref names, unless the last one given was the same. This blocks.

        Until the model has been found, a wrong name or access raises. All other failures are logged.
        """
        try:
            version = self._resolve() if self._may_have_moved() else None
        except IngestError as error:
            if not self._has_found_model and error.code not in (Code.UNAVAILABLE, Code.DAMAGED):
                raise
            self._log(error)
            return None
        self._log(self._unknown)
        if version is None:
            return None
        manifest = version.record.manifest
        before, self._last_version = self._last_version, (manifest.version, manifest.digest)
        return None if before == self._last_version else version

    def _may_have_moved(self) -> bool:
        with probing(_PROBE_SECONDS):
            if not self._marks:
                _labels_start(self._repository.history(self._name))  # resolving would wait out an outage
                return True
            has_changed = self._marks[0].read() != self._marks[0].known
        self._marks.rotate()
        return has_changed

    def _resolve(self) -> Contents | None:
        self._marks.clear()
        self._unknown = None
        history, is_alias = self._repository.history(self._name), isinstance(self._which, str)
        first = _Mark.now(partial(_labels_start, history)) if is_alias else _mark_of_new_version(history)
        try:
            version = contents_of(self._repository, self._ref)
        except IngestError as error:
            is_yet_to_come = error.code is Code.UNKNOWN_MODEL and (
                self._has_found_model or (is_alias and history.numbers())
            )
            if not is_yet_to_come:
                raise
            self._has_found_model, self._unknown = True, error
            self._marks.append(first)
            return None
        self._has_found_model = True
        if is_alias:  # removing its version would change the labels too
            self._marks.append(first)
        elif removal := _mark_of_removal(history, version.record.manifest.version):
            self._marks += [first, removal] if self._which is None else [removal]
        return version if self._marks else None

    def _log(self, error: IngestError | None) -> None:
        """Log a problem when it begins, and when it ends."""
        before, self._logged = self._logged, error.code if error else None
        if error and error.code is not before:
            log.warning(f"cannot follow {self._ref}: {error.message}", ref=self._ref, code=str(error.code))
        elif before and not error:
            log.warning(f"following {self._ref} again", ref=self._ref)


def _labels_start(history: History) -> bytes | None:
    """The start of a model's labels, which holds their checksum. Format 1 has none, and is read whole."""
    start = history.storage.get(history.labels_key, 0, _MARK_BYTES)
    is_enough = start is None or is_sealed(start) or len(start) < _MARK_BYTES
    return start if is_enough else history.storage.get(history.labels_key)


def _mark_of_new_version(history: History) -> _Mark:
    """Changes when a version is published. A mirror may skip numbers, so there it lists the versions."""
    storage = history.storage
    if lineage.read(storage).is_mirror:
        return _Mark.now(lambda: {*storage.names(f"{MODELS}/{history.folder}")})
    key = history.key(history.last_number(history.listing()) + 1)
    return _Mark(partial(storage.get, key, 0, _MARK_BYTES), None)


def _mark_of_removal(history: History, number: int) -> _Mark | None:
    """Changes when this version is removed. None if it has been removed already."""
    key = history.key(number)
    if (mark := _Mark.now(partial(history.storage.get, key, 0, _MARK_BYTES))).known is None:
        mark = _Mark.now(partial(history.storage.get, format1.manifest_key(key), 0, _MARK_BYTES))
    return mark if history.is_live(number) else None
