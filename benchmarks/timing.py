"""Times whole processes in turn, with their output made durable, and watches their memory."""

import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.02


@dataclass
class Contender:
    label: str
    command: Sequence[object]
    output: Path | None = None
    """Deleted after each run."""
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    failures: str = ""
    """What a peer said of the models in a folder that it could not convert."""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def time(self) -> None:
        self.seconds.append(self._run(str(len(self.seconds)), lambda process: None))

    def weigh(self) -> None:
        """A run of its own, since watching takes processor time from whoever uses every core."""
        self._run("weighed", self._watch)

    def _run(self, run: str, meanwhile: Callable[[subprocess.Popen[bytes]], None]) -> float:
        arguments = [str(part).replace("{run}", run) for part in self.command]
        os.sync()
        with tempfile.TemporaryFile("w+") as errors:
            start = time.perf_counter()
            with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=errors) as process:
                meanwhile(process)
            os.sync()
            seconds = time.perf_counter() - start
            errors.seek(0)
            said = errors.read()
        if process.returncode:
            raise RuntimeError(f"{self.label} failed: {said}")
        self.failures = "".join(re.findall(r"failed on \d+ of \d+ models", said))
        if self.output:
            shutil.rmtree(self.output) if self.output.is_dir() else self.output.unlink()
        return seconds

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        """The summed proportional set size of the process tree."""
        root = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error):
                tree = [root, *root.children(recursive=True)]
                self.peak_bytes = max(self.peak_bytes, sum(one.memory_full_info().pss for one in tree))
            time.sleep(_SAMPLE_SECONDS)


def race(contenders: Sequence[Contender], rounds: int) -> None:
    """Alternates the order too, since a disk is slower just after it has been written to."""
    for contender in contenders:
        contender.weigh()
    for number in range(rounds):
        for contender in contenders[:: -1 if number % 2 else 1]:
            contender.time()


def ratio(ours: Contender, other: Contender) -> float:
    """Our time over theirs: the median over the rounds."""
    return statistics.median(a / b for a, b in zip(ours.seconds, other.seconds, strict=True))
