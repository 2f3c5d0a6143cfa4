"""Values that an earlier node has computed already."""

from __future__ import annotations

from array import array
from collections.abc import Hashable
from itertools import combinations

from ingest import ops
from ingest.ir import OMITTED, DType, Expr, Node, TensorData, Value
from ingest.ir.data import INLINE_BYTES
from ingest.ir.operator import Operator, compares_exactly
from ingest.phases.simplify.editor import Editor
from ingest.phases.simplify.rule import Instead, Outcome, Rule

_COMMUTATIVE = frozenset({ops.Add, ops.Mul, ops.And, ops.Or, ops.Xor, ops.Equal})
_MOST_MEASURED_DIMS = 8  # every run of them is noted


def _exact(value: object) -> Hashable:
    """An attribute in a form that tells -0.0 from 0.0, and small tensors by their contents."""
    if isinstance(value, TensorData) and value.nbytes <= INLINE_BYTES:
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tuple) and value:
        if isinstance(value[0], float):
            return array("d", value).tobytes()
        return value if isinstance(value[0], int | str) else tuple(map(_exact, value))
    return value.hex() if isinstance(value, float) else value


def _number(op: Operator, editor: Editor) -> Hashable:
    """Is equal for equal operators, and is quick to hash."""
    numbers = editor.notes[_number]
    if (known := numbers.get(id(op))) is None:
        settings = (type(op), *[(attribute.name, _exact(attribute.value)) for attribute in op.attributes()])
        # The entry holds on to the operator, so that no other gets its id.
        known = numbers[id(op)] = numbers.setdefault(settings, len(numbers)), op
    number: int = known[0]
    return number


def _signature(node: Node, editor: Editor) -> Hashable:
    kind = type(node.op)
    op = node.op if compares_exactly(kind) else _number(node.op, editor)
    if len(node.outputs) > 1:
        return op, tuple([value is OMITTED for value in node.outputs]), *node.inputs
    return (op, frozenset(node.inputs)) if kind in _COMMUTATIVE else (op, *node.inputs)


def same_node(op: ops.Op, node: Node, editor: Editor) -> Outcome:
    """A pure operator gives equal outputs for the same inputs. No two subgraphs count as equal."""
    seen, signature = editor.notes[same_node], _signature(node, editor)
    twin = seen.setdefault(signature, node)
    if twin is node or isinstance(op, ops.Identity):
        return None
    if twin in editor.places and _signature(twin, editor) == signature:
        if editor.places[twin] < editor.places[node]:
            return [*twin.outputs]
        editor.revisit([twin])
    seen[signature] = node
    return None


def known_sizes(node: Node) -> Value | None:
    """The node's one output, if every element of it is a known function of sizes."""
    value = node.outputs[0]
    if value.elements is None or len(node.outputs) > 1 or None in value.elements or value.dtype.is_float:
        return None
    return value if any(isinstance(entry, Expr) for entry in value.elements) else None


def same_elements(op: ops.Op, node: Node, editor: Editor) -> Value | None:
    """Tensors of one type with the same symbolic elements are equal, however they were computed."""
    if (value := known_sizes(node)) is None or isinstance(op, ops.Identity):
        return None
    seen, key = editor.notes[same_elements], (value.type, value.elements)
    twin: Value = seen.setdefault(key, value)
    if twin is not value and editor.is_ready(twin, node):
        return twin
    seen[key] = value
    return None


def measured_dims(op: ops.Op, node: Node, editor: Editor) -> Outcome:
    """A run of the dims of an x that is measured anyway is Shape(x, start, end)."""
    value, runs = known_sizes(node), editor.notes[measured_dims]
    if value is None or value.dtype is not DType.INT64 or value.rank != 1 or isinstance(op, ops.Identity):
        return None
    x, start, end = runs.get(value.elements) or (None, 0, 0)
    if x is not None and editor.is_ready(x, node):
        if isinstance(op, ops.Shape) and node.inputs[0] is x:
            return None
        return Instead(ops.Shape(start=start, end=None if end == x.rank else end), [x])
    if isinstance(op, ops.Shape) and len(shape := node.inputs[0].shape or ()) <= _MOST_MEASURED_DIMS:
        for start, end in combinations(range(len(shape) + 1), 2):
            if (known := runs.get(shape[start:end])) is None or not known[0].is_used:
                runs[shape[start:end]] = node.inputs[0], start, end
    return None


RULES = [
    Rule("common-nodes", same_node, ops.Op),
    Rule("shape-arithmetic", same_elements, ops.Op, needs_elements=True),
    Rule("shape-arithmetic", measured_dims, ops.Op, needs_elements=True),
]
