"""Logs the files of a watched folder that no model takes, each once."""

import time
from collections.abc import Collection, Container

from ingest.sources.left_out import describe_left_out
from ingest.sources.selection import home_above
from ingest.sources.watched import WatchedModels, stamp_at
from ingest.storage.stamps import Stamp
from workers.logs import log


class LeftOutLog:
    """A file is logged only once it has settled, since a copy makes temporary files on its way."""

    def __init__(self, subjects: WatchedModels, settle: float) -> None:
        self._subjects = subjects
        self._settle = settle
        self._logged: set[str] = set()
        self._waiting: dict[str, tuple[Stamp | None, float]] = {}
        """Each file's stamp, and since when it has had it."""

    @property
    def is_waiting(self) -> bool:
        """Whether a file is yet to be logged or taken, so that `update` should be called again soon."""
        return bool(self._waiting)

    def update(self, files: Collection[str], busy_homes: Container[str]) -> None:
        """`files` are left out now, but a model in one of `busy_homes` may yet take those. This blocks."""
        now, before, settled = time.monotonic(), self._waiting, []
        self._waiting = {}
        self._logged.intersection_update(files)
        for file in files:
            if file in self._logged:
                continue
            stamp = None if file.endswith("/") else stamp_at(file)  # a hidden folder need not be still
            since = before[file][1] if file in before and before[file][0] == stamp else now
            if now - since > self._settle and home_above(self._subjects.relative(file), busy_homes) is None:
                settled.append(file)
            else:
                self._waiting[file] = stamp, since
        self._logged.update(settled)
        for line in describe_left_out(settled, self._subjects.relative, bundle=self._subjects.are_bundles):
            log.warning(line, code="left-out")
