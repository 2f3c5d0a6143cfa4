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
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

from ingest.errors import Code, IngestError
from ingest.processes.paths import import_path

STARTED_EARLY = 2
"""So many workers load before there is work for them."""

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
    process: subprocess.Popen[bytes] | _Fork
    channel: socket.socket
    output: IO[bytes]
    """What it prints. A file and not a pipe, so that nothing has to drain it."""


_forked: dict[str, list[Launched]] = {}


def launch(preload: str) -> Launched:
    """A worker that imports the module `preload`, and then serves its channel."""
    return _forked[preload].pop(0) if _forked.get(preload) else _start(preload, by_fork=False)


def fork_ahead(preload: str, jobs: int) -> None:
    """Start the first workers of the next pool now, with all that this process has imported.

    It does nothing where a fork may not be safe, or where NumPy has already chosen its number of threads.
    """
    is_alone = _THREADS.is_dir() and len(os.listdir(_THREADS)) == 1
    if is_alone and "numpy" not in sys.modules and sys.stdin and sys.stdout and sys.stderr:
        for _ in range(min(jobs, STARTED_EARLY)):
            _forked.setdefault(preload, []).append(_start(preload, by_fork=True))


def _start(preload: str, *, by_fork: bool) -> Launched:
    try:
        output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with theirs:
            if by_fork:
                return Launched(_Fork(theirs.fileno(), output.fileno(), preload), ours, output)
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _BOOT,
                    str(theirs.fileno()),
                    str(os.getpid()),
                    preload,
                    *import_path(),
                ],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD,
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
            return Launched(process, ours, output)
    except OSError as error:
        raise IngestError(Code.WORKER_CRASHED, f"cannot start a worker process: {error}") from error


class _Fork:
    """A forked worker, with as much of `Popen` as the pool uses."""

    def __init__(self, channel: int, output: int, preload: str) -> None:
        parent, (theirs, ours) = os.getpid(), os.pipe()
        self.stdin = open(ours, "wb")  # noqa: SIM115
        self.returncode: int | None = None
        self.pid = os.fork()
        if not self.pid:
            _become_worker((theirs, output, output), channel, parent, preload)
        os.close(theirs)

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


def _become_worker(standard: tuple[int, int, int], channel: int, parent: int, preload: str) -> NoReturn:
    """Take on the surroundings of a new interpreter, and never return to the program."""
    try:
        os.setsid()
        for number, descriptor in enumerate(standard):
            os.dup2(descriptor, number)
        os.closerange(len(standard), channel)
        os.closerange(channel + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        os.environ |= _ONE_THREAD
        from ingest.processes.worker import serve

        serve(channel, parent, preload)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
