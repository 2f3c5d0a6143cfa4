import errno
import gzip
import io
import mmap
import os
import pickle
import random
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ingest
from ingest.options import Limits
from ingest.wire.files import LocalFile, MemoryFile
from ingest.wire.model import read_model, scan
from ingest.wire.scanner import Scanner
from ingest.wire.stream import spool
from tests.support.encodings import field, group, model_around, respelled
from tests.support.judge import assert_faithful
from tests.support.models import exported, model, parse, refusal
from tests.support.registries import add, refused

WEIGHT = np.arange(100_000, dtype=np.float32)


class CountingSource(MemoryFile):
    count = 0

    def read(self, offset, length):
        content = super().read(offset, length)
        self.count += len(content)
        return content


def weights_everywhere(weight=WEIGHT):
    proto = model(
        """g (bool c) => (float[N] y) {
            k = Constant<value = float {0}>()
            f = local.F()
            b = If(c) <then_branch = t () => (float[N] r) { r = Neg(inner) },
                       else_branch = e () => (float[N] s) { s = Neg(w) }>
            y = Sum(w, k, f, b)
        }
        <domain: "local", opset_import: ["": 21]> F () => (z) { z = Constant<value = float {0}>() }""",
        domains={"local": 1},
        w=weight,
    )
    proto.graph.node[0].attribute[0].t.CopyFrom(helper.make_tensor("", 1, weight.shape, weight + 1))
    proto.graph.node[2].attribute[0].g.initializer.append(numpy_helper.from_array(weight + 2, "inner"))
    proto.functions[0].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(weight + 3))
    return proto


def test_weights_are_skipped_wherever_they_are():
    source = CountingSource(weights_everywhere(np.arange(1 << 20, dtype=np.float32)).SerializeToString())
    scanned = read_model(source, ingest.Options())
    assert scanned.skeleton.ByteSize() < 1000
    assert source.count < source.size / 20
    assert sorted(tensor.numpy()[0] for tensor in scanned.tensors) == [0, 1, 2, 3]


def test_skipped_weights_reach_the_export():
    assert_faithful(weights_everywhere(), {"c": np.array(True)}, {"c": np.array(False)})


def test_fields_come_in_any_order_and_a_graph_in_parts():
    proto = model("g (float[N] x) => (float[N] y) { y = Add(x, w) }", w=WEIGHT)
    tensor = proto.graph.initializer.pop().SerializeToString()
    unknown = field(1000, bytes(5000))
    graph = ingest.parse(field(7, field(5, tensor)) + unknown + proto.SerializeToString())
    assert np.array_equal(graph.nodes[0].inputs[1].numpy(), WEIGHT)


def with_a_sparse_constant():
    proto = weights_everywhere(WEIGHT[:600])
    parts = (numpy_helper.from_array(part) for part in (WEIGHT[:400], np.arange(400)))
    sparse = helper.make_sparse_tensor(*parts, [600])
    proto.graph.node.insert(0, helper.make_node("Constant", [], ["thin"], sparse_value=sparse))
    proto.graph.node[-1].input.append("thin")
    return proto


@pytest.mark.parametrize("seed", range(40))
def test_every_spelling_that_protobuf_takes_gives_the_same_model(seed):
    proto = with_a_sparse_constant()
    content = b"".join(respelled(proto, random.Random(seed)))
    by_protobuf = onnx.load_from_string(content)
    by_protobuf.DiscardUnknownFields()
    assert by_protobuf == proto
    assert exported(ingest.parse(content)) == exported(parse(proto))


@pytest.mark.parametrize("encoding", ["raw_data", "float_data"])
def test_a_tensor_whose_data_comes_twice(tmp_path, encoding):
    """Of raw data the last counts, and typed data adds up."""
    halves = [half.tobytes() if encoding == "raw_data" else half for half in WEIGHT.reshape(2, -1)]
    expected = WEIGHT[50_000:] if encoding == "raw_data" else WEIGHT
    parts = [onnx.TensorProto(**{encoding: half}) for half in halves]
    parts[0].MergeFrom(onnx.TensorProto(dims=expected.shape, data_type=1))
    value = onnx.AttributeProto(name="value", type=4).SerializeToString()
    value += b"".join(field(5, part.SerializeToString()) for part in parts)
    node = helper.make_node("Constant", [], ["y"]).SerializeToString() + field(5, value)
    content = model("g () => (y) {}").SerializeToString() + field(7, field(1, node))
    (path := tmp_path / "m.onnx").write_bytes(content)
    add(registry := ingest.Registry(tmp_path / "registry"), path)
    assert np.array_equal(registry.open("m").graph.outputs[0].numpy(), expected)
    registry.open("m").export(tmp_path / "back.onnx", original=True)
    assert (tmp_path / "back.onnx").read_bytes() == content


@pytest.mark.parametrize("producer", ["ORTModule", '\0\0\0\0{"'])
def test_a_producer_that_looks_like_another_format(producer):
    proto = model("g (float[2] x) => (y) { y = Neg(x) }")
    proto.producer_name = producer
    assert parse(proto).info.producer_name == producer


@pytest.mark.parametrize(
    ("tail", "code"),
    [(group(30, b"")[:2], "truncated"), (group(30, b"")[2:], "malformed"), (b"\x7b\x74", "malformed")],
    ids=["open", "stray end", "another's end"],
)
def test_a_broken_group_is_refused(tail, code):
    assert refusal(model_around(numpy_helper.from_array(WEIGHT, "w").SerializeToString()) + tail).code == code


@pytest.mark.parametrize(
    ("content", "code", "word"),
    [
        (b"", "empty-file", "empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
            "lfs-pointer",
            "git lfs pull",
        ),
        (b"\n<!DOCTYPE html><html></html>", "not-onnx", "HTML"),
        (b'{"error": "Entry not found"}', "not-onnx", "JSON"),
        (b"PK\x03\x04 and so on", "not-onnx", "zip"),
        (b"Entry not found\n", "not-onnx", "text"),
        (b'ir_version: 8\ngraph { name: "g" }', "not-onnx", "text"),
        (b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "not-onnx", "pickle"),
        (pickle.dumps({"weight": [1.0]}), "not-onnx", "pickle"),
        (b"\x89HDF\r\n\x1a\n" + bytes(100), "not-onnx", "HDF5"),
        (b"\x14\x00\x00\x00ORTM" + bytes(100), "not-onnx", "onnxruntime"),
        (b'\x08\x01\x00\x00\x00\x00\x00\x00{"a":', "not-onnx", "safetensors"),
        (bytes(5000), "not-onnx", "protobuf"),
        (b"\x08\x08", "truncated", "no graph"),
        (b"\x08\x08\x3a\x03\x0a\x05\x00\x42\x00", "malformed", "protobuf"),
    ],
)
def test_other_files_are_named_for_what_they_are(content, code, word):
    error = refusal(content)
    assert (error.code, word in error.message) == (code, True)


def test_a_file_cut_anywhere_is_refused():
    content = model("g (float[N] x) => (float[N] y) { y = Add(x, w) }", w=WEIGHT[:300]).SerializeToString()
    assert {refusal(content[:size]).code for size in range(1, len(content))} == {"truncated"}


def nested(depth):
    graph = onnx.GraphProto(name="g", doc_string="x" * 2000).SerializeToString()
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))
    return b"\x08\x08" + field(7, graph) + field(8, b"\x10\x15")


@pytest.mark.parametrize(
    ("content", "limits", "limit"),
    [(nested(5000), {}, "depth"), (nested(0), {"graph_bytes": 1000}, "graph_bytes")],
    ids=["depth", "graph_bytes"],
)
def test_limits_are_named(content, limits, limit):
    error = refusal(content, limits=ingest.Limits(**limits))
    assert (error.code, f"limits.{limit}" in error.message) == ("limit-exceeded", True)


def in_attribute(fields):
    return b"\x08\x08" + field(7, field(1, field(5, fields)))


TINY_FIELDS = {
    "floats": in_attribute(helper.make_attribute("a", [0.5] * 50_000).SerializeToString()),
    "ints": in_attribute(helper.make_attribute("a", [1, 300, -1] * 20_000).SerializeToString()),
    "dims": b"\x08\x08" + field(7, field(5, b"\x08\x01" * 40_000)),
    "versions": b"\x08\x08" * 40_000,
}


@pytest.mark.parametrize("content", TINY_FIELDS.values(), ids=TINY_FIELDS)
def test_tiny_fields_take_memory_in_proportion(content):
    """An upload is scanned in the caller's process, where no limit on memory applies."""
    tracemalloc.start()
    try:
        outline = scan(MemoryFile(content), ingest.Limits())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert outline.skeleton == content
    assert peak < 10 * len(content)


async def in_chunks(content, size, sent):
    for start in range(0, len(content), size):
        sent.append(start)
        yield content[start : start + size]


@pytest.mark.parametrize("size", [999, 1 << 22])
async def test_a_stream_is_scanned_as_its_file_is(tmp_path, size):
    content = weights_everywhere().SerializeToString()
    outline = await spool(in_chunks(content, size, []), tmp_path / "spool", ingest.Limits())
    assert outline == scan(MemoryFile(content), ingest.Limits())
    assert (tmp_path / "spool").read_bytes() == content


async def test_a_stream_that_is_no_model_is_not_read_to_its_end(tmp_path):
    sent = []
    with pytest.raises(ingest.IngestError, match="HTML"):
        await spool(
            in_chunks(b"<html>" + bytes(10 << 20), 1 << 16, sent), tmp_path / "spool", ingest.Limits()
        )
    assert len(sent) < 5


@pytest.mark.parametrize("kind", ["path", "text", "bytes", "file", "buffer", "gzip"])
def test_parse_takes_paths_bytes_and_files(tmp_path, kind):
    path, content = tmp_path / "m.onnx", weights_everywhere().SerializeToString()
    path.write_bytes(gzip.compress(content) if kind == "gzip" else content)
    if kind in ("path", "text", "bytes"):
        graph = ingest.parse({"path": path, "text": str(path), "bytes": content}[kind])
    else:
        with (
            io.BytesIO(content)
            if kind == "buffer"
            else (gzip.open if kind == "gzip" else open)(path, "rb") as file
        ):
            graph = ingest.parse(file)
        path.unlink()
    assert np.array_equal(graph.nodes[-1].inputs[0].numpy(), WEIGHT)


def test_parse_says_what_it_takes():
    with pytest.raises(TypeError, match="not ModelProto"):
        ingest.parse(onnx.ModelProto())


def test_a_lazy_weight_is_not_read_from_a_changed_file(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(weights_everywhere(), path)
    graph = ingest.parse(path)
    path.write_bytes(b"other")
    with pytest.raises(ingest.IngestError) as caught:
        graph.nodes[-1].inputs[0].numpy()
    assert caught.value.code == "source-changed"


def test_a_file_that_cannot_be_mapped_is_blamed(tmp_path, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))

    monkeypatch.setattr(mmap, "mmap", refuse)
    onnx.save(weights_everywhere(), path := tmp_path / "m.onnx")
    with refused("unreadable", "m.onnx"):
        read_model(LocalFile(path, mapped=True), ingest.Options()).tensors[0].tobytes()


def test_a_run_of_numeric_fields_is_passed_at_once(monkeypatch):
    steps, field = [], Scanner._field
    monkeypatch.setattr(Scanner, "_field", lambda *arguments: steps.append(1) or field(*arguments))
    content = b"\x08\x0a\x28\x81\x01\xa5\x06abcd\xa1\x06abcdefgh" * 50_000
    assert scan(MemoryFile(content), Limits()).skeleton == content
    assert len(steps) < 100
