"""Small files go to a worker in lots, since handing over one costs as much as ingesting it.

A lot is only a first try. A model that fails in it, or that it does not reach, then runs alone, so
every error and every limit is the model's own.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ingest.sources.entries import Entry

_SMALL_BYTES = 1 << 17
_MOST_MODELS = 32
_LOTS_PER_JOB = 4  # so that the workers end at about the same time


class Waiting(NamedTuple):
    """A model that waits for its turn, with the number of its events."""

    number: int
    entry: Entry


def is_small(entry: Entry) -> bool:
    return isinstance(entry.content, Path) and entry.stamps is None and (entry.size or 0) <= _SMALL_BYTES


def lots_of(small: Sequence[Waiting], jobs: int) -> Iterator[Sequence[Waiting]]:
    """Lots that shrink toward the end, where each is one model."""
    start = 0
    while left := len(small) - start:
        count = min(max(left // (_LOTS_PER_JOB * jobs), 1), _MOST_MODELS)
        yield small[start : (start := start + count)]
