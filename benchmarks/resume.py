"""A second run over unchanged models against the first: `python -m benchmarks.resume [COUNT]`.

Both are whole `onnx-ingest add` processes.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import synth

SECOND_RUNS = 3


def timed_add(folder: Path, count: int, status: str) -> float:
    command = [sys.executable, "-m", "workers", "add", folder / "zoo", "--registry", folder / "registry"]
    start = time.perf_counter()
    printed = subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=True).stdout
    seconds = time.perf_counter() - start
    if [json.loads(line)["status"] for line in printed.splitlines()] != [status] * count:
        sys.exit(f"not all {count} models were {status}")
    return seconds


def main(count: int = 10_000) -> None:
    with tempfile.TemporaryDirectory() as name:
        synth.many((folder := Path(name)) / "zoo", count)
        first = timed_add(folder, count, "published")
        second = statistics.median(timed_add(folder, count, "unchanged") for _ in range(SECOND_RUNS))
    print(f"{count:,} models: first run {first:.1f} s, second run {second:.2f} s, ratio {second / first:.3f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
