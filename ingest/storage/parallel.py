"""Has several slow requests under way at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")

_THREADS = 8


def in_parallel(function: Callable[[_T], _R], items: Iterable[_T]) -> Iterator[_R]:
    """As `map`, and only a few items ahead of the caller."""
    pool, started = ThreadPoolExecutor(_THREADS, "request"), deque[Future[_R]]()
    try:
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) > _THREADS:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)  # a collector's deletes must not outlast its lease
