import asyncio
import os

import anyio
import onnx
import psutil
import pytest

import ingest
from tests.support.running import (
    add_model,
    branching_model,
    custom_model,
    debris,
    has_ended,
    pids_in,
    until,
    workers_of,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")

LARGE_BRANCH = 2100

FAULTS = {
    "segfault": ({}, "worker-crashed", "Segmentation fault"),
    "exit": ({}, "worker-crashed", "exited (3)"),
    "raise_error": ({}, "internal", "ZeroDivisionError"),
    "read_a_cut_mapping": ({}, "source-changed", "cut short"),
    "hold_the_gil": ({"seconds": 0.5}, "limit-exceeded", "limits.seconds"),
    "hoard": ({"memory_bytes": 250 << 20}, "limit-exceeded", "limits.memory_bytes"),
}


@pytest.mark.parametrize("how", FAULTS)
async def test_a_fault_fails_only_its_model(pipeline, tmp_path, caplog, how):
    limits, code, words = FAULTS[how]
    mark = tmp_path / "mark"
    bystander = asyncio.create_task(
        pipeline.add(custom_model(tmp_path / f"beside {how}.onnx", "Misbehave", how="wait", mark=str(mark)))
    )
    await until(lambda: pids_in(mark))
    with pytest.raises(ingest.IngestError) as caught:
        path = custom_model(tmp_path / f"{how}.onnx", "Misbehave", how=how)
        await pipeline.add(path, options=ingest.Options(limits=ingest.Limits(**limits)))
    (tmp_path / "mark.go").touch()
    assert (await bystander).status == "published"
    assert caught.value.code == code
    assert words in caught.value.message and str(path) in caught.value.message
    assert debris(pipeline.registry.path) == []
    if how in ("segfault", "raise_error"):
        assert f"in {how}" in caplog.records[-1].traceback


@pytest.mark.parametrize("how", ["chatter", "check_surroundings"])
async def test_a_worker_is_apart_from_its_host(pipeline, tmp_path, capfd, how):
    await pipeline.add(custom_model(tmp_path / f"{how}.onnx", "Misbehave", how=how))
    assert pipeline.registry.open(how).manifest.opaque == []
    assert capfd.readouterr() == ("", "")


async def test_workers_are_reused_and_replaced_if_they_die_idle(pipeline, tmp_path):
    path = custom_model(tmp_path / "reused.onnx", "Misbehave", mark=str(mark := tmp_path / "mark"))
    for _ in range(2):
        await pipeline.add(path, force=True)
    [pid] = set(pids_in(mark))
    psutil.Process(pid).kill()
    assert (await pipeline.add(path, force=True)).status == "unchanged"
    assert pids_in(mark)[-1] != pid


async def test_large_branches_borrow_a_free_worker_and_give_the_same_digest(pipeline, tmp_path):
    mark = tmp_path / "mark"
    path = branching_model(tmp_path / "branches.onnx", LARGE_BRANCH, how="meet", mark=str(mark))
    helped = await pipeline.add(path)
    assert len(set(pids_in(mark))) == 2

    blocker = custom_model(tmp_path / "blocker.onnx", "Misbehave", how="wait", mark=str(tmp_path / "busy"))
    blocking = asyncio.create_task(pipeline.add(blocker))
    await until(lambda: pids_in(tmp_path / "busy"))
    mark.write_text("0\n")
    alone = await pipeline.add(path, name="alone")
    (tmp_path / "busy.go").touch()
    await blocking
    assert len(set(pids_in(mark)) - {0}) == 1
    assert alone.digest == helped.digest


async def test_many_jobs_that_want_help_stay_within_the_budget(pipeline, tmp_path):
    path = branching_model(tmp_path / "b.onnx", LARGE_BRANCH, mark=str(mark := tmp_path / "mark"))
    results = await asyncio.gather(*(pipeline.add(path, name=f"crowd/{index}") for index in range(5)))
    assert len({result.digest for result in results}) == 1
    assert len(set(pids_in(mark))) == pipeline.jobs == pipeline.pool.slots.value


async def test_a_worker_that_waits_for_its_helper_gives_up_its_slot(pipeline, tmp_path):
    mark = tmp_path / "mark"
    model = onnx.load(branching_model(path := tmp_path / "m.onnx", LARGE_BRANCH, how="meet", mark=str(mark)))
    helpers_branch = next(a.g for a in model.graph.node[0].attribute if a.name == "else_branch")
    next(a for a in helpers_branch.node[-1].attribute if a.name == "how").s = b"wait"
    onnx.save(model, path)
    waiting = asyncio.create_task(pipeline.add(path, name="waiting"))
    await until(lambda: len(pids_in(mark)) == 2)
    assert (await pipeline.add(add_model(tmp_path / "other.onnx"), name="between")).status == "published"
    (tmp_path / "mark.go").touch()
    assert (await waiting).status == "published"
    assert pipeline.pool.slots.value == pipeline.jobs


@pytest.mark.parametrize(("how", "code"), [("raise_error", "internal"), ("exit", "worker-crashed")])
async def test_a_fault_in_a_branch_gives_every_slot_back(pipeline, tmp_path, how, code):
    with pytest.raises(ingest.IngestError) as caught:
        await pipeline.add(branching_model(tmp_path / "faulty.onnx", LARGE_BRANCH, how=how))
    assert caught.value.code == code
    assert pipeline.pool.slots.value == pipeline.jobs


@pytest.mark.parametrize("way", ["task", "scope"])
async def test_cancelling_ends_the_worker_and_its_helper(pipeline, tmp_path, way):
    path = branching_model(tmp_path / "m.onnx", LARGE_BRANCH, how="wait", mark=str(mark := tmp_path / "mark"))
    scope = anyio.CancelScope()

    async def add():
        with scope:
            await pipeline.add(path.read_bytes(), name="cancelled")

    task = asyncio.create_task(add())
    await until(lambda: len(pids_in(mark)) == 2)
    task.cancel() if way == "task" else scope.cancel()
    await asyncio.wait([task])
    assert not any(map(psutil.pid_exists, pids_in(mark)))
    assert debris(pipeline.registry.path) == []
    assert not list(pipeline.registry.list("cancelled"))


async def test_cancelling_at_any_moment_leaves_nothing(pipeline, tmp_path):
    content = add_model(tmp_path / "m.onnx").read_bytes()
    for turns in range(0, 40, 4):
        task = asyncio.create_task(pipeline.add(content, name="moments"))
        await asyncio.sleep(turns / 2000)
        while task.cancel():  # again and again, so that the cleaning up is hit too
            await asyncio.sleep(0)
        assert debris(pipeline.registry.path) == []
    assert (await pipeline.add(content, name="moments")).version == 1
    assert len(workers_of()) <= pipeline.jobs


async def test_leaving_ends_what_other_tasks_are_adding(tmp_path):
    async def stalled():
        yield path.read_bytes()[:10]
        await anyio.sleep_forever()

    path = custom_model(tmp_path / "m.onnx", "Misbehave", how="wait", mark=str(mark := tmp_path / "mark"))
    before, descriptors = set(workers_of()), len(os.listdir("/dev/fd"))
    async with ingest.Pipeline(tmp_path / "registry", jobs=8) as own:
        tasks = [asyncio.create_task(own.add(source, "m")) for source in (path, stalled())]
        await until(lambda: pids_in(mark))
        started = set(workers_of()) - before
    assert len(started) == 2 and all(map(has_ended, started))
    assert debris(tmp_path / "registry") == []
    assert len(os.listdir("/dev/fd")) <= descriptors
    for task in tasks:
        with pytest.raises(RuntimeError, match="closed"):
            await task


async def test_a_registry_that_cannot_be_made_leaves_no_worker(tmp_path):
    (tmp_path / "other").touch()
    before = set(workers_of())
    with pytest.raises(ingest.IngestError, match="neither a registry"):
        async with ingest.Pipeline(tmp_path):
            pass
    assert set(workers_of()) <= before
