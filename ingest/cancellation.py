"""Stops blocking code from another thread. The code looks for that at its checkpoints, and while it waits."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

_T = TypeVar("_T")

POLL_SECONDS = 0.05
"""How often a wait that cannot be woken looks for a reason to end."""
_ITEMS_AHEAD = 2
_MOST_IDLE = 32

_requested: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)
_is_shielded = ContextVar("is_shielded", default=False)
_idle: list[SimpleQueue[Callable[[], None]]] = []
"""The inboxes of the threads that wait for another request. A fork has none of these threads."""
os.register_at_fork(after_in_child=_idle.clear)


class Cancelled(BaseException):
    """Nobody waits for this work any more. It is no `Exception`, so that no handler of errors stops it."""


class Cancellation:
    """Cancels the code that runs in one of its contexts, and the threads that this code starts."""

    def __init__(self) -> None:
        self._event = threading.Event()

    def context(self) -> Context:
        """A copy of the caller's context."""
        (context := copy_context()).run(_requested.set, self._event)
        context.run(_is_shielded.set, False)
        return context

    def cancel(self) -> None:
        self._event.set()


@contextmanager
def shielded() -> Iterator[None]:
    """The block goes on though it is cancelled."""
    mark = _is_shielded.set(True)
    try:
        yield
    finally:
        _is_shielded.reset(mark)


@contextmanager
def all_or_nothing() -> Iterator[None]:
    """For a change that must not stop halfway: a cancellation ends it before it begins, or not at all."""
    checkpoint()
    with shielded():
        yield


def is_cancelled() -> bool:
    return (event := _requested.get()) is not None and event.is_set() and not _is_shielded.get()


def checkpoint() -> None:
    """Raise `Cancelled` if that is due."""
    if is_cancelled():
        raise Cancelled


def with_checkpoints(items: Iterable[_T]) -> Iterator[_T]:
    for item in items:
        checkpoint()
        yield item


def pause(seconds: float) -> None:
    """A sleep that a cancellation ends."""
    if (event := _requested.get()) is None or _is_shielded.get():
        time.sleep(seconds)
    elif event.wait(seconds):
        raise Cancelled


@contextmanager
def holding(lock: threading.Lock | threading.Semaphore) -> Iterator[None]:
    """`with lock`, with a wait that a cancellation ends."""
    while not lock.acquire(timeout=POLL_SECONDS):
        checkpoint()
    try:
        yield
    finally:
        lock.release()


def from_own_thread(items: Iterable[_T], while_waiting: Callable[[], None]) -> Generator[_T, None, None]:
    """The `items`, which another thread takes, so that the caller can leave a call that nothing interrupts.

    `while_waiting` is called again and again until an item comes, and raises to leave. The thread is then
    cancelled, and is free again once its call returns.
    """
    queue: SimpleQueue[tuple[_T] | BaseException | None] = SimpleQueue()
    room: SimpleQueue[None] = SimpleQueue()  # after each item, the thread needs a token to take another

    def take() -> None:
        try:
            for item in with_checkpoints(items):
                queue.put((item,))
                room.get()
                checkpoint()
            queue.put(None)
        except BaseException as error:
            if not is_cancelled():  # else its traceback would keep `items`, and so a connection, open
                queue.put(error)

    for _ in range(_ITEMS_AHEAD):
        room.put(None)
    cancellation = Cancellation()
    _start(partial(cancellation.context().run, take))
    try:
        while True:
            try:
                taken = queue.get(timeout=POLL_SECONDS)
            except Empty:
                while_waiting()
                continue
            if taken is None:
                return
            if isinstance(taken, BaseException):
                raise taken
            room.put(None)
            yield taken[0]
    finally:
        cancellation.cancel()
        room.put(None)


def _start(call: Callable[[], None]) -> None:
    """Make the call on an idle thread or a new one. An executor's threads would hold up the program's end."""
    try:
        inbox = _idle.pop()
    except IndexError:
        threading.Thread(target=_serve, args=(inbox := SimpleQueue(),), name="request", daemon=True).start()
    inbox.put(call)


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    inbox.get()()
    while len(_idle) < _MOST_IDLE:
        _idle.append(inbox)
        inbox.get()()
