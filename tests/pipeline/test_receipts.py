import os
import shutil

import pytest

import ingest
from tests.support.registries import chunk_file, flip
from tests.support.running import add_model

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def added_until_skipped(pipeline, path):
    await pipeline.add(path)
    result = await pipeline.add(path)
    assert result.skipped
    return result


def rewrite_data(path):
    data = path.with_suffix(".onnx.data")
    before = data.stat()
    data.write_bytes(bytes(before.st_size))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))


def first_array(registry, name):
    return registry.repository.store.folder(registry.open(name).manifest.arrays[0])


async def test_an_unchanged_source_is_not_read(pipeline, tmp_path):
    path = add_model(tmp_path / "same.onnx", external=True)
    first = await pipeline.add(path)
    skipped = await added_until_skipped(pipeline, path)
    assert skipped.row() == {**first.row(), "status": "unchanged"}
    assert (skipped.source_bytes, skipped.files) == (0, first.files)


CHANGES = {
    "force": ("unchanged", {"force": True}, lambda path, registry: None),
    "options": ("published", {"options": ingest.Options(dims={"batch": 1})}, lambda path, registry: None),
    "touched": ("unchanged", {}, lambda path, registry: path.touch()),
    "data": ("published", {}, lambda path, registry: rewrite_data(path)),
    "tensor": ("unchanged", {}, lambda path, registry: shutil.rmtree(first_array(registry, "tensor"))),
    "bit": ("unchanged", {}, lambda path, registry: flip(chunk_file(registry, "bit"), 9)),
    "receipt": (
        "unchanged",
        {},
        lambda _, registry: [flip(path, -5) for path in registry.path.glob("receipts/*")],
    ),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_a_change_has_the_source_read(pipeline, tmp_path, change):
    status, settings, apply = CHANGES[change]
    await added_until_skipped(pipeline, path := add_model(tmp_path / f"{change}.onnx", external=True))
    apply(path, pipeline.registry)
    result = await pipeline.add(path, **settings)
    assert (result.status, result.skipped) == (status, False)
    assert pipeline.registry.verify().ok


async def test_a_version_that_rots_after_its_first_receipt_is_healed(pipeline, tmp_path):
    path = add_model(tmp_path / "rotten.onnx")
    await pipeline.add(path)
    assert (await pipeline.add(path)).skipped
    flip(pipeline.registry.path / "models/rotten/1", -20)
    assert not (await pipeline.add(path)).skipped
    assert pipeline.registry.verify().ok


async def test_a_newer_version_has_the_source_read(pipeline, tmp_path):
    await added_until_skipped(pipeline, path := add_model(tmp_path / "newer.onnx"))
    await pipeline.add(add_model(tmp_path / "other.onnx", 1).read_bytes(), name="newer")
    assert (await pipeline.add(path)).version == 3


async def test_another_release_reads_the_source(pipeline, tmp_path, monkeypatch):
    await added_until_skipped(pipeline, path := add_model(tmp_path / "release.onnx"))
    monkeypatch.setattr("ingest.pipeline.call.VERSION", "99")
    assert not (await pipeline.add(path)).skipped
