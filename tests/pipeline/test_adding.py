import asyncio
import io
import itertools
import os
import threading

import anyio
import numpy as np
import pytest

import ingest
from ingest import events
from ingest.ir import MemoryData
from tests.support.models import parse
from tests.support.registries import layers
from tests.support.running import add_model, bias, debris, until

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def pieces(content, size=1000):
    for start in range(0, len(content), size):
        yield content[start : start + size]


async def gathered(pipeline, *arguments, **settings):
    async with pipeline.add_many(*arguments, **settings) as results:
        return [result async for result in results]


FORMS = {
    "path": lambda path: path,
    "text": str,
    "bytes": lambda path: path.read_bytes(),
    "view": lambda path: memoryview(path.read_bytes()),
    "stream": lambda path: pieces(path.read_bytes()),
    "graph": ingest.parse,
    "graph of a file object": lambda path: ingest.parse(io.BytesIO(path.read_bytes())),
}


@pytest.mark.parametrize("form", FORMS)
async def test_every_form_of_source_is_published(pipeline, tmp_path, form):
    path = add_model(tmp_path / "m.onnx", 1, rows=100)
    first = await pipeline.add(FORMS[form](path), name=form)
    again = await pipeline.add(FORMS[form](path), name=form)
    assert [(r.name, r.status, r.version) for r in (first, again)] == [
        (form, "published", 1),
        (form, "unchanged", 1),
    ]
    model = pipeline.registry.open(form)
    assert model.manifest.digest == first.digest
    np.testing.assert_array_equal(model.graph.nodes[0].inputs[1].numpy(), bias(1, 100))
    if "graph" not in form:
        assert first.digest == (await pipeline.add(path, name="reference")).digest


async def test_a_result_has_the_documented_row(pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_model(tmp_path / "row@x.onnx", external=True)
    result = await pipeline.add("row@x.onnx")
    expected = {"source": "row@x.onnx", "name": "row_x", "status": "published", "version": 1}
    assert result.row() == {**expected, "digest": result.digest, "warnings": [], "error": None}
    assert result.files == (str(tmp_path / "row@x.onnx"), str(tmp_path / "row@x.onnx.data"))
    assert result.source_bytes == sum(map(os.path.getsize, result.files))


async def broken_stream(content):
    yield content[:100]
    raise ConnectionResetError


async def endless_page():
    while True:
        yield b"<html>" * 1000


REFUSED = {
    "missing": (lambda path: path.with_name("none.onnx"), {}, "not-found"),
    "no name": (lambda path: path.read_bytes(), {"name": None}, "invalid-name"),
    "bad name": (lambda path: path, {"name": "a@b"}, "invalid-name"),
    "empty": (lambda path: b"", {}, "empty-file"),
    "cut stream": (lambda path: pieces(path.read_bytes()[:2000]), {}, "truncated"),
    "broken stream": (lambda path: broken_stream(path.read_bytes()), {}, "unreadable"),
    "endless page": (lambda path: endless_page(), {}, "not-onnx"),
    "bytes with data": (
        lambda path: add_model(path, external=True).read_bytes(),
        {},
        "external-data-missing",
    ),
    "several": (lambda path: add_model(path.with_name("b.onnx")).parent, {}, "invalid-option"),
    "unknown pass": (lambda path: path, {"options": ingest.Options(enable=("no",))}, "invalid-option"),
    "bad option": (lambda path: path, {"options": ingest.Options(dims={"n": -1})}, "invalid-option"),
}


@pytest.mark.parametrize("case", REFUSED)
async def test_a_refusal_raises_its_code_and_leaves_nothing(pipeline, tmp_path, case):
    make, settings, code = REFUSED[case]
    with pytest.raises(ingest.IngestError) as caught:
        await pipeline.add(make(add_model(tmp_path / "a.onnx")), **{"name": "refused", **settings})
    assert caught.value.code == code
    assert not list(pipeline.registry.list("refused"))
    assert debris(pipeline.registry.path) == []


async def test_one_name_for_a_folder_of_several_models_publishes_none(pipeline, tmp_path):
    add_model(tmp_path / "a.onnx")
    add_model(tmp_path / "b.onnx", 1)
    [result] = await gathered(pipeline, tmp_path, name="which")
    assert result.error.code == "invalid-option"
    assert not list(pipeline.registry.list("which"))


async def test_options_hold_for_one_call(pipeline, tmp_path):
    path = add_model(tmp_path / "dims.onnx")
    await pipeline.add(path, options=ingest.Options(dims={"batch": 3}))
    await pipeline.add(path)
    types = [manifest.inputs[0].type for manifest in pipeline.registry.versions("dims")]
    assert types == ["float32[3, 1024]", "float32[batch, 1024]"]


async def test_events_tell_the_way_of_a_model(pipeline, tmp_path):
    seen = []
    path = add_model(tmp_path / "events.onnx", 5, rows=500)
    result = await pipeline.add(path, on_event=seen.append)
    job, size = seen[0].job, path.stat().st_size
    assert seen[0] == events.Queued(job, "events", str(path), size)
    assert seen[-1] == events.Finished(job, "events", result)
    phases = [event.phase for event in seen if isinstance(event, events.Phase)]
    assert (phases[0], phases[-1]) == ("scan", "finalization")
    done = [event.done for event in seen if isinstance(event, events.Bytes)]
    assert done == sorted(done) and done[-1] == size


async def test_a_faulty_listener_fails_no_model(pipeline, tmp_path, caplog):
    result = await pipeline.add(add_model(tmp_path / "listener.onnx"), on_event=lambda event: 1 / 0)
    assert result.status == "published"
    assert "ZeroDivisionError" in caplog.text


async def test_a_run_goes_on_past_failures(pipeline, tmp_path):
    for seed, name in enumerate(["one/a", "one/sub/b", "two/a"]):
        add_model(tmp_path / f"{name}.onnx", seed)
    (tmp_path / "one/bad.onnx").write_text("<html>")
    sources = [tmp_path / "one", tmp_path / "two", tmp_path / "one/a.onnx", tmp_path / "none"]
    results = await gathered(pipeline, sources, prefix="run")
    assert sorted((r.name, r.error.code if r.error else r.status) for r in results) == [
        ("run/a", "name-conflict"),
        ("run/a", "published"),
        ("run/bad", "not-onnx"),
        ("run/none", "not-found"),
        ("run/sub/b", "published"),
    ]
    assert all(result.source in result.error.message for result in results if result.error)
    assert [m.provenance.source for m in pipeline.registry.versions("run/a")] == [
        str(tmp_path / "one/a.onnx")
    ]


async def test_the_largest_models_start_first(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr("ingest.sources.runs._MOST_SECONDS", 1000)
    for name, rows, external in [("a", 1, False), ("b", 30, True), ("c", 20, False), ("d", 2, False)]:
        add_model(tmp_path / f"{name}.onnx", rows=rows, external=external)
    seen = []
    await gathered(pipeline, tmp_path, prefix="order", on_event=seen.append)
    assert [event.name[-1] for event in seen if isinstance(event, events.Queued)] == list("bcda")


async def test_sources_are_taken_only_as_results_are(pipeline, tmp_path):
    numbers, seen = itertools.count(), []
    endless = (tmp_path / f"{number}.onnx" for number in numbers)
    async with pipeline.add_many(endless, on_event=seen.append) as results:
        assert (await anext(results)).error.code == "not-found"
        await until(lambda: sum(isinstance(event, events.Finished) for event in seen) > 64)
        await anyio.wait_all_tasks_blocked()
        assert next(numbers) < 10_000


async def test_an_error_of_the_caller_comes_out_as_itself(pipeline, tmp_path):
    with pytest.raises(KeyError):
        async with pipeline.add_many([add_model(tmp_path / "own.onnx")]):
            raise KeyError
    with pytest.raises(TypeError, match="not int"):
        await gathered(pipeline, [3])


async def test_a_pipeline_must_be_open(tmp_path):
    with pytest.raises(RuntimeError, match="async with"):
        await ingest.Pipeline(tmp_path).add("m.onnx")


async def test_the_resulting_version_is_labelled(pipeline, tmp_path):
    path = add_model(tmp_path / "labelled.onnx")
    await pipeline.add(path, aliases="prod", tags={"team": "a"})
    [again] = await gathered(pipeline, path, aliases=["next"], tags={"run": "7"})
    model = pipeline.registry.open("labelled@prod")
    assert (again.status, model.aliases, model.tags) == (
        "unchanged",
        ["next", "prod"],
        {"team": "a", "run": "7"},
    )
    with pytest.raises(ingest.IngestError, match="alias"):
        await pipeline.add(add_model(path, 1), aliases=["3"])
    assert pipeline.registry.open("labelled").version == 1


async def test_a_hub_cache_may_keep_each_file_in_other_blobs(pipeline, tmp_path):
    made = add_model(tmp_path / "made/m.onnx", external=True)
    snapshot = tmp_path / "cache/models--org--xet/snapshots/abc"
    snapshot.mkdir(parents=True)
    for name, blob in (("m.onnx", "models--org--xet/blobs/1"), ("m.onnx.data", "blobs/cd/cd12")):
        (tmp_path / "cache" / blob).parent.mkdir(parents=True)
        (snapshot / name).symlink_to(made.with_name(name).rename(tmp_path / "cache" / blob))
    assert (await pipeline.add(tmp_path / "cache")).name == "org/xet/m"
    (tmp_path / "cache/blobs").rename(tmp_path / "elsewhere")
    (tmp_path / "cache/blobs").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ingest.IngestError, match="lies outside"):
        await pipeline.add(tmp_path / "cache", force=True)


async def test_cancelling_the_task_stops_the_export_of_a_graph(pipeline):
    begun, cancelled, chunks = threading.Event(), threading.Event(), []

    class Slow(MemoryData):
        def chunks(self):
            for start in range(0, self.nbytes, 1024):
                begun.set()
                cancelled.wait(60)
                chunks.append(start)
                yield bytes(1024)

    graph = parse(layers(1))
    [weight] = [value for value in graph.nodes[0].inputs if value.data]
    weight.data = Slow(weight.data.dtype, weight.data.shape, weight.data.tobytes())
    task = asyncio.create_task(pipeline.add(graph, "m"))
    await until(begun.is_set)
    task.cancel()
    asyncio.get_running_loop().call_later(0.1, cancelled.set)
    await asyncio.wait([task])
    assert (task.cancelled(), chunks, debris(pipeline.registry.path)) == (True, [0], [])


async def test_a_stream_that_was_cancelled_cancels_the_call(pipeline):
    async def stream():
        (future := asyncio.Future()).cancel()
        yield await future

    await asyncio.wait([task := asyncio.create_task(pipeline.add(stream(), "m"))])
    assert task.cancelled()
