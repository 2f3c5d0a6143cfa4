"""Reads the whole registry back, and checks it against its digests."""

import os
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from ingest.errors import Code, IngestError
from ingest.registry.history import GRAPH, RECIPE, History
from ingest.store.arrays import Store

_THREADS = 4
_Users = dict[str, list[tuple[History, int]]]


class Problem(msgspec.Struct, frozen=True):
    code: str
    message: str
    versions: list[str]
    """Those that it affects, as `name@3`."""
    array: str | None = None


class Verification(msgspec.Struct):
    versions: int = 0
    arrays: int = 0
    problems: list[Problem] = []

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(root: Path, store: Store) -> Verification:
    report = Verification()
    users: _Users = defaultdict(list)
    for history in History.all(root):
        numbers = list(filter(history.is_live, history.numbers()))
        report.versions += len(numbers)
        report.problems += _check_model(history, numbers, users)
    digests = sorted({*users, *store.digests()})
    report.arrays = len(digests)
    pool = ThreadPoolExecutor(_THREADS)
    try:
        report.problems += filter(None, pool.map(partial(_check_array, store, users), digests))
    finally:
        pool.shutdown(cancel_futures=True)
    return report


def _check_model(history: History, numbers: list[int], users: _Users) -> Iterator[Problem]:
    for number in numbers:
        try:
            if manifest := history.manifest(number):
                for digest in manifest.arrays:
                    users[digest].append((history, number))
                history.read(number, GRAPH, manifest.graph_digest)
                if manifest.recipe_digest:
                    history.read(number, RECIPE, manifest.recipe_digest)
        except IngestError as error:
            if history.is_live(number):
                yield Problem(error.code, error.message, [f"{history.name}@{number}"])
    try:
        history.labels()
    except IngestError as error:
        yield Problem(error.code, error.message, [])


def _check_array(store: Store, users: _Users, digest: str) -> Problem | None:
    from ingest.store.reading import StoredData

    while True:
        seen = _identity(store.folder(digest))
        try:
            StoredData.open(store, digest).check()
        except IngestError as error:
            if _identity(store.folder(digest)) == seen:  # else it was collected or written again meanwhile
                failure = error
                break
        else:
            return None
    refs = [
        f"{history.name}@{number}" for history, number in users.get(digest, ()) if history.is_live(number)
    ]
    if seen is None and not refs:
        return None
    if seen is not None and failure.code is Code.DAMAGED:
        with suppress(OSError):  # a read-only registry can still be checked
            store.set_aside(digest)
    return Problem(failure.code, failure.message, refs, digest)


def _identity(folder: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(folder)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns
