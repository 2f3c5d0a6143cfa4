"""Stores the tensors that only cold versions use as deltas, and restores them."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import msgspec

from ingest.errors import Code, IngestError
from ingest.plain import Plain
from ingest.registry.compaction.chains import Chains
from ingest.registry.compaction.planner import Planner, Step
from ingest.registry.compaction.swap import (
    drop_deltas,
    finish_swaps,
    hot_arrays,
    only_compactor,
    restore,
    swap_in,
)
from ingest.registry.contents import Contents
from ingest.registry.pairs import ArrayPlaces, Pairing
from ingest.registry.repository import WritableRepository
from ingest.registry.upkeep.accounts import Problem, accounts
from ingest.storage.leases import Lease
from ingest.storage.parallel import Threads, in_parallel
from ingest.tensor_store.arrays import DELTAS, VALUES, WritableStore
from ingest.tensor_store.delta_writer import add_delta, enter_deltas
from ingest.tensor_store.deltas import ALONE, bases_of, delta_sizes
from ingest.tensor_store.stored_data import StoredData

_BATCH_BYTES = 1 << 30
"""About how much is kept in both forms at once."""


class Compaction(Plain, msgspec.Struct):
    """What `compact` rewrote, or by its estimate would."""

    dry_run: bool
    compacted: int = 0
    """The arrays that became deltas, or were compressed alone."""
    restored: int = 0
    """Those that became plain again."""
    before_bytes: int = 0
    after_bytes: int = 0
    saved_bytes: int = 0
    """Negative if more was restored."""
    problems: list[Problem] = []
    """What was damaged, and left as it was."""

    @property
    def ok(self) -> bool:
        return not self.problems


class _Task(NamedTuple):
    steps: list[Step]
    written: list[Step]
    likely_bases: list[str]
    """Those that the next tasks may need. They are claimed at once, since each claim costs requests."""


def compact(
    repository: WritableRepository, pattern: str | None, base: Contents | None, *, undo: bool, dry_run: bool
) -> Compaction:
    if undo and base:
        raise IngestError(Code.INVALID_OPTION, "undoing takes no base")
    names = {history.name for history in repository.histories(pattern) if history.numbers()}
    if pattern is not None and not names:
        hint = ": give a name or a pattern, without @" * ("@" in pattern)
        raise IngestError(Code.UNKNOWN_MODEL, f"no model in {repository.storage.url} matches {pattern}{hint}")
    with nullcontext(lambda: None) if dry_run else only_compactor(repository) as check_turn:
        compactor = _Compactor(repository, names, Compaction(dry_run), check_turn)
        compactor.restore(everything=undo)
        if not undo:
            compactor.compact(base)
    compactor.report.saved_bytes = compactor.report.before_bytes - compactor.report.after_bytes
    return compactor.report


class _Compactor:
    def __init__(
        self,
        repository: WritableRepository,
        names: set[str],
        report: Compaction,
        check_turn: Callable[[], None],
    ) -> None:
        self._repository = repository
        self._check_turn = check_turn
        self.report = report
        self._threads = repository.store.threads // 2
        self._held: set[str] = set()
        self._models: list[list[Contents]] = []
        """The versions of each model that matches, newest first."""
        for account in accounts(repository):
            self._held.update(digest for record in account.records for digest in record.holds)
            if account.history.name in names:
                report.problems += account.problems
                self._models.append(
                    [Contents(repository.store, account.history, r) for r in account.records[::-1]]
                )
        self._hot = hot_arrays(repository)
        self._deltas = delta_sizes(repository.storage)

    def _note(self, error: IngestError, digest: str) -> None:
        """Raises all but damage. An array that was collected meanwhile is not damaged."""
        if error.code is not Code.DAMAGED:
            raise error
        users = (each for versions in self._models for each in versions if digest in each.record.holds)
        refs = [
            each.record.manifest.ref for each in users if each.history.is_live(each.record.manifest.version)
        ]
        if refs:
            self.report.problems.append(Problem(error.code, error.message, refs, digest))

    def restore(self, *, everything: bool) -> None:
        """What is hot again, and what an `add` or an interrupted run has left in two forms."""
        repository, deltas = self._repository, self._deltas
        sizes = repository.store.sizes() if deltas else {}
        chosen = {d for versions in self._models for each in versions for d in each.record.holds}
        wanted = (chosen if everything else chosen & self._hot) & deltas.keys()
        needed = (self._held | bases_of(self._held, deltas)) & deltas.keys()
        wanted |= {digest for digest in needed if sizes.get(digest, 0) > max(deltas[digest].values())}
        if fenced := wanted & repository.storage.leases.fenced(VALUES):  # they cannot do without their deltas
            wanted -= fenced
            if not self.report.dry_run:
                finish_swaps(repository, fenced, self._check_turn)

        def restored_size(lease: str | None, digest: str) -> int | IngestError:
            try:
                if lease:
                    restore(repository, digest, lease)
                return StoredData.open(repository.store, digest).layout.file_bytes
            except IngestError as error:
                return error

        # Bases come first, so that the rest is decoded from plain arrays.
        order, restored = sorted(sorted(wanted), key=Chains(deltas).length), []
        with nullcontext() if self.report.dry_run or not order else repository.lease() as lease:
            results = in_parallel(partial(restored_size, lease and lease.id), order, self._threads)
            for digest, result in zip(order, results, strict=True):
                if isinstance(result, IngestError):
                    self._note(result, digest)
                else:
                    restored.append(digest)
                    self.report.before_bytes += sizes.get(digest, 0)
                    self.report.after_bytes += result
                    del deltas[digest]
            if lease:
                drop_deltas(repository, restored, self._check_turn)
        self.report.restored = len(restored)

    def compact(self, base: Contents | None) -> None:
        # A copy in the cache says nothing of a base in the storage, on which a delta has to rely.
        with (
            nullcontext(self._repository.store)
            if self.report.dry_run
            else self._repository.store.uncached() as store
        ):
            planner = Planner(store, Chains(self._deltas), self._held)
            tasks = self._tasks(store, planner, base)
            if self.report.dry_run:
                self._count([step for task in tasks for step in task.steps])
                return
            chains, is_unfinished = Chains(self._deltas), True
            while is_unfinished:
                written: list[Step] = []
                try:
                    is_unfinished = self._write_batch(store, planner, tasks, written)
                except IngestError as error:
                    if error.code is not Code.DISK_FULL or not written:  # else the swap makes room
                        raise
                    self._swap_in(planner, chains, written)
                    raise
                self._swap_in(planner, chains, written)

    def _tasks(self, store: WritableStore, planner: Planner, base: Contents | None) -> Iterator[_Task]:
        """From the newest version back, so that each base has its own place in a chain already."""
        seen = self._hot | store.storage.leases.fenced(DELTAS) | set(base.record.holds if base else ())
        given = [ArrayPlaces(store, base)] if base else []
        for versions in self._models:
            newer: list[ArrayPlaces] = []
            for version in versions:
                places = ArrayPlaces(store, version)
                pairings = [Pairing(places, other) for other in given or newer]
                likely_bases = [digest for other in given or newer for digest in other.contents.record.holds]
                newer = [places, *newer[-1:]]  # the next one, and the latest
                cold = {
                    d for d in version.record.holds if d not in seen and (base or not planner.is_settled(d))
                }
                seen |= cold
                order = [digest for digest in places.kinds if digest in cold] if cold else []
                with store.fetching(order):
                    for digest in order:
                        try:
                            if steps := planner.plan(digest, pairings):
                                yield _Task(steps, [], likely_bases)
                        except IngestError as error:
                            self._note(error, digest)

    def _write_batch(
        self, store: WritableStore, planner: Planner, tasks: Iterator[_Task], written: list[Step]
    ) -> bool:
        """Returns whether tasks are left. Bases stay claimed until their deltas keep them from `gc`."""

        def finish_one() -> None:
            task, future = under_way.popleft()
            try:
                future.result()
            except IngestError as error:
                self._note(error, task.steps[len(task.written)].delta.digest)
            finally:
                written.extend(task.written)
            for step in task.steps[len(task.written) :]:
                planner.abandon(step)

        under_way, room, claimed = deque[tuple[_Task, Future[None]]](), _BATCH_BYTES, {ALONE}
        with self._repository.lease() as lease, _stoppable(self._threads) as (pool, checkpoint):
            try:
                while room > 0 and (task := next(tasks, None)):
                    if bases := {step.delta.base for step in task.steps} - claimed:
                        claimed |= (bases := bases.union(task.likely_bases) - claimed)
                        store.storage.leases.claim(lease.id, bases)
                    under_way.append((task, pool.submit(_write, store, task, lease, checkpoint)))
                    room -= task.steps[-1].delta.nbytes
                    while len(under_way) > 2 * self._threads or (under_way and under_way[0][1].done()):
                        finish_one()
                while under_way:
                    finish_one()
            finally:
                enter_deltas(store, [step.delta for step in written], lease.folder)
            self._repository.storage.leases.check(lease.id)
        return room <= 0

    def _swap_in(self, planner: Planner, chains: Chains, written: list[Step]) -> None:
        kept = swap_in(self._repository, chains, written, self._check_turn) if written else []
        for step in set(written) - set(kept):
            planner.abandon(step)
        self._count(kept)

    def _count(self, steps: list[Step]) -> None:
        self.report.compacted += len({step.delta.digest for step in steps})
        self.report.before_bytes += sum(step.old_size for step in steps)
        self.report.after_bytes += sum(step.size for step in steps)


def _write(store: WritableStore, task: _Task, lease: Lease, checkpoint: Callable[[], None]) -> None:
    for step in task.steps:
        if (size := add_delta(store, step.delta, lease.folder, step.most_bytes, checkpoint)) is None:
            return
        task.written.append(step._replace(size=size))


@contextmanager
def _stoppable(threads: int) -> Iterator[tuple[Threads, Callable[[], None]]]:
    """A pool, and a call by which its tasks end as soon as the block is left."""

    def checkpoint() -> None:
        if is_left.is_set():
            raise CancelledError

    is_left, pool = threading.Event(), Threads(threads, "compact")
    try:
        yield pool, checkpoint
    finally:
        is_left.set()
        pool.shutdown(cancel_futures=True)
