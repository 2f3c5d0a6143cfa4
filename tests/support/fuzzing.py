"""Damages valid models, byte by byte and field by field, and checks what ingestion makes of them."""

import random
from functools import cache

import msgspec
import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from hypothesis import strategies as st
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import ingest
from ingest.errors import Code
from ingest.ir.encode import encode
from ingest.ir.operator import attribute_fields
from ingest.ir.summary import summarize
from ingest.ops import catalog
from ingest.wire.files import MemoryFile
from ingest.wire.model import scan
from tests.support.encodings import external
from tests.support.encodings import field as delimited
from tests.support.models import exported, model, through_json
from tests.support.node_cases import cases, in_form

NUMBERS = [0, 1, -1, 2, 3, -2, 5, 7, 16, 100, -100, 2**31 - 1, 2**31, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, -1.0, 3.0, 1e-30, 1e30, float("inf"), float("nan")]
WORDS = ["", "?", "x", "a b", "SAME_UPPER", "VALID", "ij,jk->ik", "...", "../x", "\x1b[2J", "com.microsoft"]


@cache
def _large_seed():
    proto = model(
        """g (float[n] x, bool c) => (float[n] y) {
            k = local.F<v = 1>(x)
            y = If(c) <then_branch = t () => (float[n] a) { a = Add(k, w) },
                       else_branch = e () => (float[n] b) { b = Cast<to = 1>(typed) }>
        }
        <domain: "local", opset_import: ["": 21]> F <v> (p) => (q) { q = Cast<to: int = @v>(p) }""",
        domains={"local": 1},
        w=np.arange(300, dtype=np.float32),
    )
    graph = proto.graph
    graph.node[1].attribute[1].g.initializer.append(helper.make_tensor("typed", 7, [700], range(700)))
    graph.initializer.append(helper.make_tensor("words", TensorProto.STRING, [300], [b"word"] * 300))
    graph.initializer.append(helper.make_tensor("packed", TensorProto.FLOAT, [300], range(300)))
    indices = numpy_helper.from_array(np.arange(200))
    graph.sparse_initializer.append(
        helper.make_sparse_tensor(helper.make_tensor("s", 1, [200], range(200)), indices, [999])
    )
    return proto


@cache
def _small_cases():
    return [case for _, case in sorted(cases().items()) if case.model.ByteSize() < 6000]


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for item in [value] if isinstance(value, Message) else value:
                yield from _messages(item)


def _other_value(rng, field, names):
    if field.cpp_type == field.CPPTYPE_STRING:
        word = rng.choice(names if rng.random() < 0.6 else WORDS)
        return word.encode() if field.type == field.TYPE_BYTES else word
    if field.cpp_type in (field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE):
        return rng.choice(FLOATS)
    if field.cpp_type == field.CPPTYPE_ENUM:
        return rng.choice(field.enum_type.values).number
    number = rng.choice(NUMBERS) if rng.random() < 0.6 else rng.randrange(-4, 30)
    if field.cpp_type == field.CPPTYPE_INT32:
        return max(-(2**31), min(number, 2**31 - 1))
    return abs(number) if field.cpp_type == field.CPPTYPE_UINT64 else number


def _change_field(rng, proto):
    messages = list(_messages(proto))
    names = [
        name for node in messages if isinstance(node, onnx.NodeProto) for name in (*node.input, *node.output)
    ]
    message = rng.choice(messages)
    field = rng.choice([field for field, _ in message.ListFields()] * 4 + list(message.DESCRIPTOR.fields))
    current = getattr(message, field.name)
    if rng.random() < 0.1:
        message.ClearField(field.name)
    elif not field.is_repeated:
        if field.message_type is None:
            setattr(message, field.name, _other_value(rng, field, names or WORDS))
    elif current and rng.random() < 0.3:
        del current[rng.randrange(len(current))]
    elif field.message_type is not None:
        current.append(rng.choice(current)) if current else current.add()
    elif current and rng.random() < 0.7:
        current[rng.randrange(len(current))] = _other_value(rng, field, names or WORDS)
    else:
        current.append(_other_value(rng, field, names or WORDS))


def _random_tensor(rng, name, dtype):
    shape = [rng.randrange(4) for _ in range(rng.choice([0, 1, 1, 1, 2]))]
    pool = FLOATS if dtype.kind == "f" else NUMBERS[: rng.choice([8, None])]
    with np.errstate(all="ignore"):
        values = np.array([rng.choice(pool) for _ in range(int(np.prod(shape)))]).astype(dtype)
    return numpy_helper.from_array(values.reshape(shape), name)


def _change_constant(rng, proto):
    if proto.graph.initializer:
        tensor = rng.choice(proto.graph.initializer)
        dtype = {1: "float32", 7: "int64"}.get(tensor.data_type) or rng.choice(
            ["int32", "float64", "bool", "uint8"]
        )
        tensor.CopyFrom(_random_tensor(rng, tensor.name, np.dtype(dtype)))


def _change_input(rng, proto):
    if proto.graph.input:
        info = rng.choice(proto.graph.input)
        shape = [rng.choice([0, 1, 2, 3, "n", "m", 2**40]) for _ in range(rng.randrange(6))]
        info.type.CopyFrom(helper.make_tensor_type_proto(info.type.tensor_type.elem_type or 1, shape))


def _change_attribute(rng, proto):
    """Sets an attribute that the operator has, or once had, to an unlikely value."""
    nodes = [node for node in proto.graph.node if onnx.defs.has(node.op_type, node.domain)]
    if not nodes:
        return
    node = rng.choice(nodes)
    attributes = _attributes_ever()[node.domain, node.op_type]
    if attributes:
        name, kind = rng.choice(attributes)
        kind = kind if rng.random() < 0.9 else rng.choice([1, 2, 3, 6, 7])
        count = rng.randrange(1, 7)
        value = {
            AttributeProto.INT: rng.choice(NUMBERS),
            AttributeProto.INTS: [rng.choice(NUMBERS[: rng.choice([2, 6, None])]) for _ in range(count)],
            AttributeProto.FLOAT: rng.choice(FLOATS),
            AttributeProto.FLOATS: [rng.choice(FLOATS) for _ in range(count)],
            AttributeProto.TENSOR: _random_tensor(rng, "", np.dtype("float32")),
        }.get(kind, rng.choice(WORDS))
        kept = [attribute for attribute in node.attribute if attribute.name != name]
        del node.attribute[:]
        node.attribute.extend([*kept, helper.make_attribute(name, value)])


@cache
def _attributes_ever():
    found = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        named = {(name, int(attribute.type)) for name, attribute in schema.attributes.items()}
        found.setdefault((schema.domain, schema.name), set()).update(named)
    return {key: sorted(named) for key, named in found.items()}


def _change_opset(rng, proto):
    for entry in proto.opset_import:
        entry.version = rng.randrange(1, 31) if not entry.domain else rng.randrange(1, 6)


def _change_operator(rng, proto):
    if proto.graph.node:
        node, cls = rng.choice(proto.graph.node), rng.choice(catalog.built_in())
        node.domain, node.op_type = cls.domain, cls.__name__
        del node.attribute[:]
        node.input.extend(rng.choices(node.input or [""], k=rng.choice([0, 0, 1, 3, 6, 9])))
        for name, kind, default in attribute_fields(cls):
            if default is msgspec.NODEFAULT or rng.random() < 0.2:
                number = rng.choice(NUMBERS[: rng.choice([5, None])])
                given = {"int": number, "ints": [number] * rng.randrange(1, 4), "float": 0.5, "floats": [0.5]}
                node.attribute.append(helper.make_attribute(name, given.get(kind, rng.choice(WORDS))))
        proto.opset_import.extend(
            helper.make_opsetid(d, 1) for d in {cls.domain} - {e.domain for e in proto.opset_import}
        )


def _add_external(rng, proto):
    place = {"offset": rng.choice(NUMBERS), "length": rng.choice(NUMBERS)}
    proto.graph.initializer.append(external("outside", np.zeros(3), rng.choice(WORDS), **place))


_CHANGES = [_change_field] * 4 + [_change_constant, _change_input, _change_attribute] * 3
_CHANGES += [_change_opset, _change_operator] * 3 + [_add_external]


def _damaged_structure(rng):
    if rng.random() < 0.1:
        proto = onnx.ModelProto.FromString(_large_seed().SerializeToString())
    else:
        proto = in_form(
            rng.choice(_small_cases()), rng.choice(["static", "symbolic", "constant", "unranked"])
        )[0]
    for _ in range(rng.choice([1, 1, 2, 3])):
        rng.choice(_CHANGES)(rng, proto)
    return proto.SerializeToString()


def _damaged_bytes(rng):
    content = bytearray(
        (_large_seed() if rng.random() < 0.6 else rng.choice(_small_cases()).model).SerializeToString()
    )
    for _ in range(rng.choice([1, 1, 2, 5])):
        start, other = rng.randrange(len(content) + 1), rng.randrange(len(content) + 1)
        insert = rng.choice([b"", rng.randbytes(1), b"\xff" * 9, content[other : other + rng.randrange(40)]])
        content[start : start + rng.choice([len(insert), len(insert), 0, 1])] = insert
    return bytes(content)


def _from_seed(damage):
    return st.integers(0, 2**64).map(lambda seed: damage(random.Random(seed)))


damaged_structures, damaged_bytes = _from_seed(_damaged_structure), _from_seed(_damaged_bytes)


def check_ingestion(content):
    """The model must become IR that can be stored, shown and exported, or be refused for a stated reason."""
    try:
        graph = ingest.parse(content, ingest.Options(limits=ingest.Limits(sparse_bytes=1 << 20)))
        summarize(graph), encode(graph).bound()
    except ingest.IngestError as error:
        assert error.code is not Code.INTERNAL, error
        return
    again = through_json(graph)
    assert str(again) == str(graph)
    exported(again)


def _without_data(proto):
    """Clears each tensor but for its name, and gives them all as they were."""
    tensors = [message for message in _messages(proto) if isinstance(message, TensorProto)]
    found = [TensorProto.FromString(tensor.SerializeToString()) for tensor in tensors]
    for tensor in tensors:
        tensor.Clear()
    return found


def check_scanner(content):
    """The scanner must agree with protobuf: on every field outside the tensors, and on each tensor."""
    try:
        expected = onnx.ModelProto.FromString(content)
    except DecodeError:
        expected = None
    try:
        outline = scan(MemoryFile(content), ingest.Limits())
        found = onnx.ModelProto.FromString(outline.skeleton)
        payloads = [_put_together(payload, content) for payload in outline.payloads]
    except (ingest.IngestError, DecodeError):
        assert expected is None or _has_groups(expected) or not content or content[0] != 8
        return
    assert expected is not None
    for ours, theirs in zip(_without_data(found), _without_data(expected), strict=True):
        if ours.external_data and ours.external_data[0].key == "location":
            if ours.dims or ours.data_type or len(ours.external_data) > 1:
                continue  # given in several parts, which ingestion refuses
            ours = payloads[int(ours.external_data[0].value)]
        assert ours.SerializeToString() == theirs.SerializeToString()
    assert found.SerializeToString() == expected.SerializeToString()


def _put_together(payload, content):
    parts = [(piece, content[piece.offset : piece.offset + piece.length]) for piece in payload.pieces]
    return TensorProto.FromString(
        payload.header + b"".join(delimited(p.field, body) if p.packed else body for p, body in parts)
    )


def _has_groups(proto):
    """protobuf keeps groups as unknown fields. No ONNX writer makes any, and the scanner refuses them."""
    return any(entry.wire_type == 3 for message in _messages(proto) for entry in UnknownFieldSet(message))
