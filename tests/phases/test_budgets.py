"""Limits and budgets count for a whole model, wherever its subgraphs are built."""

import gc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ingest
from ingest import phases
from ingest.ir.encode import encode
from ingest.ir.summary import summarize
from ingest.phases import budget, scheduling
from ingest.wire import model as reading
from ingest.wire.files import MemoryFile
from tests.support.models import PicklingHelpers, model, parse, refusal

TABLE = 64 << 10


def branching(count, nodes):
    """Ifs whose branches each have these nodes, which make `t`."""
    branch = f"b () => (float[] u) {{ {nodes} u = Add(x, t) }}"
    ifs = " ".join(f"y{n} = If(c) <then_branch = {branch}, else_branch = {branch}>" for n in range(count))
    outputs = ", ".join(f"float[] y{n}" for n in range(count))
    return model(f"g (bool c, float[1] x) => ({outputs}) {{ {ifs} }}", size=[TABLE // 4])


def built(proto, helpers=None, **limits):
    options = ingest.Options(limits=ingest.Limits(**limits))
    return phases.run(reading.read_model(MemoryFile(proto.SerializeToString()), options), options, helpers)


def test_folding_has_one_budget_for_all_branches(monkeypatch):
    proto = branching(600, "t = ConstantOfShape<value = float[1] {2}>(size)")
    assert sum(data.nbytes for _, data in summarize(built(proto)).weights) == budget.FOLDED_BYTES
    monkeypatch.setattr(scheduling, "WORTH_A_PROCESS", 0)  # so that 64 branches at a time get equal shares
    near, far = built(proto), built(proto, PicklingHelpers())
    folded = sum(data.nbytes for _, data in summarize(near).weights)
    assert budget.FOLDED_BYTES - 64 * TABLE <= folded <= budget.FOLDED_BYTES
    assert encode(far).bound() == encode(near).bound()


def test_declared_shapes_are_stated_alike_wherever_a_branch_is_built(monkeypatch):
    monkeypatch.setattr(scheduling, "WORTH_A_PROCESS", 0)
    proto = branching(1, "o = custom.Op(x) s = Shape(o) f = Cast<to=1>(s) t = Mul(o, f)")
    proto.opset_import.append(helper.make_opsetid("custom", 1))
    for attribute in proto.graph.node[0].attribute:
        attribute.g.value_info.append(helper.make_tensor_value_info("o", onnx.TensorProto.FLOAT, [7]))
    near, far = built(proto), built(proto, PicklingHelpers())
    assert far.outputs[0].shape == (7,) and encode(far).bound() == encode(near).bound()


def sparse_constant(name):
    values, indices = (
        numpy_helper.from_array(np.ones(1, np.float32), name),
        numpy_helper.from_array(np.array([3])),
    )
    return helper.make_sparse_tensor(values, indices, [TABLE // 4])


@pytest.mark.parametrize("helpers", [None, PicklingHelpers()])
def test_sparse_constants_count_together(monkeypatch, helpers):
    monkeypatch.setattr(scheduling, "WORTH_A_PROCESS", 0)
    proto = branching(2, "")
    for node in proto.graph.node:
        then, otherwise = (attribute.g for attribute in node.attribute)
        then.sparse_initializer.append(sparse_constant("t"))
        otherwise.node.insert(0, helper.make_node("Constant", [], ["t"], sparse_value=sparse_constant("")))
    assert len(summarize(built(proto, helpers, sparse_bytes=4 * TABLE)).weights) == 4
    with pytest.raises(ingest.IngestError, match=r"limits\.sparse_bytes"):
        built(proto, helpers, sparse_bytes=4 * TABLE - 1)


def test_a_body_that_is_built_again_counts_once():
    proto = model(
        """g (int64 n, bool c, float[1] x) => (float[] y) { y = Loop(n, c, x) <body =
            b (int64 i, bool go, float[] h) => (bool on, float[] u) {
                on = Identity(go) u = Concat<axis=0>(h, t) }> }"""
    )
    proto.graph.node[0].attribute[0].g.sparse_initializer.append(sparse_constant("t"))
    assert len(summarize(built(proto, sparse_bytes=TABLE)).weights) == 1


def test_nodes_are_counted_in_all_branches_before_they_are_parsed(monkeypatch):
    proto = branching(100, "t = Neg(x)")
    assert len([*parse(proto, limits=ingest.Limits(nodes=500)).walk()]) == 500
    monkeypatch.setattr(reading, "ModelProto", None)
    assert "limits.nodes" in refusal(proto, limits=ingest.Limits(nodes=499)).message


@pytest.mark.parametrize("is_passed", [False, True])
def test_inlining_is_bounded_by_size(is_passed):
    big = onnx.helper.make_attribute("k", list(range(2000)))
    uses = " ".join(f"t{n} = custom.Op<k: ints = @k>(x)" for n in range(50 if is_passed else 1))
    calls = " ".join(f"y{n} = local.f(x)" for n in range(1 if is_passed else 50))
    proto = model(
        f"""g (float[1] x) => (float[] y0) {{ {calls} }}
        <domain: "local", opset_import: ["": 21, "custom": 1]> f<k>(x) => (t0) {{ {uses} }}""",
        domains={"local": 1, "custom": 1},
    )
    if is_passed:
        proto.graph.node[0].attribute.append(big)
    else:
        proto.functions[0].node[0].attribute[0].CopyFrom(big)
    assert parse(proto, limits=ingest.Limits(graph_bytes=400_000)).nodes
    assert "after inlining" in refusal(proto, limits=ingest.Limits(graph_bytes=100_000)).message


def test_parse_leaves_the_garbage_collector_alone(monkeypatch):
    for switch in ("disable", "enable", "freeze", "set_threshold"):
        monkeypatch.setattr(gc, switch, None)
    assert parse(branching(1, "t = Neg(x)")).nodes
