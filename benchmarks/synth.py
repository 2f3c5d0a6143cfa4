"""Writes synthetic models of a chosen size. No two of their weights are equal.

    python -m benchmarks.synth KIND PATH SIZE

external  a chain of 16 MiB MatMuls, SIZE MiB in all, with the weights in PATH.data
inline    the same with the weights inside (under 2048 MiB)
single    one external tensor of SIZE MiB
chain     SIZE nodes in attention-like blocks with computed shapes and tiny weights
branches  an If whose two branches are such chains
loops     sixteen independent Loops whose bodies are such chains
experts   a chain of MatMuls with SIZE weights of 2.3 kB
trees     a TreeEnsembleRegressor of SIZE nodes, as scikit-learn's converter writes a random forest
many      SIZE small models in the folder PATH, 100 to a subfolder, which differ only in their weights
cases     the first SIZE of ONNX's node cases, which are all different, in the folder PATH
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

RNG = np.random.default_rng(0)
SIDE = 2048


def _floats(name, shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _save(graph, path, *other_opsets):
    path.parent.mkdir(parents=True, exist_ok=True)
    opsets = [helper.make_opsetid("", 17), *other_opsets]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def _square():
    return (RNG.random((SIDE, SIDE), np.float32) - 0.5) / 13


def _matmuls(weights):
    nodes = [helper.make_node("MatMul", [f"x{i}", w.name], [f"x{i + 1}"]) for i, w in enumerate(weights)]
    first, last = (
        _floats("x0", ["batch", weights[0].dims[0]]),
        _floats(f"x{len(nodes)}", ["batch", weights[-1].dims[1]]),
    )
    return helper.make_graph(nodes, "matmuls", [first], [last], weights)


def _with_data_file(path, tensors, squares_each):
    path.parent.mkdir(parents=True, exist_ok=True)
    weights = []
    with open(f"{path}.data", "wb") as data:
        for index in range(tensors):
            weight = TensorProto(
                name=f"w{index}", dims=[SIDE, SIDE * squares_each], data_type=TensorProto.FLOAT
            )
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": f"{path.name}.data", "offset": data.tell()}
            place["length"] = sum(data.write(_square()) for _ in range(squares_each))
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            weights.append(weight)
    _save(_matmuls(weights), path)


def external(path, mib):
    _with_data_file(path, mib // 16, 1)


def single(path, mib):
    _with_data_file(path, 1, mib // 16)


def inline(path, mib):
    _save(_matmuls([numpy_helper.from_array(_square(), f"w{i}") for i in range(mib // 16)]), path)


def _blocks(prefix, count):
    """About `count` nodes that read `x`, of shape [batch, seq, 16]. The graph declares no input."""
    nodes, weights = [], []

    def add(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"{prefix}{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def const(value):
        weights.append(numpy_helper.from_array(np.asarray(value), f"{prefix}w{len(weights)}"))
        return weights[-1].name

    x = "x"
    while len(nodes) < count:
        y = add("MatMul", x, const(RNG.random((16, 16), np.float32) / 16))
        y = add("Add", y, const(RNG.random(16, np.float32)))
        shape = add("Shape", y)
        lead = [add("Unsqueeze", add("Gather", shape, const(i)), const([0])) for i in (0, 1)]
        heads = add("Reshape", y, add("Concat", *lead, const([4, 4]), axis=0))
        mixed = add("Softmax", add("Transpose", heads, perm=[0, 1, 3, 2]))
        x = add("Tanh", add("Add", x, add("Reshape", mixed, add("Identity", shape))))
    return helper.make_graph(nodes, prefix, [], [_floats(x, ["batch", "seq", 16])], weights)


def chain(path, count):
    graph = _blocks("n", count)
    graph.input.append(_floats("x", ["batch", "seq", 16]))
    _save(graph, path)


def branches(path, count):
    arms = {"then_branch": _blocks("t", count // 2), "else_branch": _blocks("e", count // 2)}
    inputs = [_floats("x", ["batch", "seq", 16]), helper.make_tensor_value_info("c", TensorProto.BOOL, [])]
    node = helper.make_node("If", ["c"], ["y"], **arms)
    _save(helper.make_graph([node], "branches", inputs, [_floats("y", ["batch", "seq", 16])]), path)


def loops(path, count):
    info, nodes = helper.make_tensor_value_info, []
    for i in range(16):
        body = _blocks(f"b{i}_", count // 16)
        body.input.extend([info(f"trip{i}", TensorProto.INT64, []), info(f"go{i}", TensorProto.BOOL, [])])
        body.node.append(helper.make_node("Identity", [f"go{i}"], [f"again{i}"]))
        body.output.insert(0, info(f"again{i}", TensorProto.BOOL, []))
        nodes.append(helper.make_node("Loop", ["trips", ""], [f"y{i}"], body=body))
    nodes.append(helper.make_node("Sum", [node.output[0] for node in nodes], ["y"]))
    inputs = [_floats("x", ["batch", "seq", 16]), info("trips", TensorProto.INT64, [])]
    _save(helper.make_graph(nodes, "loops", inputs, [_floats("y", ["trips", "batch", "seq", 16])]), path)


def experts(path, count):
    arrays = (RNG.random((24, 24), np.float32) / 12 for _ in range(count))
    _save(_matmuls([numpy_helper.from_array(array, f"w{i}") for i, array in enumerate(arrays)]), path)


def trees(path, count, each=1023):
    """Full binary trees of `each` nodes, whose last half are leaves."""
    tree, node = np.divmod(np.arange(count // each * each), each)
    is_leaf = node >= each // 2
    attributes = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": RNG.integers(0, 100, len(node)) * ~is_leaf,
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_values": RNG.random(len(node)) * ~is_leaf,
        "nodes_hitrates": np.ones(len(node)),
        "nodes_missing_value_tracks_true": np.zeros_like(node),
        "nodes_truenodeids": (2 * node + 1) * ~is_leaf,
        "nodes_falsenodeids": (2 * node + 2) * ~is_leaf,
        "target_treeids": tree[is_leaf],
        "target_nodeids": node[is_leaf],
        "target_ids": np.zeros_like(node[is_leaf]),
        "target_weights": RNG.random(is_leaf.sum()),
    }
    lists = {name: array.tolist() for name, array in attributes.items()}
    forest = helper.make_node(
        "TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", n_targets=1, **lists
    )
    graph = helper.make_graph([forest], "trees", [_floats("x", ["batch", 100])], [_floats("y", ["batch", 1])])
    _save(graph, path, helper.make_opsetid("ai.onnx.ml", 3))


def many(folder, count):
    for index in range(count):
        chain(folder / f"group{index // 100}" / f"model{index}.onnx", 45)


def cases(folder, count):
    from onnx.backend.test.case.node import collect_testcases

    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        found = sorted(collect_testcases(None), key=lambda case: case.name)
    for case in found[:count]:
        onnx.save(case.model, folder / f"{case.name}.onnx")


KINDS = {
    write.__name__: write
    for write in (external, inline, single, chain, branches, loops, experts, trees, many, cases)
}

if __name__ == "__main__":
    KINDS[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]))
