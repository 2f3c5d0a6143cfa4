"""Evaluates a node that depends on no input, whatever its size: by its fold, or by ONNX's reference."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ingest import ops
from ingest.ir import OMITTED, Graph, MemoryData, Node, SequenceType, TensorType, Type, Value, dims
from ingest.ir.dtypes import Array
from ingest.ir.operator import Operator
from ingest.phases.folding import compute, is_plain
from ingest.tracing.symbolic import Symbolic


def is_determined(node: Node, sequences: Mapping[Value, Any]) -> bool:
    """Whether the outputs depend neither on an input nor on chance."""
    are_known = all((v.is_constant and not v.is_unread) or v in sequences for v in _read(node))
    return are_known and all(op.pure for op in _within(node))


def contents_of(value: Value) -> Array | None:
    """The tensor, if it depends on no input. This reads the weights that it depends on."""
    known: dict[Value, Value] = {OMITTED: OMITTED}
    pending = [value]
    while pending:
        last, node = pending[-1], pending[-1].producer
        if last.data is not None:
            known[last] = Value.constant(last.name, last.data)
        if last in known:
            pending.pop()
        elif node is None or not all(op.pure for op in _within(node)):
            return None
        elif unknown := [read for read in _read(node) if read not in known]:
            pending += unknown
        else:
            inputs, captures = ([known[v] for v in values] for values in (node.inputs, node.captures))
            outputs = [Value(output.name, output.type) for output in node.outputs]
            arrays = evaluate(Node(node.op, inputs, outputs, captures), {})
            if arrays is None or any(isinstance(array, list) for array in arrays):
                return None
            pairs = zip(node.outputs, arrays, strict=True)
            known |= {v: Value.constant(v.name, MemoryData.of(a)) for v, a in pairs if v is not OMITTED}
    return known[value].numpy()


def _read(node: Node) -> list[Value]:
    return [value for value in (*node.inputs, *node.captures) if value is not OMITTED]


def _within(node: Node) -> list[Operator]:
    return [node.op, *(inner.op for graph in node.op.subgraphs() for inner in graph.walk())]


def run_loop(node: Node, body: Callable[..., Any], given: Sequence[Any]) -> list[Any] | None:
    """A Loop as a Python loop over its function. None if a trip gives what only run time can."""
    most, going, *carried = given
    going, count = going is None or going, len(carried)
    dtypes = [value.dtype for value in node.outputs]
    trips: list[list[Any]] = []
    while not isinstance(going, Symbolic) and going and (most is None or len(trips) < most):
        results = body(np.int64(len(trips)), np.True_, *carried)
        going, *results = results if isinstance(results, tuple | list) else [results]
        pairs = zip(results, dtypes, strict=False)
        results = [r if isinstance(r, Symbolic) or not d else np.array(r, d.numpy)[()] for r, d in pairs]
        carried, scanned = results[:count], results[count:]
        trips.append(scanned)
        if any(isinstance(result, Symbolic) for result in scanned):
            return None
    if isinstance(going, Symbolic) or (not trips and len(dtypes) > count):
        return None
    return [*carried, *map(np.stack, zip(*trips, strict=True))][: len(dtypes)]


def evaluate(node: Node, sequences: Mapping[Value, Any]) -> list[Any] | None:
    """An array or a list of them for each output of a determined node. None if there is no way to tell."""
    if any(isinstance(op, ops.Loop) for op in _within(node)):
        return None  # the reference runs no trip without a condition, and stacks scan outputs wrongly
    read = _read(node)
    kinds = [value.type for value in node.outputs]
    static = [
        (kind.dtype, shape)
        for kind in kinds
        if isinstance(kind, TensorType) and (shape := kind.static_shape) is not None
    ]
    can_fold = len(static) == len(kinds) and all(is_plain(value.dtype) for value in (*read, *node.outputs))
    if can_fold and isinstance(node.op, ops.Op) and (folded := compute(node.op, node.inputs, static)):
        return [data.numpy() for data in folded]
    contents = {value: value.numpy() if value.is_constant else sequences[value] for value in read}
    try:
        return [*map(_checked, _by_reference(node, contents), kinds)]
    except Exception:  # the reference lacks some operators and forms, and says so in many ways
        return None


def _by_reference(node: Node, contents: Mapping[Value, Any]) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    from ingest.export import stream_onnx  # which traces its expansions, though it never evaluates them

    fed = {value: Value(f"fed_{index}", value.type) for index, value in enumerate(contents)}
    inputs, captures = ([fed.get(v, OMITTED) for v in values] for values in (node.inputs, node.captures))
    outputs = [Value(f"result_{index}", value.type) for index, value in enumerate(node.outputs)]
    graph = Graph("node", fed.values(), [Node(node.op, inputs, outputs, captures)], outputs)
    model = onnx.load_from_string(b"".join(map(bytes, stream_onnx(graph)[1])))
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return [*ReferenceEvaluator(model).run(None, {fed[v].name: given for v, given in contents.items()})]


def _checked(result: Any, kind: Type | None) -> Any:
    """`result` in its inferred dtype. Where it belies the inferred shape, the reference is not trusted."""
    if isinstance(kind, SequenceType):
        return [_checked(item, kind.element) for item in result]
    if not isinstance(kind, TensorType):
        raise ValueError("only tensors and sequences have constants")
    array = np.asarray(result).astype(kind.dtype.numpy, copy=False)
    if kind.shape is not None and (kind.rank != array.ndim or any(map(dims.differ, kind.shape, array.shape))):
        raise ValueError("the shapes differ")
    return array
