"""Versions, names and manifests."""

import subprocess
import sys

import numpy as np
import pytest

import ingest
from ingest.ir.encode import encode
from tests.support.models import model
from tests.support.registries import Listening, add, layers, original, refused, save, square, tree


def test_versions_follow_content(registry):
    outcomes = [add(registry, layers(*seeds)) for seeds in [(1, 2), (1, 2), (1, 3), (1, 2)]]
    assert [(o.status, o.manifest.version, o.new_bytes) for o in outcomes] == [
        ("published", 1, 8192),
        ("unchanged", 1, 0),
        ("published", 2, 4096),
        ("published", 3, 0),
    ]
    assert [manifest.version for manifest in registry.versions("m")] == [1, 2, 3]
    assert registry.open("m").version == 3
    assert np.array_equal(registry.open("m@2").graph.nodes[1].inputs[1].numpy(), square(3))
    assert not list((registry.path / "staging").iterdir())


def test_the_digest_covers_source_and_ir_only(registry, tmp_path):
    def digest(source, name, **arguments):
        return add(registry, source, name, **arguments).manifest.digest

    plain = digest(layers(1), "a", compress=True)
    assert digest(save(layers(1), tmp_path / "elsewhere.onnx"), "b") == plain
    assert digest(layers(1), "c", options=ingest.Options(strict=True)) == plain
    assert digest(layers(1), "d", options=ingest.Options(dims={"N": 2})) != plain
    unused = add(registry, layers(1), "a", options=ingest.Options(dims={"other": 2}))
    assert (unused.status, [warning.code for warning in unused.warnings]) == ("unchanged", ["unused-dim"])
    noted = layers(1)
    noted.graph.initializer[0].doc_string = "not in the IR"
    assert digest(noted, "e") != plain


def test_one_graph_file_with_other_data_is_another_version(registry, tmp_path):
    paths = [save(layers(seed), tmp_path / str(seed) / "m.onnx", "data") for seed in (1, 2)]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    outcomes = [add(registry, path) for path in paths]
    assert [outcome.manifest.version for outcome in outcomes] == [1, 2]
    assert set(outcomes[0].files) == {str(paths[0]), str(paths[0].with_name("data"))}


def test_the_manifest(registry, monkeypatch):
    text = "g (int64[N] x) => (y, z) { h = Gather(w, x) y = Sin(h) z = my.Odd(y) }"
    proto = model(text, domains={"my": 1}, w=square(1))
    proto.producer_name = "maker"
    progress = []
    published = add(
        registry, proto, host=Listening(lambda *counts: progress.append(counts), monkeypatch)
    ).manifest
    manifest = registry.open("m").manifest
    assert manifest == published
    assert [(port.name, port.type) for port in manifest.outputs] == [("y", "float32[N, 32]"), ("z", "?")]
    assert manifest.inputs[0].structure == {"kind": "tensor", "dtype": "int64", "shape": ["N"]}
    assert (manifest.operators, manifest.opaque) == ({"Gather": 1, "Sin": 1, "my.Odd": 1}, ["my.Odd"])
    assert (manifest.values, manifest.ranked, manifest.resolved) == (3, 2, 2)
    assert [(w.name, w.shape, w.digest) for w in manifest.weights] == [("w", (32, 32), *manifest.arrays)]
    assert (manifest.provenance.source, manifest.provenance.producer) == ("test", "maker")
    assert progress == sorted(progress)
    assert progress[-1] == (manifest.logical_bytes, proto.ByteSize())


NAMES = [
    *["a", "A", "a/1", "a/", "/a", "a%2f1", "a\\1", "a ", "a.", ".", "..", "../x", "/etc/x", ".a", "~", "1"],
    *["é", "e\u0301", "模型", "🙂" * 300, "x" * 128, "x" * 129, "x" * 5000, "x" * 5000 + "X", "<script>"],
]


def test_names_neither_collide_nor_escape(registry, tmp_path):
    for seed, name in enumerate(NAMES):
        assert add(registry, layers(seed, side=2), name).manifest.version == 1
    for seed, name in enumerate(NAMES):
        assert original(registry, f"{name}@1") == layers(seed, side=2).SerializeToString()
    assert [manifest.name for manifest in registry.list()] == sorted(NAMES)
    assert {*tmp_path.iterdir()} - {tmp_path / "cache"} == {registry.path}
    folders = [path.name for path in (registry.path / "models").iterdir()]
    assert len({folder.lower() for folder in folders if folder.isascii()}) == len(NAMES)


@pytest.mark.parametrize("name", ["", "a@1", "a\0", "a\x1b[2J", "a\udcff"], ids=ascii)
def test_bad_names(registry, name):
    with refused("invalid-name"):
        add(registry, layers(1), name)


@pytest.mark.parametrize("ref", ["other", "m@2", "m@0", "m@prod", "M"])
def test_unknown_refs(registry, ref):
    add(registry, layers(1))
    with refused("unknown-model", ref):
        registry.open(ref)


def test_a_reshaped_weight_is_not_stored_twice(registry):
    text = "g (float[N, 16] x) => (y) { v = Reshape(w, shape) y = MatMul(x, v) }"
    assert add(registry, model(text, w=square(1), shape=np.array([16, 64]))).new_bytes == 4096
    stored = registry.open("m")
    assert np.array_equal(stored.graph.nodes[-1].inputs[1].numpy(), square(1).reshape(16, 64))
    assert encode(stored.graph).bound() == stored.graph_json()


def test_a_refused_model_leaves_nothing(registry):
    proto = layers(1, 2, side=600)
    proto.graph.node[1].input[0] = "nowhere"
    with refused("invalid-graph"):
        add(registry, proto)
    assert list(tree(registry.path)) == ["registry.json"]


def test_reading_creates_nothing(registry):
    with refused("not-a-registry"):
        list(registry.list())
    registry.path.mkdir()
    assert (list(registry.list()), registry.verify().ok, registry.gc(dry_run=True).arrays) == ([], True, 0)
    assert not list(registry.path.iterdir())


@pytest.mark.parametrize(
    ("file", "content", "code"),
    [
        ("notes.txt", "", "not-a-registry"),
        ("registry.json", "[]", "not-a-registry"),
        ("registry.json", '{"format": 3, "more": true}', "newer-format"),
    ],
)
def test_other_folders_are_left_alone(registry, file, content, code):
    registry.path.mkdir()
    (registry.path / file).write_text(content)
    for use in (registry.create, registry.gc, registry.verify, lambda: registry.open("m")):
        with refused(code):
            use()
    assert [path.name for path in registry.path.iterdir()] == [file]


def test_reading_a_manifest_loads_no_heavy_package(registry):
    add(registry, layers(1))
    script = (
        "import sys, ingest; registry = ingest.Registry(sys.argv[1]); registry.open('m'); [*registry.list()];"
        "print(*{'numpy', 'onnx', 'zarr'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, registry.path], text=True) == "\n"
