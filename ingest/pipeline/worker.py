"""A worker process: it takes one request at a time from its channel until it is ended."""

import faulthandler
import fcntl
import gc
import itertools
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ingest.errors import Code, IngestError
from ingest.pipeline import messages

_T = TypeVar("_T")

# A weight thread needs the GIL between two windows, and would wait 5 ms each time for the phases to yield it.
_SWITCH_SECONDS = 0.0005
_PROGRESS_SECONDS = 0.1


class _Channel:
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


class _Conversation:
    """One job's use of the channel: its progress, and the `Helpers` of its phases."""

    _tickets = itertools.count()

    def __init__(self, channel: _Channel, progress: bool) -> None:
        self._channel = channel
        self._progress = progress
        self._answers: dict[int, bytes] = {}
        self._next_report = 0.0

    def on_phase(self, phase: str) -> None:
        if self._progress:
            self._channel.send(messages.PhaseBegun(phase))

    def on_bytes(self, done: int, total: int) -> None:
        now = time.monotonic()
        if self._progress and (now >= self._next_report or done == total):
            self._next_report = now + _PROGRESS_SECONDS
            self._channel.send(messages.BytesDone(done, total))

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


def _call(task: bytes) -> bytes:
    """The task's value or its error, for the worker that asked to return or raise."""
    try:
        return pickle.dumps((pickle.loads(task)(), None), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        error.add_note(traceback.format_exc())
        return pickle.dumps((None, error))


def _die_with(parent: int) -> None:
    """End this process when `parent` ends, however that happens."""
    # Standard input is a pipe that the parent never writes to. On Linux its closing sends a fatal SIGIO,
    # which works even while native code holds the GIL.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)

    def watch() -> None:  # for other systems, and for a parent whose forks keep the pipe open
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _yield_to_parent() -> None:
    """A worker that took the parent's core on waking would keep it from serving the other workers."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _failure(error: Exception) -> messages.Done:
    if isinstance(error, IngestError):
        return messages.Done(error)
    if isinstance(error, MemoryError):
        return messages.Done(IngestError(Code.LIMIT_EXCEEDED, "the model needs more memory than there is"))
    message = f"unexpected {type(error).__name__}: {error}"
    return messages.Done(IngestError(Code.INTERNAL, message), "".join(traceback.format_exception(error)))


def serve(descriptor: int, parent: int) -> None:
    _die_with(parent)
    faulthandler.enable()
    _yield_to_parent()
    gc.disable()  # imports make no garbage, and the collector would walk their objects again and again
    from ingest.pipeline.job import run_job
    from ingest.pipeline.operators import install

    gc.freeze()
    gc.enable()
    sys.setswitchinterval(_SWITCH_SECONDS)
    channel = _Channel(descriptor)
    while True:
        request = channel.receive()
        if isinstance(request, messages.Answer):
            continue  # to a job that failed before it asked
        channel.send(messages.Started())
        gc.disable()  # a graph is garbage only once its job is done
        try:
            if isinstance(request, messages.Help):
                install(request.operators)
                done = messages.Done(_call(request.task))
            else:
                install(request.job.operators)
                talk = _Conversation(channel, request.job.progress)
                done = messages.Done(run_job(request, talk, talk.on_phase, talk.on_bytes))
        except Exception as error:
            done = _failure(error)
        channel.send(done)
        del request, done
        gc.enable()
