"""What `--compress` saves and costs: `python -m benchmarks.compression [MODEL...]`, by default on the zoo.

Each figure is the median of runs in this process, after its imports, into a new registry and durably.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import ingest
from ingest.job import graph_cache
from tests.support import zoo
from tests.support.registries import add

RUNS = 3


def measure(path: Path, *, compress: bool) -> tuple[int, float, float]:
    """The bytes stored, and the seconds to add the model and to read all of its source back."""
    graph_cache._known.clear()  # or all runs but the first would skip the phases
    with tempfile.TemporaryDirectory() as folder:
        registry = ingest.Registry(folder)
        start = time.perf_counter()
        add(registry, path, compress=compress)
        added = time.perf_counter()
        for file in registry.open("m").original_files():
            sum(map(len, file.chunks()))
        read = time.perf_counter()
        return registry.usage().stored_bytes, added - start, read - added


def row(name: str, figures: list[float]) -> str:
    raw, raw_add, raw_read, packed, packed_add, packed_read = figures
    rates = " | ".join(
        f"{raw / 1e6 / seconds:.0f}" for seconds in (raw_add, packed_add, raw_read, packed_read)
    )
    return f"| {name} | {raw / 1e6:.1f} | {packed / raw:.0%} | {rates} |"


def main(paths: list[Path]) -> None:
    print("| model | raw MB | compressed | add MB/s | compressed | read MB/s | compressed |")
    print("| --- |" + " ---: |" * 6)
    table = []
    for path in paths:
        runs = [measure(path, compress=False) + measure(path, compress=True) for _ in range(RUNS)]
        table.append([statistics.median(column) for column in zip(*runs, strict=True)])
        print(row(path.stem, table[-1]), flush=True)
    print(row("all", [sum(column) for column in zip(*table, strict=True)]))


if __name__ == "__main__":
    main([*map(Path, sys.argv[1:])] or [*map(zoo.path, zoo.NAMES)])
