import os
import time
from contextlib import aclosing
from functools import partial

import anyio
import pytest

import ingest
from ingest.processes import cores
from ingest.processes.pool import WorkerPool
from tests.support.running import workers_of


async def test_calls_share_a_worker_and_each_has_the_whole_time():
    async with aclosing(WorkerPool(1)) as pool:
        async with pool.worker("m", ingest.Limits(seconds=1.5)) as call:
            first = await call(os.getpid)
            for _ in range(4):
                await call(partial(time.sleep, 0.5))
            assert await call(os.getpid) == first != os.getpid()
        with pytest.raises(ingest.IngestError, match=r"limits\.seconds"):
            async with pool.worker("m", ingest.Limits(seconds=0.1)) as call:
                await call(partial(time.sleep, 60))
        assert first not in [worker.pid for worker in workers_of()]


async def test_time_in_which_the_program_is_stopped_does_not_count():
    async def stand_still():
        await anyio.sleep(0.1)
        time.sleep(2)

    async with aclosing(WorkerPool(1)) as pool, pool.worker("m", ingest.Limits(seconds=1.9)) as call:
        pid = await call(os.getpid)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stand_still)
            await call(partial(time.sleep, 2.3))
        assert await call(os.getpid) == pid


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/pod/one", {"pod/one/cpu.max": "max 100000", "pod/cpu.max": "50000 100000"}, 1),
        ("4:cpu,cpuacct:/x", {f"cpu,cpuacct/cpu.cfs_{k}_us": v for k, v in [("quota", 8), ("period", 2)]}, 4),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_a_quota_bounds_the_cores(tmp_path, monkeypatch, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert cores.usable_cores() == expected
