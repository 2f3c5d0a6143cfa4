"""The source's files come back byte for byte, and only inside the folder that they are sent to."""

import filecmp
import os

import numpy as np
import onnx
import pytest
import zarr
from onnx import TensorProto, helper

import ingest
from tests.support import zoo
from tests.support.registries import add, chunk_file, flip, layers, make_external, refused, save, square, tree


def inline(path):
    save(layers(1, 2, 1), path)


def several_data_files(path):
    save(layers(1, 2, 3, 4, 5), path, "a.bin", "sub/deep/b.bin", "a.bin", "./ünï code")


def small_external_tensors(path):
    save(layers(1, 2, side=4), path, "data", "data")


def typed_fields(path):
    proto = layers(1)
    counts = np.arange(3000)
    for dtype, values in [
        (TensorProto.FLOAT, counts / 7),
        (TensorProto.DOUBLE, counts / 7),
        (TensorProto.INT64, -(counts**3)),
        (TensorProto.FLOAT16, counts / 7),
        (TensorProto.BOOL, counts % 2 == 0),
        (TensorProto.STRING, [b"\xff%d" % count for count in counts]),
    ]:
        proto.graph.initializer.append(helper.make_tensor(f"t{dtype}", dtype, [3000], values))
        proto.graph.output.add(name=f"t{dtype}")
    save(proto, path)


def gaps_and_other_models_parts(path):
    proto, noise = layers(1, 2, 3), np.random.default_rng(0).bytes
    with path.with_name("data").open("wb") as data:
        for tensor, gap in zip(proto.graph.initializer, [noise(200_000), bytes(5000), noise(7)], strict=True):
            data.write(gap)
            data.write(make_external(tensor, "data", data.tell()))
        data.write(bytes(100_000))
    save(proto, path)


def overlapping_tensors(path):
    proto = layers(1, 2, 3, 4)
    path.with_name("data").write_bytes(square(9, 64).tobytes())
    for tensor, offset in zip(proto.graph.initializer, [0, 0, 2048, 1024], strict=True):
        make_external(tensor, "data", offset)
    save(proto, path)


def unused_weight_and_unknown_field(path):
    proto = layers(1)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(square(2), "unused"))
    path.write_bytes(proto.SerializeToString() + b"\xfa\x3f\x03new")


def data_in_the_model_file(path):
    proto = layers(1, 2)
    make_external(proto.graph.initializer[0], path.name, 16)
    save(proto, path)


SOURCES = [
    inline,
    several_data_files,
    small_external_tensors,
    typed_fields,
    gaps_and_other_models_parts,
    overlapping_tensors,
    unused_weight_and_unknown_field,
    data_in_the_model_file,
]


@pytest.mark.parametrize("compress", [False, True], ids=["raw", "compressed"])
@pytest.mark.parametrize("write", SOURCES)
def test_byte_for_byte(registry, tmp_path, write, compress):
    (source := tmp_path / "source").mkdir()
    write(source / "m.onnx")
    add(registry, source / "m.onnx", compress=compress)
    files = tree(source)
    source.rename(tmp_path / "gone")
    assert registry.gc().arrays == 0
    for _ in range(2):  # the second time over the first
        registry.open("m").export(tmp_path / "out" / "m.onnx", original=True)
        assert tree(tmp_path / "out") == files
    assert registry.rebuild("m").status == "unchanged"
    assert registry.verify().ok


def test_weights_are_kept_once(registry):
    proto = layers(1, 2, 3, side=256)
    add(registry, proto)
    assert sum(map(len, tree(registry.path).values())) < proto.ByteSize() * 1.02


@pytest.mark.parametrize("spelling", ["../common/w.bin", "{}/common/w.bin"])
def test_a_data_file_from_outside_stays_inside(registry, tmp_path, spelling):
    path = save(layers(1), tmp_path / "source" / "m.onnx", spelling.format(tmp_path))
    add(registry, path, options=ingest.Options(data_roots=(str(tmp_path / "common"),)))
    (tmp_path / "common" / "w.bin").unlink()
    before = set(tree(tmp_path))
    registry.open("m").export(tmp_path / "out" / "m.onnx", original=True)
    kept, model_file = sorted(set(tree(tmp_path)) - before, reverse=True)
    assert (model_file, kept.rpartition("/")[0]) == ("out/m.onnx", "out/m.onnx.outside")
    assert (tmp_path / kept).read_bytes() == square(1).tobytes()


def link_the_folder(out, precious):
    (out / "sub").symlink_to(precious.parent)


def link_the_file(out, precious):
    (out / "sub").mkdir()
    (out / "sub" / "w.bin").symlink_to(precious)


def take_the_name(out, precious):
    (out / "sub").mkdir()
    (out / "sub" / "w.bin").write_text("mine")


@pytest.mark.parametrize(
    ("prepare", "code"),
    [
        (link_the_folder, "external-data-outside"),
        (link_the_file, "name-conflict"),
        (take_the_name, "name-conflict"),
    ],
)
def test_a_data_file_harms_nothing(registry, tmp_path, prepare, code):
    add(registry, save(layers(1), tmp_path / "source" / "m.onnx", "sub/w.bin"))
    (out := tmp_path / "out").mkdir()
    (precious := tmp_path / "w.bin").write_text("mine")
    prepare(out, precious)
    before = tree(tmp_path)
    with refused(code):
        registry.open("m").export(out / "m.onnx", original=True)
    assert tree(tmp_path) == before


@pytest.mark.parametrize("as_original", [True, False])
@pytest.mark.parametrize("target", ["pipe", "link", "folder", "missing/", ""])
def test_an_export_replaces_only_a_regular_file(registry, tmp_path, monkeypatch, target, as_original):
    add(registry, layers(1))
    (out := tmp_path / "out").mkdir()
    monkeypatch.chdir(out)
    os.mkfifo("pipe")
    os.symlink("elsewhere", "link")
    os.mkdir("folder")
    with refused("invalid-option"):
        registry.open("m").export(target, original=as_original)
    assert (out / "pipe").is_fifo() and (out / "link").is_symlink() and len(os.listdir()) == 3


def test_damage_is_never_given_out(registry, tmp_path):
    add(registry, layers(1))
    flip(chunk_file(registry, "m"), 100)
    for as_original in (True, False):
        with refused("damaged"):
            registry.open("m").export(tmp_path / "out" / "m.onnx", original=as_original)
    with refused("damaged"):
        registry.rebuild("m")
    assert tree(tmp_path / "out") == {}


@pytest.mark.zoo
@pytest.mark.parametrize("name", zoo.NAMES)
def test_the_zoo(registry, tmp_path, name):
    path = zoo.path(name)
    add(registry, path)
    registry.open("m").export(tmp_path / "out.onnx", original=True)
    assert filecmp.cmp(path, tmp_path / "out.onnx", shallow=False)
    assert registry.rebuild("m").status == "unchanged"
    store = registry.repository.store
    stock = [zarr.open_array(store.folder(digest), mode="r")[...].tobytes() for digest in store.sizes()]
    weights = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    assert {weight.tobytes() for weight in weights if weight.nbytes >= store.small_bytes} <= set(stock)
