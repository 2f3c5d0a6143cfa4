"""A worker's end of its channel, and what a task can say through it."""

import gc
import os
import pickle
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from ingest.processes import messages
from ingest.processes.host import Host
from ingest.progress import Progress

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Channel:
    """A worker's end of the socket to its pool."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._reader = self._socket.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            self._socket.sendall(messages.frame(message))

    def receive(self) -> Any:
        if not (header := self._reader.read(messages.HEADER.size)):
            os._exit(0)
        return pickle.loads(self._reader.read(*messages.HEADER.unpack(header)))


class Conversation(Host):
    """A worker as the host of one task, which talks to the pool through its channel."""

    is_worker = True

    def __init__(self, channel: Channel, has_listener: bool) -> None:
        self._channel = channel
        self._has_listener = has_listener

    def report(self, progress: Progress) -> None:
        if self._has_listener:
            self._channel.send(progress)

    @contextmanager
    def working_on(self, subject: str) -> Iterator[None]:
        gc.collect()  # the collector is off during a task, and an earlier subject's graph is garbage now
        self._channel.send(messages.Subject(subject))
        yield
        self._channel.send(messages.Subject(""))

    def map(self, function: Callable[[_Item, Any], _Result], items: Sequence[_Item]) -> list[_Result]:
        self._channel.send(messages.Offer(_pickled(function), [b"", *map(_pickled, items[1:])]))
        results = {0: function(items[0], self)}
        while len(results) < len(items):
            self._channel.send(messages.Next())
            turn: messages.Turn = self._channel.receive()
            index = turn.index
            results[index] = (
                function(items[index], self) if turn.result is None else pickle.loads(turn.result)
            )
        return [results[index] for index in range(len(items))]


def _pickled(value: object) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def call_alone(function: Callable[[], object], _: Host) -> object:
    return function()


def help_with(function: bytes, item: bytes, conversation: Conversation) -> bytes:
    """One item of another worker's offer. The pool passes the result on without looking into it."""
    return _pickled(pickle.loads(function)(pickle.loads(item), conversation))
