"""Tells how much of their weights two versions have in common, as they are or tuned, from small samples."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from ingest.registry.contents import Contents
from ingest.registry.pairs import Pairing, Places
from ingest.tensor_store.samples import Sample

_LARGEST, _SPREAD = 8, 24
"""So many of the largest tensors that differ are sampled, and so many of the others, evenly spread."""
_LEAST_BYTES, _LEAST_TENSORS = 0.5, 0.6


class Amount(NamedTuple):
    """Some stored weights."""

    tensors: int
    nbytes: int

    @classmethod
    def total(cls, amounts: Iterable[Amount]) -> Amount:
        return cls(*map(sum, zip((0, 0), *amounts, strict=True)))


class Weights:
    """The distinct stored weights of a version."""

    def __init__(self, version: Contents, weight_bytes: int) -> None:
        """`weight_bytes` also covers the small ones, which stay in the graph and are never compared."""
        self.places = Places(version)
        self.each = {weight.digest: Amount(1, weight.nbytes) for weight in version.record.manifest.weights}
        """By digest, in the order in which the graph uses them."""
        self.stored = Amount.total(self.each.values())
        self._all_bytes = max(weight_bytes, self.stored.nbytes, 1)

    def share(self, common: Amount) -> float:
        """The part of all weight bytes that these are."""
        return min(common.nbytes / self._all_bytes, 1.0)


def is_most(common: Amount, *both: Weights) -> bool:
    """Whether that is as much as a fine-tune has in common with its parent.

    A new head may outweigh the rest, so the bytes count for either. The tensors count for both, since it is
    not enough to have one large table, or every second layer.
    """
    has_bytes = any(one.share(common) >= _LEAST_BYTES for one in both)
    return has_bytes and all(common.tensors >= _LEAST_TENSORS * len(one.each) for one in both)


def equal_weights(first: Weights, second: Weights) -> Amount:
    return Amount.total(amount for digest, amount in first.each.items() if digest in second.each)


def equal_or_tuned_weights(first: Weights, second: Weights, *, is_same_graph: bool) -> Amount:
    """An estimate, the same in either order. If the shapes alone rule out `is_most`, no weight is read."""
    own, other = sorted((first, second), key=lambda weights: (weights.stored, [*weights.each]))
    pairing, common = Pairing(own.places, other.places), [equal_weights(own, other)]
    differing = {d: amount for d, amount in own.each.items() if d not in other.each and pairing.has_place(d)}
    if not is_most(Amount.total([*common, *differing.values()]), own, other):
        return common[0]
    # Even in the same graph, tensors move up where equal ones are merged.
    is_aligned = is_same_graph and len(own.each) == len(other.each)
    for digest, stands_for in _chosen(differing).items():
        sample = Sample(own.places.tensor(digest))
        for counterpart in islice(pairing.proposals(sample), 1 if is_aligned else None):
            if sample.resembles(sample.probe(other.places.tensor(counterpart))):
                pairing.confirm(digest, counterpart)
                common.append(stands_for)
                break
    return Amount.total(common)


def _chosen(weights: dict[str, Amount]) -> dict[str, Amount]:
    """The tensors to sample, in the given order, each with as much as it stands for."""
    largest = sorted(weights, key=weights.__getitem__, reverse=True)
    chosen, rest = {digest: weights[digest] for digest in largest[:_LARGEST]}, largest[_LARGEST:]
    count = min(_SPREAD, len(rest))
    for number in range(count):
        group = rest[number * len(rest) // count : (number + 1) * len(rest) // count]
        chosen[group[len(group) // 2]] = Amount.total(map(weights.__getitem__, group))
    return {digest: chosen[digest] for digest in weights if digest in chosen}
