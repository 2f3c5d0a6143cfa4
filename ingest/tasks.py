"""The anyio idioms that the pipeline needs in several places."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from contextvars import Context, copy_context
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup

_T = TypeVar("_T")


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
