"""Starts a worker's process: a new interpreter or, for a program that has only just begun, a fork of it."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

from ingest.errors import Code, IngestError
from ingest.processes.cores import usable_cores
from ingest.processes.paths import import_path

STARTED_EARLY = 2
"""The number of workers that are started before the first task."""

_BOOT = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from ingest.processes.worker import serve; serve(*map(int, sys.argv[1:3]), sys.argv[3])"
)
_ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1"
)
_THREADS = Path("/proc/self/task")
_POLL_SECONDS = 0.005


class Launched(NamedTuple):
    """A worker process that has been started, with the pool's end of its socket."""

    process: subprocess.Popen[bytes] | _Fork
    channel: socket.socket
    output: IO[bytes]
    """What it prints. A file and not a pipe, so that nothing has to drain it."""

    def release(self) -> None:
        """Let the process load, if it was held back."""
        if isinstance(self.process, _Fork):
            self.process.release()


_forked: dict[str, list[Launched]] = {}


def launch(preload: str) -> Launched:
    """A worker that imports the module `preload`, and then serves its channel."""
    if not _forked.get(preload):
        return _start(preload, _spawned)
    return _forked[preload].pop()  # the pool uses the last one first


def fork_ahead(preload: str, jobs: int) -> None:
    """Start the first workers of the next pool now, with all that this process has imported.

    It does nothing where a fork may not be safe, or where NumPy has already chosen its number of threads.
    """
    is_alone = _THREADS.is_dir() and len(os.listdir(_THREADS)) == 1
    if is_alone and "numpy" not in sys.modules and sys.stdin and sys.stdout and sys.stderr:
        forked = _forked.setdefault(preload, [])
        for number in range(len(forked), min(jobs, STARTED_EARLY)):
            is_held = number > 0 and number + 1 >= usable_cores()  # it would slow down the first
            with suppress(IngestError):  # the pool tries again, and reports it
                forked.append(_start(preload, partial(_Fork, is_held=is_held)))


def _start(preload: str, make: Callable[[int, int, str], subprocess.Popen[bytes] | _Fork]) -> Launched:
    try:
        output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with theirs:
            return Launched(make(theirs.fileno(), output.fileno(), preload), ours, output)
    except OSError as error:
        raise IngestError(Code.WORKER_CRASHED, f"cannot start a worker process: {error}") from error


def _spawned(channel: int, output: int, preload: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-c", _BOOT, str(channel), str(os.getpid()), preload, *import_path()],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        pass_fds=[channel],
        env=os.environ | _ONE_THREAD,
        start_new_session=True,  # out of reach of the terminal's Ctrl-C
    )


class _Fork:
    """A forked worker, with as much of `Popen` as the pool uses. One that is held loads only on `release`."""

    def __init__(self, channel: int, output: int, preload: str, *, is_held: bool) -> None:
        parent, (theirs, ours) = os.getpid(), os.pipe()
        self.stdin = open(ours, "wb", buffering=0)  # noqa: SIM115
        self.returncode: int | None = None
        self._is_held = is_held
        self.pid = os.fork()
        if not self.pid:
            _become_worker((theirs, output, output), channel, parent, preload, is_held)
        os.close(theirs)

    def release(self) -> None:
        if self._is_held:
            self._is_held = False
            with suppress(BrokenPipeError):
                self.stdin.write(b"\n")

    def kill(self) -> None:
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def wait(self, timeout: float | None = None) -> None:
        deadline = time.monotonic() + (timeout or 0)
        while self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG if timeout else 0)
            except ChildProcessError:  # the program ignores SIGCHLD
                pid, status = self.pid, 0
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
            elif time.monotonic() > deadline:
                return
            else:
                time.sleep(_POLL_SECONDS)


def _become_worker(
    standard: tuple[int, int, int], channel: int, parent: int, preload: str, is_held: bool
) -> NoReturn:
    """Take on the surroundings of a new interpreter, and never return to the program."""
    try:
        os.setsid()
        for number, descriptor in enumerate(standard):
            os.dup2(descriptor, number)
        os.closerange(len(standard), channel)
        os.closerange(channel + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        os.environ |= _ONE_THREAD
        if is_held and not os.read(0, 1):
            os._exit(0)
        from ingest.processes.worker import serve

        serve(channel, parent, preload)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
