"""Chooses, from samples, what each cold tensor is to rest on."""

from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from typing import NamedTuple

from ingest.errors import Code, IngestError, tolerating
from ingest.registry.compaction.chains import Chains
from ingest.registry.pairs import Pairing
from ingest.tensor_store.arrays import Store
from ingest.tensor_store.deltas import ALONE, Delta
from ingest.tensor_store.samples import Sample
from ingest.tensor_store.stored_data import StoredData

_WORTH_REWRITING = 0.95
_RELATED = 0.97
"""A counterpart is confirmed if the tensor takes under this part of what it takes alone."""
_LINK_COST = 0.02
"""Each link of a chain slows reading down, so it must save this part of the tensor."""
_MOST_MOVED = 4
"""The dependants that are rewritten to make room for one more link, before the chain is ended instead."""


class Step(NamedTuple):
    """A delta to add, and what it replaces."""

    delta: Delta
    size: int
    """An estimate, until it is written."""
    most_bytes: float
    old_base: str | None
    """None for the plain array."""
    old_size: int


class Planner:
    """Chooses the steps of one compaction.

    `chains` runs ahead of the storage: it has every step that was planned. Versions need `held`.
    """

    def __init__(self, store: Store, chains: Chains, held: Set[str]) -> None:
        self._store = store
        self.chains = chains
        self._held = held
        self._planned: set[str] = set()
        """Each is rewritten only once, so that what a step replaces is what the storage has."""
        self._rents = {
            base: self._size(base) // len(dependants)
            for base, dependants in list(chains.dependants.items())
            if base != ALONE and base not in held and dependants
        }
        """What each dependant would free by leaving a base that no version needs any more."""

    def _size(self, digest: str) -> int:
        with suppress(IngestError):
            return self.chains.sizes.get(digest) or self._store.layout(digest).file_bytes
        return 0

    def is_settled(self, digest: str) -> bool:
        """Whether it is compacted, and nothing has happened that speaks for another base."""
        return digest in self.chains.bases and self.chains.bases[digest] not in self._rents

    def plan(self, digest: str, pairings: Sequence[Pairing]) -> list[Step]:
        """The tensor's own step comes last, after those that move dependants out of its way."""
        if digest in self._planned:
            return []
        sample = Sample(StoredData.open(self._store, digest))
        alone = self._step(sample, ALONE)
        options = [[alone]]
        for step in self._deltas(sample, pairings, alone.size * _RELATED):
            if (moves := self._moves(digest, step.delta.base)) is not None:
                options.append([*moves, step])
        *_, own = best = min(options, key=self._cost)
        if own.delta.base == own.old_base or own.size > own.most_bytes:
            return []
        for step in best:
            self.chains.link(step.delta.digest, step.delta.base, step.size)
            self._planned.add(step.delta.digest)
        return best

    def abandon(self, step: Step) -> None:
        self.chains.unlink(step.delta.digest)
        if step.old_base:
            self.chains.link(step.delta.digest, step.old_base, step.old_size)

    def _cost(self, steps: list[Step]) -> float:
        own = steps[-1].delta
        links = max(self.chains.length(own.base) - 1, 0)
        return sum(step.size - step.old_size for step in steps) + links * _LINK_COST * own.nbytes

    def _step(self, sample: Sample, base: str) -> Step:
        digest, layout = sample.data.address, sample.data.layout
        size, element = sample.estimate(None if base == ALONE else StoredData.open(self._store, base))
        old_base, old_size = self.chains.bases.get(digest), self.chains.sizes.get(digest, layout.file_bytes)
        most = _WORTH_REWRITING * (old_size + self._rents.get(old_base or "", 0))
        return Step(Delta.plan(digest, layout, base, element), size, most, old_base, old_size)

    def _deltas(self, sample: Sample, pairings: Sequence[Pairing], most: float) -> Iterator[Step]:
        """Against the first counterpart that the sample confirms, and against what that rests on."""
        digest = sample.data.address
        for pairing in pairings:
            for counterpart in pairing.proposals(sample):
                if counterpart != digest and (step := self._tried(sample, counterpart)) and step.size < most:
                    pairing.confirm(digest, counterpart)
                    yield step
                    behind = [base for base in self.chains.chain(counterpart) if base in self._held][1:]
                    yield from filter(None, (self._tried(sample, base) for base in behind if base != digest))
                    return

    def _tried(self, sample: Sample, base: str) -> Step | None:
        with tolerating(Code.DAMAGED):
            return self._step(sample, base)
        return None

    def _moves(self, digest: str, base: str) -> list[Step] | None:
        """What it takes for the tensor to have this base. None if that is too much."""
        moved = self.chains.in_the_way(digest, base)
        if moved is None or len(moved) > _MOST_MOVED or not self._planned.isdisjoint(moved):
            return None
        if not all(self.chains.allows(each, base) for each in moved):
            return None
        with tolerating(Code.DAMAGED):
            steps = [self._step(Sample(StoredData.open(self._store, each)), base) for each in moved]
            return [step._replace(most_bytes=step.delta.nbytes) for step in steps]
        return None
