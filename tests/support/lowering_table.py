"""Writes ingest/lowers_to.json from what `codegen.lowered` makes of sample nodes: `make docs`."""

import json
from collections import defaultdict

import onnx

import ingest
from ingest import codegen
from ingest.ir.summary import qualified_name
from ingest.ops import catalog
from ingest.ops.windows import Spelled
from tests.ops import test_microsoft, test_ml
from tests.support import node_cases
from tests.support.models import exported, model, parse
from tests.support.rewrites import floats

_SCORES = "t = Transpose<perm=[0,1,3,2]>(k)  p = MatMul(q, t)"
_HEADS = "float[n,2,s,4] q, float[n,2,s,4] k, float[n,2,s,4] v"
_BEYOND_THE_CASES = [
    "(float[n,20] x) => (y) { y = Gemm<transB=1>(x, w, b) }",
    "(float[n,30] x) => (y) { y = SimplifiedLayerNormalization(x, b) }",
    "(float16[n,30] x) => (y) { h = Cast<to=10>(b)  y = SimplifiedLayerNormalization(x, h) }",
    f"""({_HEADS}, float[n,1,s,s] m) => (y) <float c = {{0.5}}> {{
        {_SCORES}  a = Mul(p, c)  l = Add(a, m)  u = Softmax(l)  y = MatMul(u, v) }}""",
    f"""({_HEADS}, bool[n,1,s,s] m) => (y) <float c = {{2}}, float never = {{-inf}}, float zero = {{0}}> {{
        {_SCORES}  a = Div(p, c)  l = Where(m, a, never)  d = Cast<to=11>(l)  e = Softmax(d)
        u = Cast<to=1>(e)  nan = IsNaN(u)  z = Where(nan, zero, u)  y = MatMul(z, v) }}""",
    "(float[n,2,h,4] x, float[r,5] boxes) => (y) { y = MaxRoiPool<pooled_shape=[2,2]>(x, boxes) }",
    "(float[n,2] x) => (y) { y = SequenceConstruct(x, x) }",
    "(seq(float[n,2]) x) => (y) { y = SequenceErase(x) }",
    "(seq(float[n,2]) x) => (y) { y = ConcatFromSequence<axis=0>(x) }",
    "(int64 n) => (y) { y = com.microsoft.RelativePositionBias<max_distance=128>(w, n, n) }",
    *(
        f"(float[n,h,4,30] x, float[n,h,30] t, uint8[n,h] q, float s) => (y) {{ y = com.microsoft.{call} }}"
        for call in (
            "BiasAdd(t, b, t)",
            "BiasSplitGelu(t, b)",
            "GemmFastGelu(t, w)",
            "GroupNorm<groups=2, activation=1>(x, b, b)",
            "SkipGroupNorm<groups=2, activation=1>(x, b, b, x)",
            "NhwcConv(x, x)",
            "QLinearReduceMean<axes=[1], keepdims=1>(q, s, , s)",
        )
    ),
]
"""Models for the operators that have no node case of their own, and no row in the tests of their domain.

A new operator that can be written out needs one here if it has neither.
"""


def _with_symbolic_sizes(proto):
    """With static sizes, the steps that measure a tensor are folded away."""
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    for index, port in enumerate(copy.graph.input):
        for axis, dim in enumerate(port.type.tensor_type.shape.dim):
            dim.dim_param = f"n{index}_{axis}"
    return copy


def _samples():
    plain = [case.model for name, case in node_cases.cases().items() if "_expanded" not in name]
    for case in ingest.testing.cases(static_parameters=True):
        if len(case.graph.nodes) == 1 and case.graph.constants:
            plain.append(exported(case.graph, "source"))
    for proto in (*plain, *map(_with_symbolic_sizes, plain)):
        yield parse(proto, simplify=False, disable=("no-op",))  # which would turn CastLike into Cast
    for row in (*test_microsoft.ROWS, *test_ml.ROWS):
        yield row.graph()
    for text in _BEYOND_THE_CASES:
        yield parse(model(f"g {text}", domains={"com.microsoft": 1}, w=floats(30, 20), b=floats(30)))


def _general(cls):
    return catalog.find(cls.domain, cls.op_type) if issubclass(cls, Spelled) else cls


def lowerings():
    """For each operator, all that take its place in a back end that lacks only this one."""
    found = defaultdict(set)
    for graph in _samples():
        if len(graph.nodes) != 1:
            continue
        op = graph.nodes[0].op
        others = [other for other in catalog.built_in() if not issubclass(type(op), other)]
        try:
            steps = {qualified_name(step.op) for step in codegen.lowered(graph, others).walk()}
        except ingest.IngestError:
            continue
        steps -= {qualified_name(inner.op) for body in op.subgraphs() for inner in body.walk()}
        for cls in catalog.built_in() if steps else ():  # Conv and its special kinds lower alike
            if _general(cls) is _general(type(op)):
                found[".".join(filter(None, (cls.domain, cls.__name__)))] |= steps
    return {name: sorted(steps) for name, steps in sorted(found.items())}


def table():
    rows = (f"  {json.dumps(name)}: {json.dumps(steps)}" for name, steps in lowerings().items())
    return "{\n" + ",\n".join(rows) + "\n}\n"


if __name__ == "__main__":
    print(table(), end="")
