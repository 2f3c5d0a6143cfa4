"""A worker's end of its channel, and what a task can say through it."""

import os
import pickle
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ingest.processes import messages
from ingest.progress import BytesDone, PhaseBegun

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_PROGRESS_SECONDS = 0.1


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


class Conversation:
    """One task's use of the channel: its progress, and the `Helpers` of its phases."""

    def __init__(self, channel: Channel, progress: bool) -> None:
        self._channel = channel
        self._progress = progress
        self._next_report = 0.0

    def on_phase(self, phase: str) -> None:
        if self._progress:
            self._channel.send(PhaseBegun(phase))

    def on_bytes(self, done: int, total: int) -> None:
        now = time.monotonic()
        if self._progress and (now >= self._next_report or done == total):
            self._next_report = now + _PROGRESS_SECONDS
            self._channel.send(BytesDone(done, total))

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


def call_alone(function: Callable[[], object], _: Conversation) -> object:
    return function()


def help_with(function: bytes, item: bytes, conversation: Conversation) -> bytes:
    """One item of another worker's offer. The pool passes the result on without looking into it."""
    return _pickled(pickle.loads(function)(pickle.loads(item), conversation))
