"""A source that another machine cannot see travels through the registry."""

import shutil
from contextlib import aclosing

import pytest

import ingest
from ingest.job.files import with_all_files
from ingest.job.source import Source
from ingest.pipeline.local_runner import LocalRunner
from ingest.pipeline.shipment import has_same_files, received, shipped, stamps_of
from ingest.sources.bundles import local_bundle
from tests.support.registries import flip, job_for, layers, refused, save, tree
from tests.support.running import debris


@pytest.mark.parametrize("is_bundle", [False, True])
@pytest.mark.parametrize("name", ["m.onnx", "data"])
def test_a_copy_with_equal_size_and_time_is_not_the_clients_file(tmp_path, name, is_bundle):
    path = save(layers(1), tmp_path / "m.onnx", "data")
    source = local_bundle(tmp_path, ["m.onnx"], tmp_path) if is_bundle else Source.local_model(path)
    stamps = stamps_of(with_all_files(source, ingest.Options()))
    assert has_same_files(stamps)
    aside = (tmp_path / name).rename(tmp_path / "aside")
    assert not has_same_files(stamps)
    shutil.copy2(aside, tmp_path / name)
    assert not has_same_files(stamps)


async def test_a_shipment_is_published_only_as_it_was_sent(tmp_path):
    (registry := ingest.Registry(tmp_path / "registry")).create()
    job = job_for(registry, save(layers(1), tmp_path / "client" / "model.onnx", "weights/data"))
    full_source = with_all_files(job.source, job.options)
    async with aclosing(LocalRunner(1)) as runner, shipped(job, full_source) as shipment:
        async with received(shipment) as arrived:
            assert (await runner.run(arrived, None)).status == "published"
        flip(registry.path / shipment.keys["weights/data"], 5)
        async with received(shipment) as arrived:
            with refused("source-changed", "weights/data did not arrive as it was sent"):
                await runner.run(arrived, None)
    files = {path: file.read_bytes() for path, file in registry.open("m").files.items()}
    assert (files, debris(registry.path)) == (tree(tmp_path / "client"), [])
