"""A long list in an attribute is held once, and keeps its values."""

import math

import msgspec
import onnx

import ingest
from ingest.ops.catalog import configure
from tests.support.models import model, parse

COUNT = 5000


def encoders(*tables):
    """A LabelEncoder for each table of floats, all with the keys 0, 1, 2…"""
    nodes = " ".join(f"y{n} = ai.onnx.ml.LabelEncoder(x)" for n in range(len(tables)))
    outputs = ", ".join(f"float[N] y{n}" for n in range(len(tables)))
    proto = model(f"g (int64[N] x) => ({outputs}) {{ {nodes} }}", domains={"ai.onnx.ml": 2})
    for node, table in zip(proto.graph.node, tables, strict=True):
        lists = {"keys_int64s": list(range(COUNT)), "values_floats": table}
        node.attribute.extend(onnx.helper.make_attribute(*pair) for pair in lists.items())
    return proto


def test_lists_that_differ_only_in_the_sign_of_their_last_zero_stay_apart():
    graph = parse(encoders([0.0] * COUNT, [0.0] * (COUNT - 1) + [-0.0]))
    ops = [value.producer.op for value in graph.outputs]
    assert [math.copysign(1, op.values_floats[-1]) for op in ops] == [1, -1]
    assert {op.keys_int64s for op in ops} == {tuple(range(COUNT))}


def test_a_number_that_repeats_is_one_object():
    proto = encoders([1.0] * COUNT)
    proto.graph.node[0].attribute[1].CopyFrom(onnx.helper.make_attribute("values_int64s", [70_000] * COUNT))
    proto.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    values = parse(proto).nodes[0].op.values_int64s
    assert (values, len(set(map(id, values)))) == ((70_000,) * COUNT, 1)


def test_a_field_may_have_another_name_than_its_attribute():
    class Scaled(ingest.ops.Op):
        lambda_: float = msgspec.field(default=0.0, name="lambda")

    assert configure(Scaled, {"lambda": 1.0}).lambda_ == 1.0
