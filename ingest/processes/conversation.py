"""A worker's end of its channel, and what a task can say through it."""

import itertools
import os
import pickle
import socket
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from ingest.processes import messages
from ingest.progress import BytesDone, PhaseBegun

_T = TypeVar("_T")

_PROGRESS_SECONDS = 0.1


class Channel:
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

    _tickets = itertools.count()

    def __init__(self, channel: Channel, progress: bool) -> None:
        self._channel = channel
        self._progress = progress
        self._answers: dict[int, bytes] = {}
        self._next_report = 0.0

    def on_phase(self, phase: str) -> None:
        if self._progress:
            self._channel.send(PhaseBegun(phase))

    def on_bytes(self, done: int, total: int) -> None:
        now = time.monotonic()
        if self._progress and (now >= self._next_report or done == total):
            self._next_report = now + _PROGRESS_SECONDS
            self._channel.send(BytesDone(done, total))

    def submit(self, make_task: Callable[[], Callable[[], _T]]) -> Callable[[], _T] | None:
        ticket = next(self._tickets)
        self._channel.send(messages.Borrow(ticket))
        while not isinstance(reply := self._receive(), messages.Grant):
            pass
        if not reply.granted:
            return None
        self._channel.send(messages.Errand(ticket, pickle.dumps(make_task(), pickle.HIGHEST_PROTOCOL)))
        return lambda: self._wait(ticket)

    def _receive(self) -> object:
        if isinstance(message := self._channel.receive(), messages.Answer):
            self._answers[message.ticket] = message.pickled
        return message

    def _wait(self, ticket: int) -> Any:
        while ticket not in self._answers:
            self._receive()
        value, error = pickle.loads(self._answers.pop(ticket))
        if error is not None:
            raise error
        return value


def call_alone(function: Callable[[], object], _: Conversation) -> object:
    return function()


def help_with(task: bytes, _: Conversation) -> bytes:
    """The task's value or its error, for the worker that asked to return or raise."""
    try:
        return pickle.dumps((pickle.loads(task)(), None), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        error.add_note(traceback.format_exc())
        return pickle.dumps((None, error))
