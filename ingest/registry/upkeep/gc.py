"""Deletes what no version needs, while others go on ingesting."""

from collections.abc import Callable

import msgspec

from ingest.errors import Code, IngestError
from ingest.plain import Plain
from ingest.registry.format import format1, journal
from ingest.registry.repository import WritableRepository
from ingest.registry.upkeep.accounts import accounts
from ingest.tensor_store.arrays import DAMAGED, DELTAS, key_of
from ingest.tensor_store.deltas import Sizes, bases_of, delta_sizes


class Collection(Plain, msgspec.Struct):
    """What `gc` deleted, or would delete."""

    dry_run: bool
    arrays: int = 0
    dead_jobs: int = 0
    freed_bytes: int = 0


def collect(repository: WritableRepository, *, dry_run: bool) -> Collection:
    storage, store, leases = repository.storage, repository.store, repository.storage.leases
    if not dry_run:
        repository.prepare()
    dead = leases.sweep(dry_run=dry_run)
    sizes = store.sizes()
    snapshot = repository.journal.snapshot()
    needed, extents = _needed(repository)
    doomed = _sparing_bases(sizes.keys() - needed, delta_sizes(storage))
    if not dry_run:
        with leases.condemning(doomed) as collector:
            if doomed:
                store.begin_epoch()
                doomed -= _needed(repository, collector.show_progress)[0]
                # After the claims: a compactor claims a base until the delta on it is there.
                doomed = _sparing_bases(doomed, deltas := delta_sizes(storage))
                folders = [key_of(digest, DELTAS) for digest in doomed & deltas.keys()]
                collector.delete([*folders, *map(key_of, sorted(doomed))])
    freed = (
        sum(dead)
        + sum(sizes[digest] for digest in doomed)
        + _drop_suspects(repository, needed | (sizes.keys() - doomed), dry_run)
    )
    if not dry_run:
        journal.tidy(storage, snapshot, extents)
    return Collection(dry_run, len(doomed), len(dead), freed)


def _sparing_bases(doomed: set[str], deltas: Sizes) -> set[str]:
    return doomed - bases_of(deltas.keys() - doomed, deltas)


def _needed(
    repository: WritableRepository, on_progress: Callable[[], None] = lambda: None
) -> tuple[set[str], dict[str, journal.Extent]]:
    """The arrays that jobs and versions need, and the extent of each model."""
    # In this order: a claim is given up only after its version has been published.
    needed, extents = repository.storage.leases.claimed(), {}
    if lost := repository.lost_models():
        raise lost
    for account in accounts(repository):
        on_progress()
        for problem in account.problems:
            remedy = "Nothing is deleted until all is accounted for: `verify` lists what is not"
            raise IngestError(Code(problem.code), f"{problem.message}. {remedy}")
        needed.update(digest for record in account.records for digest in record.holds)
        if account.extent != journal.Extent() and account.history.is_named:
            extents[account.history.name] = account.extent
    return needed, extents


def _drop_suspects(repository: WritableRepository, needed: set[str], dry_run: bool) -> int:
    """The copy of a damaged array may be all that is left of it, so it stays until the array is healed."""
    freed = 0
    for entry in list(repository.storage.walk(DAMAGED)):
        digest = entry.key.split("/")[1].partition(".")[0]
        if digest not in needed or (format1.is_damaged_copy(entry.key) and repository.store.holds(digest)):
            freed += entry.size
            if not dry_run:
                repository.storage.delete(entry.key)
    return freed
