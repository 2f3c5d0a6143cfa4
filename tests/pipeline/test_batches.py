"""Small files that go to a worker together fare just as they would alone."""

from collections import defaultdict

import pytest

import ingest
from ingest import events
from ingest.pipeline import local_runner
from tests.support.injection import Injected
from tests.support.running import add_model, custom_model, debris, pids_in, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

COUNT = 40


@pytest.fixture
def batches(monkeypatch):
    """The names in each batch."""
    found, try_batch = [], local_runner.LocalRunner.try_batch

    async def noting(self, jobs, listeners):
        found.append([job.name for job in jobs])
        return await try_batch(self, jobs, listeners)

    monkeypatch.setattr(local_runner.LocalRunner, "try_batch", noting)
    return found


def crowd(folder, lead):
    """Tiny models, which sort after any other."""
    return [add_model(folder / f"{lead}{number}.onnx", number) for number in range(COUNT)]


def padded(path, times=40):
    """With a doc string, so that it is the largest and comes first in the first batch."""
    path.write_bytes(path.read_bytes() + (b"\x32\x7f" + b" " * 0x7F) * times)
    return path


async def added(pipeline, sources, **arguments):
    async with pipeline.add_many(sources, **arguments) as results:
        return {result.name: result async for result in results}


async def test_results_events_labels_and_receipts_are_those_of_lone_models(pipeline, tmp_path, batches):
    paths, heard = crowd(tmp_path, "same"), defaultdict(list)

    def listen(event):
        if not isinstance(event, events.Bytes):
            heard[event.name].append(getattr(event, "phase", type(event).__name__))

    results = await added(pipeline, paths, on_event=listen, aliases=["prod"])
    assert max(map(len, batches)) > 2 and len(results) == COUNT
    for name in batches[0]:
        alone = await pipeline.add(tmp_path / f"{name}.onnx", f"alone/{name}", on_event=listen)
        assert (results[name].status, results[name].digest) == ("published", alone.digest)
        assert (results[name].files, heard[name]) == (alone.files, heard[alone.name])
        assert pipeline.registry.open(f"{name}@prod").manifest.digest == alone.digest
    assert {result.status for result in (await added(pipeline, paths, force=True)).values()} == {"unchanged"}
    assert all(result.skipped for result in (await added(pipeline, paths)).values())


async def test_bad_files_and_data_files_leave_their_batch(pipeline, tmp_path, batches):
    (cut := padded(add_model(tmp_path / "cut.onnx"))).write_bytes(cut.read_bytes()[:-1])
    linked = padded(add_model(tmp_path / "linked.onnx", external=True))
    raising = padded(custom_model(tmp_path / "raising.onnx", "Misbehave", how="raise_error"))
    results = await added(pipeline, [cut, linked, raising, *crowd(tmp_path, "beside")])
    assert {"cut", "linked", "raising"} <= {name for batch in batches for name in batch}
    assert (results.pop("cut").error.code, results.pop("raising").error.code) == ("truncated", "internal")
    assert len(results["linked"].files) == 2
    assert [result.status for result in results.values()] == ["published"] * (COUNT + 1)


async def test_a_crash_is_the_failure_of_one_model(pipeline, tmp_path, batches):
    crashing = padded(custom_model(tmp_path / "crashing.onnx", "Misbehave", how="segfault"))
    results = await added(pipeline, [crashing, *crowd(tmp_path, "survivor")])
    assert "crashing" in batches[0] and results.pop("crashing").error.code == "worker-crashed"
    assert [result.status for result in results.values()] == ["published"] * COUNT


async def test_an_unexpected_error_of_a_batch_fails_no_model(tmp_path, batches):
    def refuse():
        raise BlockingIOError

    (registry := Injected(tmp_path / "registry")).create()
    async with ingest.Pipeline(registry.before("take", refuse), jobs=1) as pipeline:
        results = await added(pipeline, crowd(tmp_path, "m"))
    assert batches and [result.status for result in results.values()] == ["published"] * COUNT


async def test_a_model_that_hangs_holds_up_no_other(pipeline, tmp_path, batches, monkeypatch):
    monkeypatch.setattr(local_runner, "_BATCH_LIMIT_SECONDS", 0.2)
    slow = custom_model(tmp_path / "slow.onnx", "Misbehave", how="wait", mark=str(tmp_path / "mark"))
    async with pipeline.add_many([padded(slow), *crowd(tmp_path, "quick")]) as results:
        first = [await anext(results) for _ in range(COUNT)]
        (tmp_path / "mark.go").touch()
        last = await anext(results)
    assert "slow" in batches[0] and (last.name, last.status) == ("slow", "published")
    assert {result.status for result in first} == {"published"}


async def test_a_batch_that_is_cancelled_publishes_nothing(tmp_path, batches):
    stuck = custom_model(tmp_path / "stuck.onnx", "Misbehave", how="wait", mark=str(tmp_path / "mark"))
    first = padded(add_model(tmp_path / "first.onnx"), 80)
    async with (
        ingest.Pipeline(tmp_path / "registry", jobs=1) as pipeline,
        pipeline.add_many([first, padded(stuck), *crowd(tmp_path, "later")]),
    ):
        await until(lambda: pids_in(tmp_path / "mark"))
    assert batches[0][:2] == ["first", "stuck"]
    assert (list(pipeline.registry.list()), debris(pipeline.registry.path)) == ([], [])


async def test_what_is_published_is_labelled_and_told_though_nobody_takes_its_result(
    pipeline, tmp_path, batches, monkeypatch
):
    monkeypatch.setattr("ingest.pipeline.pipeline._RESULTS_AHEAD", 0)
    heard = []
    async with pipeline.add_many(crowd(tmp_path, "unread"), aliases=["prod"], on_event=heard.append):
        await until(lambda: batches)
        await until(
            lambda: {*batches[0]} <= {each.name for each in heard if isinstance(each, events.Finished)}
        )
    assert [pipeline.registry.open(f"{name}@prod").version for name in batches[0]] == [1] * len(batches[0])
