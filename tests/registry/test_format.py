"""The format on disk. The registries `format-1` and `format-2` must never be rewritten."""

import base64
import gzip
import hashlib
import json
import shutil
from pathlib import Path

import jsonschema
import msgspec
import numpy as np
import pytest
import referencing
import zarr
from blake3 import blake3

import ingest
from tests.support.models import model
from tests.support.registries import add, layers, square, tree

FIXTURE = Path(__file__).with_name("format-1")
SCHEMAS = Path(__file__).parents[2] / "docs" / "schemas"
LONG = "long" * 40
SOURCES = {  # how the SHA-256 of each source file began
    "Org/net@1": ["88da8c9dcbb15b3f"],
    "Org/net@2": ["2a084b42e3cba611", "6923ba59e0921549"],
    f"{LONG}@1": ["b815716231cfc5b2"],
}
SECOND = FIXTURE.with_name("format-2")
SECOND_SOURCES = {
    "Org/net@1": ["c65bdee7390824e7"],
    "Org/net@2": ["dcce1b44119b2531", "6923ba59e0921549"],
    "b@1": ["44136fa355b3678a", "43735e07bef03d7c", "0cbba344ed41a02f", "ddd5d39f906a86c5"],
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
    now = tree(old.path)
    assert [name for name, content in tree(FIXTURE).items() if now[name] != content] == ["registry.json"]
    assert json.loads(now["registry.json"]) == {"format": 2}
    old.alias("Org/net", "next")
    assert old.aliases("Org/net") == {"next": 4, "prod": 2}


@pytest.mark.parametrize("name", ["Org/net", LONG], ids=["data file", "branches and strings"])
def test_the_source_of_a_first_format_version_is_unchanged_and_heals_it(old, tmp_path, name):
    (model := old.open(name)).export(path := tmp_path / "out" / "m.onnx", original=True)
    shutil.rmtree(old.repository.store.folder(model.manifest.arrays[0]))
    options = ingest.Options(disable=("linear",))  # the fixture's graphs have their MatMuls
    outcome = add(old, path, name, options)
    assert (outcome.status, outcome.manifest.digest) == ("unchanged", model.manifest.digest)
    assert (old.verify().ok, old.rebuild(name, options).status) == (True, "unchanged")
    assert add(old, path, "anew", options).new_bytes == 0
    assert [change for change in old.diff(name, "anew") if change.section != "option"] == []
    path.write_bytes(path.read_bytes() + b"\xfa\x3f\x03new")
    assert add(old, path, name, options).status == "published"


def test_a_reader_of_the_first_format_that_knows_only_the_specification():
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


def test_a_reader_of_the_second_format_that_knows_only_the_specification():
    def digest_of(content):
        return blake3(content).hexdigest()

    def array(digest):
        return zarr.open_array(SECOND / "values" / digest[:2] / digest, mode="r")[...].tobytes()

    def segment(length, literal=None, offset=0, **rest):
        if "array" in rest:
            return (packed.get(rest["array"]) or array(rest["array"]))[offset : offset + length]
        return base64.b64decode(literal) if literal else bytes(length)

    found = {}
    for path in SECOND.glob("models/*/[0-9]*"):
        head, *lines = gzip.decompress(path.read_bytes()).splitlines()
        if not (record := json.loads(head).get("record")):
            continue
        texts = {digest_of(text): text for text in [*lines, *map(array, record.get("blobs", {}).values())]}
        packed = {
            digest: array(pack["array"])[offset : offset + nbytes]
            for listed in record.get("packs", ())
            for pack in json.loads(texts[listed])
            for digest, offset, nbytes, *_ in pack["members"]
        }
        manifest, contents = record["manifest"], []
        for file in manifest["files"]:
            recipes = {each["location"]: each for each in json.loads(texts[file["recipe"]])["files"]}
            contents.append(
                b"".join(segment(**s) for s in (recipes.get(file["path"]) or recipes[""])["segments"])
            )
            assert digest_of(contents[-1]) == file["digest"]
        irs = []
        for name, part in (manifest["parts"] or {"model.onnx": manifest}).items():
            raw = msgspec.json.decode(texts[part["graph_digest"]], type=dict[str, msgspec.Raw])
            irs.append([name, digest_of(b"%b\n%b\n" % (raw["info"], raw["graph"]))])
        files = sorted([file["path"], file["digest"]] for file in manifest["files"])
        identity = json.dumps([bool(manifest["parts"]), files, sorted(irs)], separators=(",", ":"))
        assert digest_of(identity.encode()) == manifest["digest"]
        found[f"{manifest['name']}@{manifest['version']}"] = [fingerprint([each]) for each in contents]
    assert found == SECOND_SOURCES


def test_the_second_format_is_still_read(tmp_path):
    registry = ingest.Registry(shutil.copytree(SECOND, tmp_path / "second"))
    assert (registry.verify().problems, registry.gc().arrays) == ([], 0)
    files = {each.ref: registry.open(each.ref).files.values() for each in registry.list(all_versions=True)}
    assert {ref: [fingerprint(file.chunks()) for file in files[ref]] for ref in files} == SECOND_SOURCES
    net = registry.open("Org/net@prod")
    assert (net.version, net.tags, len(registry.labels(net.name).events())) == (1, {"team": "vision"}, 2)
    assert np.array_equal(net.tensors["w7"].numpy(), square(7, 17))
    (y,) = registry.open("b").parts["onnx/a.onnx"].session().run(None, {"x0": square(9)})
    assert np.allclose(y, square(9) @ square(1) @ square(2))
    assert add(registry, layers(1), "Org/net").manifest.version == 4


VARIED = """g (float[N, "?"] x, seq(float[2]) s, optional(int64[]) o, map(int64, float[1]) m, int64 d = {1})
    => (a, b, c, s, o, m, d) {
    a = Shape(x)
    b = NonZero(x)
    c, "" = my.Odd<i = 1, f = nan, s = "x", t = float[1] {1}, ints = [1], fs = [0.5, inf], ss = ["y"],
        g = body () => (z) { z = Neg(x) }, tp: type_proto = float[3]>(x, "", a)
}"""


def documents_in(folder):
    """Each with the name of its schema."""
    for name in ("manifest", "graph", "recipe", "labels"):
        yield from ((name, json.loads(path.read_bytes())) for path in folder.rglob(f"{name}.json"))
    yield from (("journal", json.loads(path.read_bytes())) for path in folder.glob("journal/*"))
    for path in filter(Path.is_file, folder.glob("models/*/[0-9]*")):
        head, *documents = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
        yield "head", head
        for document in documents:
            yield (
                "packs" if isinstance(document, list) else "graph" if "graph" in document else "recipe",
                document,
            )


def test_the_schemas_describe_every_field(old, tmp_path):
    add(old, model(VARIED, domains={"my": 1}))
    old.remove(add(old, layers(1)).manifest.ref)
    old.tag("m", {"a": "b"})
    schemas = {path.name: json.loads(path.read_text()) for path in SCHEMAS.iterdir()}
    for schema in schemas.values():
        jsonschema.Draft202012Validator.check_schema(schema)
        for definition in schema["$defs"].values():
            if "properties" in definition:
                definition["additionalProperties"] = False
    known = referencing.Registry().with_contents(schemas.items())
    documents = [
        (f"{name}.schema.json", each) for name, each in (*documents_in(old.path), *documents_in(SECOND))
    ]
    assert {name for name, _ in documents} == schemas.keys()
    for name, document in documents:
        jsonschema.validate(document, schemas[name], registry=known)
