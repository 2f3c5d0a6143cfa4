"""Models written as nested calls, such as `Reshape(x, Concat([-1], Shape(x, start=2), axis=0))`.

A literal is a constant: int64, float32 or bool, or of the dtype that wraps it, as in `int8([1])`.
`outputs=N` gives a call several outputs, and `microsoft.Gelu(x)` calls one of onnxruntime's operators.
onnxruntime is the oracle for every check.
"""

import itertools
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ingest.ir import dims
from tests.support import judge, models

SIZES = (0, 1, 2, 3, 7, 12)
_NAMES = {name: getattr(np, name) for name in ("int8", "uint8", "int32", "uint32", "float32", "float64")} | {
    "MAX": 2**63 - 1,
    "MIN": -(2**63),
    "nan": np.nan,
    "inf": np.inf,
    "grid": lambda *shape: np.arange(np.prod(shape)).reshape(shape) - 2,
    "tensor": lambda values: numpy_helper.from_array(_array(values)),
    "FLOAT": onnx.TensorProto.FLOAT,
    "INT32": onnx.TensorProto.INT32,
    "INT64": onnx.TensorProto.INT64,
    "BOOL": onnx.TensorProto.BOOL,
}


def _array(literal):
    array = np.asarray(literal)
    if isinstance(literal, np.ndarray | np.generic) or array.dtype.kind != "f":
        return array
    return array.astype(np.float32 if array.size else np.int64)


def build(inputs, formula, opset=21):
    """A model with inputs in ONNX's text syntax, whose outputs are the values of the formula."""
    graph = onnx.parser.parse_graph(f"g ({inputs}) => () {{}}")

    def operand(given):
        if given is None or isinstance(given, str):
            return given or ""
        graph.initializer.append(numpy_helper.from_array(_array(given), f"c{len(graph.initializer)}"))
        return graph.initializer[-1].name

    def operator(name, domain=None):
        def call(*operands, outputs=1, **attributes):
            results = [f"v{len(graph.node)}_{index}" for index in range(outputs)]
            names = list(map(operand, operands))
            graph.node.append(helper.make_node(name, names, results, domain=domain, **attributes))
            return results if outputs > 1 else results[0]

        return call

    code = compile(formula, "formula", "eval")
    scope = {name: operator(name) for name in code.co_names if onnx.defs.has(name)}
    scope["microsoft"] = SimpleNamespace(**{name: operator(name, "com.microsoft") for name in code.co_names})
    results = eval(code, _NAMES | scope | {value.name: value.name for value in graph.input})
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in np.ravel(results).tolist())
    opsets = {"": opset} | {node.domain: 1 for node in graph.node if node.domain}
    imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def parse(inputs, formula, opset=21):
    return models.parse(build(inputs, formula, opset))


def _runs(model):
    """The sizes and outputs of each run that onnxruntime accepts, over all small sizes of the symbols."""
    session = judge.session(model)
    kinds = {value.name: value.type.tensor_type for value in model.graph.input}
    names = sorted({dim.dim_param for kind in kinds.values() for dim in kind.shape.dim} - {""})
    runs = []
    for chosen in itertools.product(SIZES, repeat=len(names)):
        sizes = dict(zip(names, chosen, strict=True))
        feed = {
            name: np.ones(
                [sizes.get(dim.dim_param, dim.dim_value) for dim in kind.shape.dim],
                helper.tensor_dtype_to_np_dtype(kind.elem_type),
            )
            for name, kind in kinds.items()
        }
        try:
            runs.append((sizes, session.run(None, feed)))
        except Exception:  # onnxruntime's errors share no base class
            continue
    assert runs, "onnxruntime accepts no sizes"
    return runs


def check_shapes(inputs, formula):
    """Every output is resolved, and has the inferred type at all sizes."""
    model = build(inputs, formula)
    outputs = models.parse(model).outputs
    for sizes, results in _runs(model):
        for value, result in zip(outputs, results, strict=True):
            assert value.dtype.numpy == result.dtype
            assert tuple(dims.evaluate(dim, sizes) for dim in value.shape) == result.shape, (value, sizes)


def check_elements(inputs, formula):
    """Every element of the output is known, and right at all sizes."""
    model = build(inputs, formula)
    (value,) = models.parse(model).outputs
    assert None not in (value.elements or [None])
    for sizes, (result,) in _runs(model):
        assert [dims.evaluate(entry, sizes) for entry in value.elements] == result.ravel().tolist(), sizes


def folded(value):
    """The constant behind a graph output, or None."""
    if value.producer is not None and value.producer.op.op_type == "Identity":
        value = value.producer.inputs[0]
    return value.numpy() if value.is_constant else None


def check_fold(formula):
    """The formula folds to what onnxruntime computes."""
    model = build("", formula)
    results = judge.run(model, {})
    for value, result in zip(models.parse(model).outputs, results, strict=True):
        found = folded(value)
        assert found is not None, f"{value} is not folded"
        if result.dtype.kind == "f":
            np.testing.assert_allclose(found, result, rtol=2e-6, atol=1e-7, strict=True)
        else:
            np.testing.assert_array_equal(found, result, strict=True)
