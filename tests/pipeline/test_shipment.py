"""A source that another machine cannot see travels through the registry."""

import shutil
from contextlib import aclosing

import ingest
from ingest.job.source import Source
from ingest.pipeline.local_runner import LocalRunner
from ingest.pipeline.shipment import received, shipped, stamps_of
from ingest.sources.bundles import local_bundle
from tests.support.registries import flip, job_for, layers, refused, save, tree
from tests.support.running import debris


def test_a_copy_with_equal_sizes_and_times_is_not_the_clients_source(tmp_path):
    save(layers(1), tmp_path / "client" / "m.onnx", "data")
    shutil.copytree(tmp_path / "client", tmp_path / "worker")
    client, worker = (
        local_bundle(tmp_path / at, ["m.onnx", "data"], tmp_path) for at in ("client", "worker")
    )
    assert stamps_of(client) == stamps_of(client) != stamps_of(worker)
    assert stamps_of(Source.local_model(tmp_path / "absent.onnx")) is None


async def test_a_shipment_is_published_only_as_it_was_sent(tmp_path):
    (registry := ingest.Registry(tmp_path / "registry")).create()
    job = job_for(registry, save(layers(1), tmp_path / "client" / "model.onnx", "weights/data"))
    async with aclosing(LocalRunner(1)) as runner, shipped(job, runner.pool) as shipment:
        async with received(shipment) as arrived:
            assert (await runner.run(arrived, None)).status == "published"
        flip(registry.path / shipment.keys["weights/data"], 5)
        async with received(shipment) as arrived:
            with refused("source-changed", "weights/data did not arrive as it was sent"):
                await runner.run(arrived, None)
    files = {path: file.read_bytes() for path, file in registry.open("m").files.items()}
    assert (files, debris(registry.path)) == (tree(tmp_path / "client"), [])
