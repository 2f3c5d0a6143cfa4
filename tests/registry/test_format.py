"""The format on disk. The registry `format-1` is from the first release, and must never be rewritten."""

import base64
import hashlib
import json
import shutil
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import zarr
from blake3 import blake3

import ingest
from tests.support.models import model
from tests.support.registries import add, layers, square

FIXTURE = Path(__file__).with_name("format-1")
SCHEMAS = Path(__file__).parents[2] / "docs" / "schemas"
LONG = "long" * 40
SOURCES = {  # how the SHA-256 of each source file began
    "Org/net@1": ["88da8c9dcbb15b3f"],
    "Org/net@2": ["2a084b42e3cba611", "6923ba59e0921549"],
    f"{LONG}@1": ["b815716231cfc5b2"],
}


def fingerprint(chunks):
    return hashlib.sha256(b"".join(chunks)).hexdigest()[:16]


@pytest.fixture
def old(tmp_path):
    return ingest.Registry(shutil.copytree(FIXTURE, tmp_path / "old"))


def test_the_first_format_is_still_read(old):
    assert old.verify().ok
    files = {
        manifest.ref: old.open(manifest.ref).original_files() for manifest in old.list(all_versions=True)
    }
    assert {ref: [fingerprint(file.chunks()) for file in files[ref]] for ref in files} == SOURCES
    net = old.open("Org/net@prod")
    assert (net.version, net.tags) == (2, {"team": "vision"})
    assert np.array_equal(net.graph.nodes[1].inputs[1].numpy(), square(2, 17))
    x = square(1, 600)
    y, words = old.open(LONG).session().run(None, {"c": np.array(True), "x": x})
    assert (np.array_equal(y, x), words[-1]) == (True, "word119")


def test_the_first_format_is_still_written_to(old):
    outcome = add(old, layers(2, 1, side=17), "Org/net")
    assert (outcome.manifest.version, outcome.new_bytes, old.gc().arrays) == (4, 0, 0)


def test_a_reader_that_knows_only_the_specification():
    def array(digest):
        stored = zarr.open_array(FIXTURE / "values" / digest[:2] / digest, mode="r")
        content = stored[...].tobytes()
        header = f"{stored.attrs['dtype']}[{','.join(map(str, stored.attrs['shape']))}]\n"
        assert blake3(header.encode() + content).hexdigest() == digest
        return content

    def segment(length, literal=None, offset=0, **rest):
        if "array" in rest:
            return array(rest["array"])[offset : offset + length]
        return base64.b64decode(literal) if literal else bytes(length)

    found = {}
    for path in FIXTURE.glob("models/*/*/manifest.json"):
        manifest = json.loads(text := path.read_bytes())
        assert blake3(text[79:]).hexdigest() == manifest["checksum"]
        graph, recipe = (path.with_name(name).read_bytes() for name in ("graph.json", "recipe.json"))
        lines = f"{blake3(graph).hexdigest()}\n{blake3(recipe).hexdigest()}\n"
        assert blake3(lines.encode()).hexdigest() == manifest["digest"]
        found[f"{manifest['name']}@{manifest['version']}"] = [
            fingerprint(segment(**part) for part in file["segments"]) for file in json.loads(recipe)["files"]
        ]
    assert found == SOURCES


VARIED = """g (float[N, "?"] x, seq(float[2]) s, optional(int64[]) o, map(int64, float[1]) m, int64 d = {1})
    => (a, b, c, s, o, m, d) {
    a = Shape(x)
    b = NonZero(x)
    c, "" = my.Odd<i = 1, f = nan, s = "x", t = float[1] {1}, ints = [1], fs = [0.5, inf], ss = ["y"],
        g = body () => (z) { z = Neg(x) }, tp: type_proto = float[3]>(x, "", a)
}"""


@pytest.mark.parametrize("name", ["manifest", "graph", "recipe", "labels"])
def test_the_schemas_describe_every_field(old, name):
    add(old, model(VARIED, domains={"my": 1}))
    schema = json.loads((SCHEMAS / f"{name}.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    for definition in schema["$defs"].values():
        if "properties" in definition:
            definition["additionalProperties"] = False
    paths = list(old.path.rglob(f"{name}.json"))
    assert paths
    for path in paths:
        jsonschema.validate(json.loads(path.read_bytes()), schema)
