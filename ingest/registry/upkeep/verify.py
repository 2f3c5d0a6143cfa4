"""Reads the whole registry back, and checks it against its digests. It changes nothing that readers see."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import msgspec

from ingest.errors import Code, IngestError, tolerating
from ingest.plain import Plain
from ingest.registry.contents import Contents
from ingest.registry.format.history import History
from ingest.registry.format.records import Record
from ingest.registry.repository import WritableRepository
from ingest.registry.upkeep.accounts import Problem, accounts
from ingest.storage.parallel import Threads
from ingest.tensor_store.arrays import Store, WritableStore
from ingest.tensor_store.deltas import bases_of, delta_sizes

_Users = dict[str, list[tuple[History, int]]]


class Verification(Plain, msgspec.Struct):
    """What `verify` checked, and what it found."""

    versions: int = 0
    arrays: int = 0
    problems: list[Problem] = []

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(repository: WritableRepository, only: set[str] | None = None) -> Verification:
    """With `only`, no other arrays are read."""
    report, storage = Verification(), repository.storage
    users: _Users = defaultdict(list)
    if lost := repository.lost_models():
        report.problems.append(Problem(lost.code, lost.message, []))

    def versions() -> Iterator[tuple[History, Record]]:
        for account in accounts(repository):
            report.versions += len(account.records) + len(account.damaged)
            report.problems += account.problems + account.dangling
            for record in account.records:
                for digest in record.holds:
                    users[digest].append((account.history, record.manifest.version))
                yield account.history, record

    in_documents = [*filter(None, storage.map(partial(_check_documents, repository.store), versions()))]
    report.problems += in_documents
    deltas = delta_sizes(storage)
    compacted = {digest: [*users[digest]] for digest in deltas.keys() & users.keys()}
    for digest, is_plain in zip(compacted, storage.map(repository.store.holds, compacted), strict=True):
        for base in () if is_plain else bases_of([digest], deltas):
            users[base] += compacted[digest]
    digests = sorted({*users, *repository.store.sizes()} if only is None else only)
    report.arrays = len(digests)
    with repository.store.uncached() as store:
        pool = Threads(store.threads)
        try:
            report.problems += filter(
                None, pool.map(partial(_check, store, users, store.suspects()), digests)
            )
        finally:
            pool.shutdown(cancel_futures=True)
    return report


def is_whole(repository: WritableRepository, history: History, number: int) -> bool:
    """Whether one version is sound. In a bucket, that takes no download of a plain array."""

    def is_sound(digest: str) -> bool:
        if found := repository.store.examine(digest, suspects):
            return found.state == "sound"
        with repository.store.uncached() as store:
            return not _failure(store, digest)

    suspects = repository.store.suspects()
    with tolerating(Code.DAMAGED, Code.UNKNOWN_MODEL):
        return all(repository.storage.map(is_sound, history.read_checked(number).record.holds))
    return False


def _check_documents(store: Store, version: tuple[History, Record]) -> Problem | None:
    history, record = version
    if (error := Contents(store, history, record).problem()) and history.is_live(record.manifest.version):
        return Problem(error.code, error.message, [record.manifest.ref])
    return None


def _check(store: WritableStore, users: _Users, suspects: set[str], digest: str) -> Problem | None:
    # Twice, since it may have been collected and written again meanwhile.
    if not _failure(store, digest) or not (failure := _failure(store, digest)):
        if digest in suspects:
            with suppress(IngestError):
                store.clear_suspicion(digest)
        return None
    affected = dict.fromkeys(users.get(digest, ()))
    refs = [f"{history.name}@{number}" for history, number in affected if history.is_live(number)]
    if not refs and not (store.holds(digest) and _failure(store, digest)):  # it is coming or going
        return None
    with suppress(IngestError):  # a read-only registry can still be checked
        store.suspect(digest)
    unneeded = f"the stored tensor {digest} is damaged, but no version needs it: `gc` deletes it"
    return Problem(failure.code, failure.message if refs else unneeded, refs, digest)


def _failure(store: Store, digest: str) -> IngestError | None:
    from ingest.tensor_store.stored_data import StoredData

    try:
        StoredData.open(store, digest).check()
    except IngestError as error:
        if error.code not in (Code.DAMAGED, Code.UNREADABLE):
            raise
        return error
    return None
