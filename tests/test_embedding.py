"""The library as a typed Python application takes it."""

import io

import httpx2
import pytest
from fastapi import FastAPI

import ingest
from tests.support.registries import add, layers, original, save


async def test_a_route_can_return_what_the_library_gives(tmp_path):
    registry, app = ingest.Registry(tmp_path), FastAPI()
    add(registry, layers(1))
    add(registry, layers(2))
    model = registry.open("m")
    failed = ingest.Result(
        source="", name="", status="failed", error=ingest.IngestError(ingest.Code.POLICY, "no")
    )

    @app.get("/typed")
    def typed() -> list[ingest.Manifest]:
        return registry.versions("m")

    @app.get("/untyped")
    def untyped():
        others = [
            registry.log("m"),
            registry.diff("m@1", "m@2"),
            registry.gc(),
            registry.verify(),
            model.cost(),
        ]
        return [
            model.manifest,
            model.manifest.inputs,
            failed,
            model.manifest.provenance,
            model.check(),
            *others,
        ]

    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost") as client:
        manifest, inputs, result, *_ = (await client.get("/untyped")).json()
        assert (await client.get("/typed")).json()[1] == manifest
        assert "/typed" in (await client.get("/openapi.json")).json()["paths"]
    assert (manifest["version"], manifest["inputs"], result["error"]["code"]) == (2, inputs, "policy")


async def test_add_takes_a_proto_and_an_open_file(tmp_path):
    proto, path = layers(1), save(layers(2), tmp_path / "saved.onnx", "weights")
    async with ingest.Pipeline(tmp_path / "registry", jobs=1) as pipeline:
        await pipeline.add(proto, "m")
        assert original(pipeline.registry, "m") == proto.SerializeToString()
        assert (await pipeline.add(io.BytesIO(proto.SerializeToString()), "m")).status == "unchanged"
        with open(path, "rb") as file:
            async with pipeline.add_many(file) as results:
                assert [(result.name, result.status) async for result in results] == [("saved", "published")]
        with open(path) as file, pytest.raises(TypeError, match="binary"):
            await pipeline.add(file)


def test_a_star_import_gives_the_operators_and_no_modules():
    names = {}
    exec("from ingest.ops import *", names)
    assert {"Conv2d", "Op", "register"} <= names.keys() and "random" not in names
