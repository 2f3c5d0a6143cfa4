"""Times whole processes in turn, with their output made durable, and watches their memory."""

import os
import shutil
import statistics
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.1


@dataclass
class Contender:
    label: str
    command: Sequence[object]
    output: Path | None = None
    """Deleted after each run."""
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def run(self) -> None:
        os.sync()
        arguments = [str(part).replace("{run}", str(len(self.seconds))) for part in self.command]
        done = threading.Event()
        start = time.perf_counter()
        with subprocess.Popen(
            arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            watcher = threading.Thread(target=self._watch, args=(psutil.Process(process.pid), done))
            watcher.start()
            errors = process.communicate()[1]
        os.sync()
        self.seconds.append(time.perf_counter() - start)
        done.set()
        watcher.join()
        if process.returncode:
            raise RuntimeError(f"{self.label} failed: {errors}")
        if self.output:
            shutil.rmtree(self.output)

    def _watch(self, root: psutil.Process, done: threading.Event) -> None:
        """The summed proportional set size of the process tree."""
        while not done.wait(_SAMPLE_SECONDS):
            with suppress(psutil.Error):
                tree = [root, *root.children(recursive=True)]
                self.peak_bytes = max(self.peak_bytes, sum(one.memory_full_info().pss for one in tree))


def race(contenders: Sequence[Contender], rounds: int) -> None:
    """Alternates the order too, since a disk is slower just after it has been written to."""
    for number in range(rounds):
        for contender in contenders[:: -1 if number % 2 else 1]:
            contender.run()


def ratio(ours: Contender, other: Contender) -> float:
    """Our time over theirs: the median over the rounds."""
    return statistics.median(a / b for a, b in zip(ours.seconds, other.seconds, strict=True))
