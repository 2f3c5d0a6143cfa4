"""RNN, GRU and LSTM."""

import numpy as np
import pytest
from onnx.helper import tensor_dtype_to_np_dtype

import ingest
from ingest.codegen import CORE
from tests.support.expansions import assert_lowers
from tests.support.formulas import build
from tests.support.judge import all_nodes, run
from tests.support.models import exported, parse

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BOTH = "direction='bidirectional'"


def layer(name, arguments, sizes="t,n", dtype="float", outputs=None):
    """With a hidden size of 2. `arguments` follow X, W and R."""
    count, rows, batch = 2 if BOTH in arguments else 1, 2 * GATES[name], sizes.split(",")[1]
    shapes = {
        "x": f"{sizes},3",
        "w": f"{count},{rows},3",
        "r": f"{count},{rows},2",
        "b": f"{count},{2 * rows}",
    }
    shapes |= {"h": f"{count},{batch},2", "c": f"{count},{batch},2", "p": f"{count},6"}
    inputs = ", ".join(f"{dtype}[{shape}] {port}" for port, shape in shapes.items())
    outputs = outputs or 2 + (name == "LSTM")
    formula = f"{name}(x, w, r, {arguments}, hidden_size=2, outputs={outputs})"
    return build(f"{inputs}, int32[{batch}] lengths", formula)


def feeds(original, *sizes):
    """For these pairs of a length and a batch size. onnxruntime aborts on a GRU with a 0 in either."""
    rng, found = np.random.default_rng(0), []
    for steps, batch in sizes:
        feed = {}
        for port in original.graph.input:
            kind = port.type.tensor_type
            shape = [{"t": steps, "n": batch}.get(dim.dim_param, dim.dim_value) for dim in kind.shape.dim]
            feed[port.name] = rng.uniform(-1, 1, shape).astype(tensor_dtype_to_np_dtype(kind.elem_type))
        found.append(feed | {"lengths": np.int32([steps, 0, 1, steps - 1][:batch])})
    return found


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RNN", "None"),
        ("RNN", f"b, lengths, h, {BOTH}, clip=0.5"),
        ("RNN", f"b, {BOTH}, activations=['Tanh', 'LeakyRelu'], activation_alpha=[0.3]"),
        ("GRU", "b, None, h, direction='reverse'"),
        ("GRU", "None, linear_before_reset=1"),
        ("GRU", f"b, lengths, h, {BOTH}, linear_before_reset=1, clip=0.7"),
        (
            "GRU",
            "b, activations=['HardSigmoid', 'ScaledTanh'],"
            " activation_alpha=[0.3, 2.0], activation_beta=[0.4, 0.5]",
        ),
        (
            "GRU",
            f"b, {BOTH}, activations=['Sigmoid', 'Elu', 'HardSigmoid', 'Softsign'], activation_alpha=[0.5]",
        ),
        ("LSTM", "b"),
        ("LSTM", f"b, lengths, h, c, p, {BOTH}"),
        ("LSTM", "b, None, h, c, p, input_forget=1, clip=0.5, direction='reverse'"),
        (
            "LSTM",
            "b, activations=['Tanh', 'Affine', 'Softplus'], activation_alpha=[0.5], activation_beta=[0.1]",
        ),
        ("LSTM", "b, activations=['Sigmoid', 'ThresholdedRelu', 'Relu'], activation_alpha=[0.3]"),
    ],
)
def test_a_layer_of_any_length(name, arguments):
    original = layer(name, arguments)
    assert_lowers(original, feeds(original, (5, 4), (1, 1), *[(0, 2)] * (name == "LSTM")), to=CORE)


@pytest.mark.parametrize("name", GATES)
@pytest.mark.parametrize(("steps", "operators"), [(1, CORE), (3, CORE), (10, CORE - {"Loop"})])
def test_a_static_length_is_unrolled(name, steps, operators):
    original = layer(name, "b, lengths, h, direction='reverse'", f"{steps},3")
    export = assert_lowers(original, feeds(original, (steps, 3)), to=operators)
    assert not {"Loop", "Shape", "Range"} & {node.op_type for node in export.graph.node}


def test_a_leading_batch_axis():
    """onnxruntime lacks it, so the oracle is its plain layer."""
    plain = layer("LSTM", f"b, lengths, h, c, {BOTH}")
    (feed,) = feeds(plain, (5, 4))
    turned = feed | {name: feed[name].swapaxes(0, 1) for name in "xhc"}
    inputs = ", ".join(
        f"{'int32' if name == 'lengths' else 'float'}{[*x.shape]} {name}" for name, x in turned.items()
    )
    original = build(inputs, f"LSTM(x, w, r, b, lengths, h, c, {BOTH}, layout=1, outputs=3)")
    for found, expected in zip(
        run(exported(parse(original), operators=CORE), turned), run(plain, feed), strict=True
    ):
        np.testing.assert_allclose(found, np.moveaxis(expected, -2, 0), atol=1e-6, strict=True)


def test_the_loop_has_only_the_product_with_the_state():
    export = exported(parse(layer("LSTM", "b")), operators=CORE)
    (loop,) = (node for node in export.graph.node if node.op_type == "Loop")
    assert [node.op_type for node in all_nodes(loop.attribute[0].g)].count("MatMul") == 1


@pytest.mark.parametrize(("dtype", "opset"), [("float16", 21), ("float", 11)])
def test_other_dtypes_and_opsets(dtype, opset):
    original = layer("LSTM", f"b, lengths, {BOTH}", dtype=dtype, outputs=1)
    assert_lowers(original, feeds(original, (5, 4)), to=CORE, opset=opset)


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["Sigmoid", "Affine"], "lacks its parameters"),
        (["Sigmoid", "Mish"], "is unknown"),
        (["Tanh"], "needs 2"),
    ],
)
def test_unclear_activations_are_refused(names, reason):
    with pytest.raises(ingest.IngestError, match=reason):
        exported(parse(layer("GRU", f"activations={names}")), operators=CORE)
