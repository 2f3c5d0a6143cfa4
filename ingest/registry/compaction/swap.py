"""Swaps plain arrays for deltas and back, beside writers and collectors. docs/formats.md specifies it.

Each form is added whole before the other is deleted. To a writer, deleting a plain array is a collection.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from ingest.errors import Code, IngestError, tolerating
from ingest.registry.format.history import History
from ingest.registry.repository import WritableRepository
from ingest.registry.transfer import transfer
from ingest.storage.leases import lease_seconds
from ingest.tensor_store.arrays import DELTAS, key_of
from ingest.tensor_store.deltas import delta_key, find_delta
from ingest.tensor_store.layout import METADATA

if TYPE_CHECKING:
    from ingest.registry.compaction.chains import Chains
    from ingest.registry.compaction.planner import Step


@contextmanager
def only_compactor(repository: WritableRepository) -> Iterator[Callable[[], None]]:
    """Two compactors could make each of two tensors rest on the other. Gives a check that the turn lasts."""
    repository.prepare()
    leases = repository.storage.leases
    # Long enough for the lease of a compactor that was killed to expire.
    with leases.turn("compact", wait_seconds=1.5 * lease_seconds() + 2) as lease:
        if lease is None:
            problem = f"another `compact` is at work on {repository.storage.url}: let it end"
            raise IngestError(Code.UNAVAILABLE, problem)
        yield partial(leases.check, lease.id)


def hot_arrays(repository: WritableRepository, on_progress: Callable[[], None] = lambda: None) -> set[str]:
    """The arrays of each model's latest version, and of every version with an alias."""
    hot = set[str]()
    for holds in repository.storage.map(_hot_in, repository.histories()):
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


def restore(repository: WritableRepository, digest: str, lease: str) -> None:
    """Have the tensor's plain array in the storage, claimed, and known to be sound."""
    from ingest.tensor_store.stored_data import StoredData

    transfer(repository.store, repository, [digest], lease)
    if not repository.store.reads_in_place:
        with repository.store.uncached() as store:
            StoredData.open(store, digest).check()


def drop_deltas(
    repository: WritableRepository, restored: Collection[str], check_turn: Callable[[], None]
) -> None:
    with repository.storage.leases.condemning(()) as collector:
        check_turn()
        collector.delete([key_of(digest, DELTAS) for digest in restored])


def finish_swaps(repository: WritableRepository, digests: set[str], check_turn: Callable[[], None]) -> None:
    """Delete the plain arrays that an interrupted run had begun to delete, if their deltas are safe."""
    storage = repository.storage
    with storage.leases.condemning(digests) as collector:
        repository.store.begin_epoch()
        free = digests - storage.leases.claimed() - storage.leases.fenced(DELTAS)
        check_turn()
        collector.delete([key_of(digest) for digest in sorted(free) if find_delta(storage, digest)])


def swap_in(
    repository: WritableRepository, chains: "Chains", steps: Sequence["Step"], check_turn: Callable[[], None]
) -> list["Step"]:
    """Delete what these written deltas replace, or else themselves. Returns those that stay.

    `chains` is what the storage had before them, and has the last word on what may rest on what.
    """
    storage, store = repository.storage, repository.store

    def is_whole(step: "Step") -> bool:
        """A collector may have taken part of it, while no version needed it."""
        with tolerating(Code.DAMAGED):
            return storage.get(f"{step.delta.key}/{METADATA}") is not None and all(
                store.holds(base) or find_delta(storage, base) for base in chains.chain(step.delta.base)
            )
        return False

    kept, doomed, fresh = [], [], [step.delta.digest for step in steps if step.old_base is None]
    with storage.leases.condemning(fresh) as collector:
        store.begin_epoch()
        wanted = storage.leases.claimed()  # first: a claim is given up only once its version is published
        wanted |= hot_arrays(repository, collector.show_progress)
        fenced = storage.leases.fenced(DELTAS)
        for step, whole in zip(steps, list(storage.map(is_whole, steps)), strict=True):
            digest, base = step.delta.digest, step.delta.base
            is_free = digest not in fenced and (step.old_base or digest not in wanted)
            if whole and is_free and chains.allows(digest, base):
                chains.link(digest, base, step.size)
                kept.append(step)
                doomed.append(delta_key(digest, step.old_base) if step.old_base else key_of(digest))
            else:
                doomed.append(step.delta.key if step.old_base else key_of(digest, DELTAS))
        check_turn()
        collector.delete(doomed)
    return kept
