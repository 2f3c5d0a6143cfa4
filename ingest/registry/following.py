"""Notices when a ref comes to name another version."""

from ingest.errors import Code, IngestError
from ingest.logs import log
from ingest.net.retry import probing
from ingest.options import checked_seconds
from ingest.registry.contents import Contents
from ingest.registry.format import format1
from ingest.registry.format.documents import is_sealed
from ingest.registry.format.history import LABELS
from ingest.registry.format.names import parse_ref
from ingest.registry.refs import contents_of
from ingest.registry.repository import Repository

INTERVAL = 1.0
"""The seconds between two polls, by default."""
_PROBE_SECONDS = 10
_MARK_BYTES = 128
_WORTH_WAITING = (Code.UNAVAILABLE, Code.DAMAGED)


class Follower:
    """Polls one ref. Making one touches nothing.

    A ref's meaning rests on one or two objects, and their first bytes, their marks, change whenever they do.
    So a poll reads one mark, and resolves the ref only if that differs.
    """

    def __init__(self, repository: Repository, ref: str, interval: float) -> None:
        self.interval = checked_seconds(interval, "interval")
        self._repository, self._ref = repository, ref
        self._name, self._which = parse_ref(ref)
        self._marks: list[tuple[str, bytes | None]] = []
        """Each with its key, and the next to be read first. Empty while the ref has to be resolved anew."""
        self._given: tuple[int, str] | None = None
        self._has_found_model = False
        self._problem: Code | None = None
        """What has been logged, and has not ended."""
        self._ref_problem: IngestError | None = None
        """Why the ref names nothing. That holds until a mark changes."""

    def poll(self) -> Contents | None:
        """The version that the ref names, unless the last one given was the same. This blocks.

        Until the model has been found, a wrong name or access raises. All other failures are logged.
        """
        try:
            version = self._resolve() if self._may_have_changed() else None
        except IngestError as error:
            if not self._has_found_model and error.code not in _WORTH_WAITING:
                raise
            self._report(error)
            return None
        self._report(self._ref_problem)
        if version is None:
            return None
        before, self._given = self._given, (version.record.manifest.version, version.record.manifest.digest)
        return None if before == self._given else version

    def _may_have_changed(self) -> bool:
        """With no mark to compare, the request tells whether the registry answers."""
        with probing(_PROBE_SECONDS):
            if not self._marks:
                self._mark(self._repository.history(self._name).labels_key)
                return True
            key, known = self._marks[0]
            found = self._mark(key)
        self._marks.append(self._marks.pop(0))
        return found != known

    def _mark(self, key: str) -> bytes | None:
        """Labels open with their checksum, and a version's object changes only to become a tombstone."""
        storage = self._repository.storage
        start = storage.get(key, 0, _MARK_BYTES)
        is_old_labels = start and key.endswith(LABELS) and not is_sealed(start) and len(start) == _MARK_BYTES
        return storage.get(key) if is_old_labels else start

    def _resolve(self) -> Contents | None:
        """Each mark is older than what is read after it, so a change in between shows at the next poll."""
        self._marks, self._ref_problem = [], None
        history = self._repository.history(self._name)
        marks: list[tuple[str, bytes | None]]
        if isinstance(self._which, str):
            marks = [(history.labels_key, self._mark(history.labels_key))]
        else:
            marks = [(history.key(history.last_number(history.listing()) + 1), None)]
        try:
            version = contents_of(self._repository, self._ref)
        except IngestError as error:
            if error.code is not Code.UNKNOWN_MODEL:
                raise
            # An alias may be set later, and the model itself is rather misspelt than yet to come.
            if not (self._has_found_model or (isinstance(self._which, str) and history.numbers())):
                raise
            self._marks, self._ref_problem, self._has_found_model = marks, error, True
            return None
        self._has_found_model = True
        if not isinstance(self._which, str):  # an alias goes before its version does
            key = history.key(number := version.record.manifest.version)
            if (mark := self._mark(key)) is None:
                mark = self._mark(key := format1.manifest_key(key))
            marks = [*(marks if self._which is None else ()), (key, mark)]
            if not history.is_live(number):
                return None
        self._marks = marks
        return version

    def _report(self, error: IngestError | None) -> None:
        """Log a problem when it begins, and when it ends."""
        before, self._problem = self._problem, error.code if error else None
        if error and error.code is not before:
            log.warning("cannot follow", ref=self._ref, code=str(error.code), reason=error.message)
        elif before and not error:
            log.warning("following again", ref=self._ref)
