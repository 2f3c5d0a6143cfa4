"""Has several slow calls under way at once."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from contextvars import copy_context
from functools import cache, partial
from typing import Any, ParamSpec, TypeVar

from ingest.cancellation import with_checkpoints

_P = ParamSpec("_P")
_T = TypeVar("_T")
_R = TypeVar("_R")

_AHEAD_BYTES = 4 << 20


class Threads(ThreadPoolExecutor):
    """A pool whose calls run in their submitter's context, so that their log records have its fields."""

    def submit(self, fn: Callable[_P, _R], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_R]:
        return super().submit(copy_context().run, partial(fn, *args, **kwargs))


class cached_property(functools.cached_property[_R]):
    """For a property that makes a request. In Python 3.11, all instances would wait for one lock."""

    def __init__(self, function: Callable[[Any], _R]) -> None:
        super().__init__(function)
        self.lock = nullcontext()


def in_parallel(function: Callable[[_T], _R], items: Iterable[_T], threads: int = 8) -> Iterator[_R]:
    """A `map` on threads, which stays only a few items ahead of the caller."""
    with Threads(threads, "request") as pool:
        yield from _in_order(pool, function, items, threads)


def on_all_cores(function: Callable[[_T], _R], items: Iterable[_T]) -> Iterator[_R]:
    """A `map` on threads that all such calls share, so `function` must not make one itself."""
    return _in_order(shared_pool("shared", 8, os.getpid()), function, items, min(os.cpu_count() or 1, 4) + 1)


def read_ahead(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """Copies of the chunks. The next few are read and hashed on a thread while the caller writes these."""
    rest = iter(chunks)
    taken, has_more = _take(rest)
    with Threads(1, "read") as reader:
        while has_more:
            following = reader.submit(_take, rest)
            yield from taken
            taken, has_more = following.result()
    yield from taken


def _take(chunks: Iterator[bytes | memoryview]) -> tuple[list[bytes], bool]:
    taken, size = [], 0
    for chunk in chunks:
        taken.append(bytes(chunk))
        if (size := size + len(chunk)) >= _AHEAD_BYTES:
            return taken, True
    return taken, False


@cache
def shared_pool(name: str, threads: int, process: int) -> Threads:
    """A lasting pool of threads. Each `process` has its own, since a fork has none of its parent's."""
    return Threads(threads, name)


def _in_order(pool: Threads, function: Callable[[_T], _R], items: Iterable[_T], ahead: int) -> Iterator[_R]:
    started = deque[Future[_R]]()
    try:
        for item in with_checkpoints(items):
            started.append(pool.submit(function, item))
            if len(started) > ahead:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:  # a collector's deletes must not outlast its lease
        wait([future for future in started if not future.cancel()])
