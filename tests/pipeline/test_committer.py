"""Versions that are committed in one group."""

import asyncio
import threading

import anyio
import pytest
from structlog.contextvars import bound_contextvars, get_contextvars

import ingest
from ingest.pipeline import committer, local_runner
from tests.support.injection import Injected, failing
from tests.support.running import PATIENCE, add_model, custom_model, debris, pids_in, until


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


class StalledDisk:
    """Holds each commit to `registry` until `go`, and then does it or fails with the code `error`."""

    def __init__(self, folder, error=None):
        def stall():
            self.commits += 1
            self.go.wait(PATIENCE)
            if error:
                failing(error)()

        self.commits, self.go = 0, threading.Event()
        self.registry = Injected(folder).always_before("put_all_if_absent", stall)


@pytest.fixture
def waiting(monkeypatch):
    """The names of the drafts that have been handed to a committer."""
    names, commit = [], committer.Committer.commit

    async def noting(self, drafts):
        names.extend(draft.manifest.name for draft in drafts)
        return await commit(self, drafts)

    monkeypatch.setattr(committer.Committer, "commit", noting)
    return names


def start_adding(pipeline, folder, names):
    return [asyncio.create_task(pipeline.add(add_model(folder / f"{name}.onnx"))) for name in names]


async def test_drafts_that_wait_share_a_commit_unless_they_are_cancelled(tmp_path, waiting):
    disk = StalledDisk(tmp_path / "registry")
    async with ingest.Pipeline(disk.registry, jobs=1) as pipeline:
        tasks = start_adding(pipeline, tmp_path, "a")
        await until(lambda: disk.commits)
        tasks += start_adding(pipeline, tmp_path, "bcd")
        await until(lambda: len(waiting) == 4)
        tasks[1].cancel()
        await asyncio.wait([tasks[1]])
        disk.go.set()
        await asyncio.wait(tasks)
    assert ([manifest.name for manifest in pipeline.registry.list()], disk.commits) == (["a", "c", "d"], 2)
    assert debris(pipeline.registry.path) == []


async def test_a_shared_commit_has_only_the_context_that_its_calls_share(tmp_path, waiting):
    disk, seen, tasks = StalledDisk(tmp_path / "registry"), [], []
    disk.registry.always_before("put_all_if_absent", lambda: seen.append(get_contextvars()))
    async with ingest.Pipeline(disk.registry, jobs=1) as pipeline:
        for name in "abc":
            with bound_contextvars(tenant="one", request=name):
                tasks += start_adding(pipeline, tmp_path, name)
            await until(lambda: disk.commits)
        await until(lambda: len(waiting) == 3)
        disk.go.set()
        await asyncio.gather(*tasks)
    assert seen == [{"tenant": "one", "request": "a"}, {"tenant": "one"}]


async def test_a_commit_that_fails_fails_its_models_but_a_cancelled_one_stays_cancelled(tmp_path, waiting):
    disk = StalledDisk(tmp_path / "registry", "disk-full")
    async with ingest.Pipeline(disk.registry, jobs=1) as pipeline:
        tasks = start_adding(pipeline, tmp_path, "a")
        await until(lambda: disk.commits)
        tasks += start_adding(pipeline, tmp_path, "b")
        await until(lambda: len(waiting) == 2)
        tasks[0].cancel()
        await anyio.wait_all_tasks_blocked()
        disk.go.set()
        await asyncio.wait(tasks)
    assert (tasks[0].cancelled(), tasks[1].exception().code) == (True, "disk-full")
    assert (list(pipeline.registry.list()), debris(pipeline.registry.path)) == ([], [])


@pytest.mark.parametrize("as_bytes", [False, True], ids=["files", "bytes"])
async def test_a_crowd_before_a_slow_disk_holds_few_folders(tmp_path, monkeypatch, waiting, as_bytes):
    """Each folder costs a descriptor."""
    monkeypatch.setattr(local_runner, "_MOST_UNCOMMITTED", 2)
    disk, path = StalledDisk(tmp_path / "registry"), add_model(tmp_path / "m.onnx")
    sources = [(path.read_bytes() if as_bytes else path, f"m{n}") for n in range(30)]
    async with ingest.Pipeline(disk.registry, jobs=1) as pipeline:
        adding = asyncio.create_task(added_at_once(pipeline, sources))
        await until(lambda: len(waiting) >= 4)
        await anyio.sleep(0.5)  # for the others to get ahead, if they can
        held = len(debris(pipeline.registry.path))
        disk.go.set()
        assert [result.status for result in await adding] == ["published"] * 30
    assert held <= 8


async def test_no_claim_outlasts_its_job(tmp_path):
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
