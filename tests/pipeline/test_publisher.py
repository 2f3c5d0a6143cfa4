"""Versions that are published in one group."""

import anyio
import pytest

import ingest
from ingest.pipeline import publisher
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
