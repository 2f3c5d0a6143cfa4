"""Makes the members of an async class from those of the blocking class that it wraps."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import AbstractAsyncContextManager, AbstractContextManager, aclosing, asynccontextmanager
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from ingest.buffers import STREAM_BYTES, Buffer, regrouped
from ingest.registry.async_form import AsyncForm
from ingest.tasks import called_on_loop, cancellable_in_thread, iterated_in_thread

_Wrapped = TypeVar("_Wrapped", covariant=True)
_P = ParamSpec("_P")
_R = TypeVar("_R")


class OnThreads(AsyncForm[_Wrapped]):
    """An async form whose calls run on the threads of its registry."""

    def __init__(self, blocking: _Wrapped, threads: Executor) -> None:
        self.blocking = blocking
        self._threads = threads

    async def run(self, function: Callable[_P, _R], /, *arguments: _P.args, **keywords: _P.kwargs) -> _R:
        """Await a blocking function that uses the registry. It can be cancelled as the methods can."""
        return await cancellable_in_thread(partial(function, *arguments, **keywords), self._threads)

    def stream(self, chunks: Iterable[Buffer]) -> AsyncGenerator[bytes, None]:
        """The bytes of a lazy, blocking iterable, as an async stream."""
        return iterated_in_thread(regrouped(chunks, STREAM_BYTES), self._threads)

    def __repr__(self) -> str:
        return f"<async {repr(self.blocking).strip('<>')}>"


def _call_of(
    owner: OnThreads[object], method: Callable[..., _R], arguments: Iterable[Any], keywords: dict[str, Any]
) -> Callable[[], _R]:
    """The call on the blocking object. Its callbacks, whose names start with `on_`, run on the event loop."""
    callbacks = {
        key: called_on_loop(each) for key, each in keywords.items() if key.startswith("on_") and each
    }
    return partial(getattr(owner.blocking, method.__name__), *arguments, **keywords | callbacks)


def awaited(
    method: Callable[Concatenate[Any, _P], _R],
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _R]]:
    """The async form of a method."""

    @wraps(method)
    async def call(self: OnThreads[object], /, *arguments: Any, **keywords: Any) -> _R:
        return await self.run(_call_of(self, method, arguments, keywords))

    return call


def listed(
    method: Callable[Concatenate[Any, _P], Iterable[_R]],
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, list[_R]]]:
    """The async form of a generator method, which gives all its items at once."""

    @wraps(method)
    async def call(self: OnThreads[object], /, *arguments: Any, **keywords: Any) -> list[_R]:
        items = _call_of(self, method, arguments, keywords)
        return await self.run(lambda: [*items()])

    return call


def entered(
    method: Callable[Concatenate[Any, _P], AbstractContextManager[_R]],
) -> Callable[Concatenate[Any, _P], AbstractAsyncContextManager[_R]]:
    """The form for `async with` of a method for `with`."""

    @wraps(method)
    @asynccontextmanager
    async def call(self: OnThreads[object], /, *arguments: Any, **keywords: Any) -> AsyncIterator[_R]:
        def held(manager: Callable[[], AbstractContextManager[_R]]) -> Iterator[_R]:
            with manager() as value:
                yield value

        values = iterated_in_thread(held(_call_of(self, method, arguments, keywords)), self._threads)
        async with aclosing(values):
            yield await anext(values)

    return call
