"""Idioms of anyio, and the ways between the event loop and blocking code."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from contextvars import Context, copy_context
from itertools import islice
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup

from ingest.cancellation import POLL_SECONDS, Cancellation, checkpoint

_T = TypeVar("_T")

_CLEAN_UP_SECONDS = 3
"""How long a cancelled task waits for its thread, which may be in a step with no checkpoint."""


@asynccontextmanager
async def background() -> AsyncIterator[TaskGroup]:
    """Tasks that last as long as the block. The first error comes out as itself, not in a group."""
    with first_error():
        async with anyio.create_task_group() as tasks:
            yield tasks
            tasks.cancel_scope.cancel()


@contextmanager
def first_error() -> Iterator[None]:
    """Raises the first error of a task group as itself."""
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
    else:
        return
    raise error


async def in_child_task(function: Callable[[], Awaitable[_T]]) -> _T:
    """Await `function` in a child task, so that asyncio's `Task.cancel` reaches it as anyio's cancellation.

    Only that kind respects shields, and can be seen from a thread.
    """
    results: list[_T] = []

    async def run() -> None:
        results.append(await function())

    with first_error():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run)
    if not results:  # the child alone was cancelled, as by a cancelled future that it awaited
        raise asyncio.CancelledError
    return results[0]


def start_in_thread(function: Callable[[], _T], context: Context) -> asyncio.Future[_T]:
    """Queue `function` on the loop's threads, to run in `context`. Cancelling this task does not stop it."""
    return asyncio.get_running_loop().run_in_executor(None, context.run, function)


async def clean_up_in_thread(function: Callable[[], object]) -> None:
    """Wait for `function` even if the task is cancelled."""
    await outlasting(start_in_thread(function, copy_context()))


async def outlasting(done: asyncio.Future[_T]) -> None:
    """Wait for `done` even if the task is cancelled."""
    cancellation = None
    try:
        with anyio.CancelScope(shield=True):
            while not done.done():
                try:
                    await asyncio.shield(done)
                except asyncio.CancelledError as error:  # `Task.cancel` passes anyio's shield
                    cancellation = error
    finally:
        if cancellation is not None:  # it comes only once, so an error of `done` must not replace it
            raise cancellation


@asynccontextmanager
async def entered_in_thread(manager: AbstractContextManager[_T]) -> AsyncIterator[_T]:
    """A blocking context manager, which is left even if the task is cancelled while it is being entered."""
    stack, lock = ExitStack(), threading.Lock()
    left = False

    def enter() -> _T:
        with lock:
            if left:
                raise InterruptedError
            return stack.enter_context(manager)

    def leave() -> None:
        nonlocal left
        with lock:
            left = True
            stack.close()

    try:
        yield await anyio.to_thread.run_sync(enter)
    finally:
        await clean_up_in_thread(leave)


async def cancellable_in_thread(
    function: Callable[[], _T], threads: Executor, cancellation: Cancellation | None = None
) -> _T:
    """Await `function` on one of `threads`. A cancelled task cancels it too, and waits for its clean-up."""

    def call() -> _T:
        try:
            return function()
        except StopIteration as error:  # a future cannot hold it, and would never be done
            raise RuntimeError("the function raised StopIteration") from error

    await anyio.lowlevel.checkpoint_if_cancelled()
    cancellation = cancellation or Cancellation()
    running = threads.submit(cancellation.context().run, call)
    try:
        return await asyncio.wrap_future(running)
    except asyncio.CancelledError:
        cancellation.cancel()
        await _wait_for_clean_up(running)
        raise


async def _wait_for_clean_up(running: Future[_T]) -> None:
    ended = asyncio.wrap_future(running)
    ended.add_done_callback(lambda _: ended.cancelled() or ended.exception())  # or asyncio would log it
    with anyio.CancelScope(shield=True):
        await asyncio.wait([ended], timeout=_CLEAN_UP_SECONDS)


async def iterated_in_thread(items: Iterable[_T], threads: Executor) -> AsyncGenerator[_T, None]:
    """A blocking iterable, which takes a thread only while it makes an item. It is closed on one too."""
    rest, turn, cancellation = iter(items), threading.Lock(), Cancellation()

    def take() -> list[_T]:
        with turn:
            checkpoint()
            return [*islice(rest, 1)]

    def close() -> None:
        with turn:
            if isinstance(rest, Generator):
                rest.close()

    try:
        while taken := await cancellable_in_thread(take, threads, cancellation):
            yield taken.pop()
    finally:
        cancellation.cancel()
        await _wait_for_clean_up(threads.submit(close))


def called_on_loop(listener: Callable[[_T], object]) -> Callable[[_T], None]:
    """`listener` for use on any thread: each call runs on this event loop, and the thread waits for it."""
    loop, context = asyncio.get_running_loop(), copy_context()  # the thread's has its cancellation

    async def on_loop(argument: _T) -> None:
        if isinstance(result := listener(argument), Awaitable):
            await result

    def call(argument: _T) -> None:
        called = context.copy().run(asyncio.run_coroutine_threadsafe, on_loop(argument), loop)
        try:
            while not wait([called], POLL_SECONDS).done:  # the loop may end first
                checkpoint()
        finally:
            called.cancel()
        called.result()

    return call
