"""Workers that a program forks ahead serve its pool as new interpreters would."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, sys
from ingest.pipeline.head_start import WORKER_IMPORTS, start_workers_ahead
{before}
held = open(sys.executable, "rb")
start_workers_ahead(2)

import asyncio, functools, psutil
from ingest import IngestError, Limits
from ingest.processes.pool import WorkerPool

async def main():
    print(len(psutil.Process().children()))
    (pool := WorkerPool(2, WORKER_IMPORTS)).start()
    async with pool.worker("a", Limits()) as first, pool.worker("b", Limits()) as second:
        for call in (first, second):
            worker = psutil.Process(await call(os.getpid))
            assert os.getsid(worker.pid) == worker.pid
            assert os.path.realpath(sys.executable) not in [file.path for file in worker.open_files()]
            assert await call(functools.partial(os.getenv, "OMP_NUM_THREADS")) == "1"
            await call(functools.partial(os.write, 1, b"noise"))
        try:
            await second(functools.partial(os._exit, 3))
        except IngestError as error:
            print(error.message)
    await pool.aclose()
    print(len(psutil.Process().children()))

asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
@pytest.mark.parametrize(
    ("before", "forked"),
    [
        ("", 2),
        ("import numpy", 0),
        ("import threading; threading.Thread(target=signal.pause, daemon=True).start()", 0),
    ],
)
def test_a_forked_worker_is_as_apart_as_any_and_is_made_only_where_that_is_safe(before, forked):
    run = subprocess.run(
        [sys.executable, "-c", PROGRAM.format(before=before)], capture_output=True, text=True
    )
    assert run.stdout.splitlines() == [str(forked), "the worker process exited (3)", "0"], run.stderr


def test_a_head_start_that_fails_is_left_to_the_pool(tmp_path):
    program = "import tempfile, workers.__main__ as m; tempfile.tempdir = 'missing'; m.main()"
    run = subprocess.run(
        [sys.executable, "-c", program, "add", "m.onnx", "--registry", tmp_path],
        capture_output=True,
        text=True,
    )
    assert "cannot start a worker process" in run.stderr and "Traceback" not in run.stderr
