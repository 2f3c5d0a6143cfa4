"""Exchanges plain arrays for residues and back, beside writers and collectors. docs/formats.md specifies it.

Each form is added whole before the other is deleted. To a writer, deleting a plain array is a collection.
"""

import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from ingest.errors import Code, IngestError, tolerating
from ingest.registry.catalog import Catalog
from ingest.registry.history import History
from ingest.registry.publishing import transfer
from ingest.storage.leases import lease_seconds
from ingest.store.arrays import DELTAS, key_of
from ingest.store.layout import METADATA
from ingest.store.residues import find_residue, residue_key

if TYPE_CHECKING:
    from ingest.registry.chains import Chains
    from ingest.registry.planning import Step

_TURN = "compact."


@contextmanager
def only_compactor(catalog: Catalog) -> Iterator[Callable[[], None]]:
    """Two could make each of two tensors rest on the other. Gives a check that the turn still lasts.

    It waits long enough for the lease of one that was killed to expire.
    """
    leases, deadline = catalog.storage.leases, time.monotonic() + 1.5 * lease_seconds() + 2

    def check_turn() -> None:
        if leases.is_lost(staging.job):
            raise leases.lost()

    while time.monotonic() < deadline:
        with catalog.staging() as staging:
            leases.sweep()
            leases.claim(staging.job, [own := _TURN + staging.job])
            if {claim for claim in leases.claimed() if claim.startswith(_TURN)} == {own}:
                yield check_turn
                return
        time.sleep(random.uniform(0.05, 0.5))
    raise IngestError(Code.UNAVAILABLE, f"another `compact` is at work on {catalog.storage.url}: let it end")


def hot_arrays(catalog: Catalog, on_progress: Callable[[], None] = lambda: None) -> set[str]:
    """The arrays of each model's latest version, and of every version with an alias."""
    hot = set[str]()
    for holds in catalog.storage.map(_hot_in, catalog.histories()):
        on_progress()
        hot.update(holds)
    return hot


def _hot_in(history: History) -> list[str]:
    """Where damage hides which versions are hot, it errs toward more."""
    numbers, has_labels = history.listing()
    aliased, holds, has_latest = set(numbers), list[str](), False
    with tolerating(Code.DAMAGED):
        aliased = set(history.labels().aliases.values() if has_labels else ())
    for number in reversed(numbers):
        with tolerating(Code.DAMAGED):
            if (number in aliased or not has_latest) and (record := history.record(number)):
                holds += record.holds
                has_latest = True
    return holds


def warm(catalog: Catalog, holds: Collection[str]) -> None:
    """Give a version that has just become hot its plain arrays back. If that fails, it is still readable.

    Other storages are read through the cache, where every array is plain.
    """
    storage, store = catalog.storage, catalog.store
    if storage.path and storage.names(DELTAS):
        with suppress(IngestError), catalog.staging() as staging:
            storage.leases.claim(staging.job, holds)
            transfer(store, catalog, [digest for digest in holds if not store.holds(digest)], staging.job)


def restore(catalog: Catalog, digest: str, job: str) -> None:
    """Have the tensor's plain array in the storage, claimed, and known to be sound."""
    from ingest.store.reading import StoredData

    transfer(catalog.store, catalog, [digest], job)
    if not catalog.store.checks_reuse:
        with catalog.store.uncached() as store:
            StoredData.open(store, digest).check()


def drop_residues(catalog: Catalog, restored: Collection[str], check_turn: Callable[[], None]) -> None:
    with catalog.storage.leases.condemning(()) as (_, delete):
        check_turn()
        list(catalog.storage.map(delete, (key_of(digest, DELTAS) for digest in restored)))


def settle(
    catalog: Catalog, chains: "Chains", steps: Sequence["Step"], check_turn: Callable[[], None]
) -> list["Step"]:
    """Delete what these written residues replace, or else themselves. Returns those that stay.

    `chains` is what the storage had before them, and has the last word on what may rest on what.
    """
    storage, store = catalog.storage, catalog.store

    def is_whole(step: "Step") -> bool:
        """A collector may have taken part of it, while no version needed it."""
        with tolerating(Code.DAMAGED):
            return storage.get(f"{step.residue.key}/{METADATA}") is not None and all(
                store.holds(base) or find_residue(storage, base) for base in chains.chain(step.residue.base)
            )
        return False

    kept, doomed, fresh = [], [], [step.residue.digest for step in steps if step.old_base is None]
    with storage.leases.condemning(fresh) as (on_progress, delete):
        store.begin_epoch()
        wanted = storage.leases.claimed()  # first: a claim is given up only once its version is published
        wanted |= hot_arrays(catalog, on_progress)
        for step, whole in zip(steps, list(storage.map(is_whole, steps)), strict=True):
            digest, base = step.residue.digest, step.residue.base
            if whole and chains.allows(digest, base) and (step.old_base or digest not in wanted):
                chains.link(digest, base, step.size)
                kept.append(step)
                doomed.append(residue_key(digest, step.old_base) if step.old_base else key_of(digest))
            else:
                doomed.append(step.residue.key if step.old_base else key_of(digest, DELTAS))
        check_turn()
        list(storage.map(delete, doomed))
    return kept
