"""Versions that are published in one group."""

import asyncio
import errno
import os
import threading

import anyio
import pytest

import ingest
from ingest.pipeline import publisher, runner
from ingest.storage import folder
from tests.support.running import PATIENCE, add_model, custom_model, debris, pids_in, until


@pytest.fixture(autouse=True)
def groups_wait_for_their_last_member(monkeypatch):
    monkeypatch.setattr(publisher, "_GATHER_SECONDS", 2)


async def added_at_once(pipeline, sources):
    """The result or the error for each (path, name)."""
    results = [None] * len(sources)

    async def add(index, path, name):
        try:
            results[index] = await pipeline.add(path, name=name)
        except ingest.IngestError as error:
            results[index] = error

    async with anyio.create_task_group() as tasks:
        for index, source in enumerate(sources):
            tasks.start_soon(add, index, *source)
    return results


async def test_rivals_for_one_name_are_neither_lost_nor_doubled(tmp_path):
    same = [(add_model(tmp_path / f"same{n}.onnx"), "same") for n in range(4)]
    different = [(add_model(tmp_path / f"different{n}.onnx", n), "different") for n in range(4)]
    async with ingest.Pipeline(tmp_path / "registry", jobs=1) as pipeline:
        results = await added_at_once(pipeline, same + different)
    assert sorted((r.status, r.version) for r in results[:4]) == [("published", 1)] + [("unchanged", 1)] * 3
    assert sorted(r.version for r in results[4:]) == [1, 2, 3, 4]
    for result in results:
        assert pipeline.registry.open(f"{result.name}@{result.version}").manifest.digest == result.digest
    assert debris(pipeline.registry.path) == []


async def test_a_version_that_cannot_be_placed_fails_alone(tmp_path):
    sources = [(add_model(tmp_path / f"{name}.onnx"), name) for name in ("a", "blocked", "c")]
    async with ingest.Pipeline(tmp_path / "registry", jobs=1) as pipeline:
        (pipeline.registry.path / "models").mkdir(exist_ok=True)
        (pipeline.registry.path / "models" / "blocked").touch()
        first, blocked, last = await added_at_once(pipeline, sources)
    assert (first.status, blocked.code, last.status) == ("published", "unwritable", "published")


async def test_a_model_that_is_cancelled_while_its_group_gathers_is_not_published(tmp_path, monkeypatch):
    monkeypatch.setattr(publisher, "_GATHER_SECONDS", PATIENCE)
    quick, mark = add_model(tmp_path / "quick.onnx", rows=100), tmp_path / "mark"
    stuck = custom_model(tmp_path / "stuck.onnx", "Misbehave", how="wait", mark=str(mark))
    async with (
        ingest.Pipeline(tmp_path / "registry", jobs=1) as pipeline,
        pipeline.add_many([stuck, quick]),  # the larger goes first
    ):
        await until(lambda: pids_in(mark))
    assert list(pipeline.registry.path.glob("models/*")) == []
    assert debris(pipeline.registry.path) == []


class StalledDisk:
    """Holds each sync of a group until `go`, and then does it or fails with `error`."""

    def __init__(self, monkeypatch, error=None):
        self.reached, self.go, sync = threading.Event(), threading.Event(), folder.sync

        def stalled(paths):
            paths = list(paths)
            if not any("staging" in str(path) for path in paths):
                return
            self.reached.set()
            self.go.wait(PATIENCE)
            if error:
                raise OSError(error, os.strerror(error))
            sync(paths)

        monkeypatch.setattr(folder, "sync", stalled)


async def test_a_group_that_cannot_be_synced_fails_but_a_cancelled_member_stays_cancelled(
    tmp_path, monkeypatch
):
    disk = StalledDisk(monkeypatch, errno.ENOSPC)
    async with ingest.Pipeline(tmp_path / "registry", jobs=1) as pipeline:
        tasks = [asyncio.create_task(pipeline.add(add_model(tmp_path / f"{n}.onnx"))) for n in "ab"]
        await until(lambda: disk.reached.is_set() and len(written(pipeline)) == 2)
        tasks[0].cancel()
        await anyio.wait_all_tasks_blocked()
        disk.go.set()
        await asyncio.wait(tasks)
    assert (tasks[0].cancelled(), tasks[1].exception().code) == (True, "disk-full")
    assert (list(pipeline.registry.list()), debris(pipeline.registry.path)) == ([], [])


def written(pipeline):
    return list(pipeline.registry.path.glob("staging/*/" + "?" * 24))


@pytest.mark.parametrize("as_bytes", [False, True], ids=["files", "bytes"])
async def test_a_crowd_before_a_slow_disk_holds_few_folders(tmp_path, monkeypatch, as_bytes):
    """Each folder costs a descriptor."""
    monkeypatch.setattr(runner, "GROUP_SIZE", 1)
    disk, path = StalledDisk(monkeypatch), add_model(tmp_path / "m.onnx")
    sources = [(path.read_bytes() if as_bytes else path, f"m{n}") for n in range(30)]
    async with ingest.Pipeline(tmp_path / "registry", jobs=1) as pipeline:
        adding = asyncio.create_task(added_at_once(pipeline, sources))
        await until(lambda: len(written(pipeline)) >= 4)
        await anyio.sleep(0.5)  # for the others to get ahead, if they can
        held = len(debris(pipeline.registry.path))
        disk.go.set()
        assert [result.status for result in await adding] == ["published"] * 30
    assert held <= 8


async def test_a_folder_that_is_used_again_keeps_no_claim_of_its_last_job(tmp_path):
    quick, marks = add_model(tmp_path / "quick.onnx", rows=100), [tmp_path / "a", tmp_path / "b"]
    stuck = [custom_model(m.with_suffix(".onnx"), "Misbehave", how="wait", mark=str(m)) for m in marks]
    async with (
        ingest.Pipeline(tmp_path / "registry", jobs=1) as pipeline,
        pipeline.add_many([quick, *stuck]) as results,
    ):
        assert (await anext(results)).name == "quick"
        (tmp_path / "a.go").touch()
        await until(lambda: pids_in(marks[1]))
        pipeline.registry.remove("quick")
        assert pipeline.registry.gc().arrays == 1
