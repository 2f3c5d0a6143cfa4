import asyncio
import os
import shutil
import subprocess

import anyio
import onnx
import pytest

import ingest
from ingest import events
from tests.support.bundles import contents, make_bundle
from tests.support.running import (
    CLI,
    add_model,
    custom_model,
    debris,
    environment,
    has_ended,
    pids_in,
    run_cli,
    until,
    wait_until,
    workers_of,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def run(pipeline, *sources, **settings):
    async with pipeline.add_many(sources, **settings) as results:
        return sorted([result async for result in results], key=lambda result: result.name), results.left_out


def stored(pipeline, ref):
    return {path: file.read_bytes() for path, file in pipeline.registry.open(ref).files.items()}


async def test_a_folder_is_one_version_and_each_file_is_read_once(pipeline, tmp_path):
    files, seen = contents(folder := make_bundle(tmp_path / "whole")), []
    (folder / ".hidden").write_text("no")
    result = await pipeline.add(folder, bundle=True, on_event=seen.append)
    assert (result.name, result.version, stored(pipeline, "whole")) == ("whole", 1, files)
    assert list(pipeline.registry.open("whole").parts) == [
        "encoder.onnx",
        "onnx/decoder.onnx",
        "onnx/twin.onnx",
    ]
    assert result.source_bytes == (size := sum(map(len, files.values())))
    assert [(e.done, e.total) for e in seen if isinstance(e, events.Bytes)][-1] == (size, size)
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert (await pipeline.add(moved, "whole", bundle=True)).status == "unchanged"


CHANGES = {
    "a changed tokenizer": lambda folder: (folder / "tokenizer.json").write_text("{}"),
    "a new file": lambda folder: (folder / "docs/more").write_text("x"),
    "a lost file": lambda folder: (folder / "empty").unlink(),
    "a renamed part": lambda folder: (folder / "encoder.onnx").rename(folder / "other.onnx"),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_only_a_changed_bundle_is_read_again(pipeline, tmp_path, change):
    folder = make_bundle(tmp_path / change)
    await pipeline.add(folder, bundle=True)
    assert (await pipeline.add(folder, bundle=True)).skipped
    CHANGES[change](folder)
    assert (await pipeline.add(folder, bundle=True)).version == 2
    assert stored(pipeline, change) == contents(folder)


async def test_a_large_side_file_is_shared_between_versions(pipeline, tmp_path):
    (folder := make_bundle(tmp_path / "large")).joinpath("weights.bin").write_bytes(os.urandom(3 << 20))
    assert (await pipeline.add(folder, bundle=True)).new_bytes > 3 << 20
    (folder / "tokenizer.json").write_text("{}")
    assert (await pipeline.add(folder, bundle=True)).new_bytes < 1 << 16


async def test_parts_run_side_by_side(pipeline, tmp_path):
    for part in "ab":
        custom_model(tmp_path / f"parallel/{part}.onnx", "Misbehave", how="wait", mark=f"{tmp_path}/mark")
    adding = asyncio.create_task(pipeline.add(tmp_path / "parallel", bundle=True))
    await until(lambda: len(set(pids_in(tmp_path / "mark"))) == 2)
    assert not list(pipeline.registry.list("parallel"))
    (tmp_path / "mark.go").touch()
    assert (await adding).status == "published"


def name_data(path, location):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())


FAULTS = {
    "truncated": ("encoder.onnx", lambda path: os.truncate(path, 2000)),
    "external-data-missing": ("onnx/twin.onnx", lambda path: name_data(path, "gone")),
    "worker-crashed": ("bad.onnx", lambda path: custom_model(path, "Misbehave", how="segfault")),
    "external-data-outside": ("key", lambda path: path.symlink_to(__file__)),
    "not-found": ("broken", lambda path: path.symlink_to("nowhere")),
    "unreadable": ("pipe", os.mkfifo),
}


@pytest.mark.parametrize("code", FAULTS)
async def test_one_bad_file_fails_its_bundle_alone_and_is_named(pipeline, tmp_path, code):
    path, spoil = FAULTS[code]
    make_bundle(tmp_path / "zoo/good")
    spoil(make_bundle(tmp_path / "zoo/spoilt") / path)
    (good, spoilt), _ = await run(pipeline, tmp_path / "zoo", bundle=True, prefix=code)
    assert (good.status, spoilt.error.code) == ("published", code)
    assert path in spoilt.error.message
    assert not list(pipeline.registry.list(spoilt.name))
    assert debris(pipeline.registry.path) == []


async def test_a_parts_data_is_taken_whatever_the_patterns_say(pipeline, tmp_path):
    await run(pipeline, make_bundle(tmp_path / "chosen"), bundle=True, include=["twin.onnx", "*.json"])
    assert sorted(stored(pipeline, "chosen")) == [
        "onnx/decoder.onnx.data",
        "onnx/twin.onnx",
        "tokenizer.json",
    ]


async def test_a_hub_cache_gives_its_snapshots(pipeline, tmp_path):
    files, repository = contents(make_bundle(tmp_path / "made")), tmp_path / "cache/models--org--cached"
    for index, (path, content) in enumerate(files.items()):
        blob = repository / f"blobs/{index}" if "json" in path else tmp_path / f"cache/blobs/{index}/{index}"
        for place in (blob, link := repository / "snapshots/abc" / path):
            place.parent.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(content)
        link.symlink_to(os.path.relpath(blob, link.parent))
    for source in (tmp_path / "cache", repository / "snapshots/abc"):
        [result], left_out = await run(pipeline, source, bundle=True, force=True)
        assert (result.error, left_out, stored(pipeline, "org/cached")) == (None, [], files)


async def test_a_file_that_changes_after_its_share_is_done_fails_the_bundle(pipeline, tmp_path):
    folder, mark, seen = tmp_path / "moving", tmp_path / "mark", []
    custom_model(folder / "slow.onnx", "Misbehave", how="wait", mark=str(mark))
    size = add_model(folder / "quick.onnx").stat().st_size
    adding = asyncio.create_task(pipeline.add(folder, bundle=True, on_event=seen.append))
    await until(lambda: pids_in(mark) and any(isinstance(e, events.Bytes) and e.done >= size for e in seen))
    add_model(folder / "quick.onnx", 1)
    (tmp_path / "mark.go").touch()
    with pytest.raises(ingest.IngestError, match=r"quick\.onnx changed"):
        await adding


async def test_cancelling_at_any_moment_leaves_nothing(pipeline, tmp_path):
    folder = make_bundle(tmp_path / "cancelled")
    for milliseconds in (1, 3, 10, 30, 100):
        with anyio.move_on_after(milliseconds / 1000):
            await pipeline.add(folder, bundle=True, force=True)
        assert debris(pipeline.registry.path) == []
    assert (await pipeline.add(folder, bundle=True)).version == 1
    assert pipeline.pool.slots.value == pipeline.jobs


async def test_without_the_flag_what_is_left_out_is_told(pipeline, tmp_path):
    folder = make_bundle(tmp_path / "zoo/m")
    (folder / "onnx/decoder.onnx.data").rename(folder / "onnx/weights.bin")
    for part in ("decoder", "twin"):
        name_data(folder / f"onnx/{part}.onnx", "weights.bin")
    (tmp_path / "zoo/README").touch()
    for _ in range(2):
        results, left_out = await run(pipeline, tmp_path / "zoo", exclude="docs")
        assert (len(results), left_out) == (
            3,
            [f"{tmp_path}/zoo/README", f"{folder}/empty", f"{folder}/tokenizer.json"],
        )


async def test_beside_a_file_that_is_given_alone_only_the_usual_names_count(pipeline, tmp_path):
    _, left_out = await run(pipeline, make_bundle(tmp_path) / "onnx/twin.onnx")
    assert left_out == [f"{tmp_path}/tokenizer.json"]


async def test_a_bundle_of_one_part_answers_for_it(pipeline, tmp_path):
    await run(pipeline, make_bundle(tmp_path / "single"), bundle=True, exclude="onnx")
    model = pipeline.registry.open("single")
    assert model.check() and list(model.tensors) == ["bias"] and model.session().get_inputs()[0].name == "x"


async def test_a_kill_in_mid_bundle_publishes_nothing_and_the_next_run_all(tmp_path):
    folder, mark = make_bundle(tmp_path / "m"), tmp_path / "mark"
    custom_model(folder / "last.onnx", "Misbehave", how="wait", mark=str(mark))
    arguments = ["add", "m", "--bundle", "--jobs", "1", "--plugin", "tests.support.misbehaving_plugin"]
    with subprocess.Popen([*CLI, *arguments], cwd=tmp_path, env=environment()) as process:
        wait_until(lambda: pids_in(mark))  # the smallest part comes after the other parts are stored
        workers = workers_of(process.pid)
        process.kill()
    wait_until(lambda: all(map(has_ended, workers)))
    registry = ingest.Registry(tmp_path / "registry")
    assert not list(registry.list()) and registry.verify().ok
    assert registry.gc().arrays > 0
    (tmp_path / "mark.go").touch()
    assert run_cli(tmp_path, *arguments).stdout == "published  m@1\n"
    registry.open("m").export(tmp_path / "back", original=True)
    assert contents(tmp_path / "back") == contents(folder) and registry.verify().ok
