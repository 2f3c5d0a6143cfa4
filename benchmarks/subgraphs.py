"""From what size a second worker pays: `python -m benchmarks.subgraphs [MODEL.onnx...]`.

Times the phases and the encoding in warm workers, with every subgraph built in turn and with all offered.
Beside the given models, it takes an If with branches of several sizes.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import synth
from ingest import Options, phases
from ingest.ir.encode import encode
from ingest.ir.summary import summarize
from ingest.phases import scheduling
from ingest.pipeline.head_start import WORKER_IMPORTS
from ingest.processes.messages import Operators
from ingest.processes.pool import Task, WorkerPool
from ingest.wire.files import LocalFile
from ingest.wire.model import read_model

BRANCH_NODES = (30, 60, 120, 240, 480, 960)
ROUNDS = 21


def seconds_to_build(path, threshold, helpers):
    scheduling.WORTH_A_PROCESS = threshold
    model, start = read_model(LocalFile(path), Options()), time.perf_counter()
    graph = phases.run(model, Options(), helpers)
    encode(graph), summarize(graph)
    return time.perf_counter() - start


async def main(models):
    from benchmarks.subgraphs import seconds_to_build  # a worker cannot import it from `__main__`

    pool = WorkerPool(2, WORKER_IMPORTS)
    pool.start()
    print("| model | in turn | with a second worker |\n| --- | --- | --- |")
    for label, path in models.items():
        times = {sys.maxsize: [], 1: []}
        for threshold in [*times] * ROUNDS:
            call = partial(seconds_to_build, path, threshold)
            async with pool.slots:
                times[threshold].append(await pool.run(Task(call, label, Options().limits, Operators())))
            await asyncio.sleep(0.02)  # for the workers to collect their garbage
        print(f"| {label} |", *(f"{statistics.median(each) * 1000:.1f} ms |" for each in times.values()))
    await pool.aclose()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        made = {f"two branches of {nodes} nodes": Path(folder, f"{nodes}.onnx") for nodes in BRANCH_NODES}
        for nodes, path in zip(BRANCH_NODES, made.values(), strict=True):
            synth.branches(path, 2 * nodes)
        asyncio.run(main(made | {Path(given).name: Path(given).absolute() for given in sys.argv[1:]}))
