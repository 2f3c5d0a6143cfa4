"""Loops, sequences and optionals. A sequence is a list, and an empty optional is None."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ingest.codegen.numpy_module.kernels.common import Array, Ints


def loop(
    body: Callable[..., tuple[Any, ...]],
    trips: Array,
    condition: Array,
    state: Sequence[Any],
    captures: Sequence[Any] = (),
    scans: Sequence[tuple[Ints, Any]] = (),
    ranks: Ints = (0, 0),
) -> tuple[Any, ...]:
    """The last state, and then what each trip gave for the `scans`, stacked.

    Each of those is the shape and the dtype that it has after no trip. `ranks` are those that the body wants
    for the number of the trip and for the condition.
    """
    condition, count = np.True_ if condition is None else condition, len(state)
    rows = []
    for trip in itertools.count() if trips is None else range(trips.item()):
        if not condition.item():
            break
        counters = np.full([1] * ranks[0], trip, np.int64), condition.reshape([1] * ranks[1])
        condition, *results = body(*counters, *state, *captures)
        state = results[:count]
        if scans:
            rows.append(results[count:])
    stacked = map(np.stack, zip(*rows, strict=True)) if rows else itertools.starmap(np.empty, scans)
    return (*state, *stacked)


def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[np.asarray(position).item()]


def sequence_insert(sequence: list[Array], tensor: Array, position: Array = None) -> list[Array]:
    place = len(sequence) if position is None else np.asarray(position).item()
    if abs(place) > len(sequence):
        raise IndexError(f"a sequence of {len(sequence)} tensors has no position {place}")
    return [*sequence[:place], tensor, *sequence[place:]]


def optional_element(x: Any) -> Any:
    if x is None:
        raise ValueError("the optional is empty")
    return x
