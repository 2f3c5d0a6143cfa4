"""Runs one rewrite on one node: the step that a user's rewrites and the built-in expansions share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from ingest.errors import Code
from ingest.ir import OMITTED, Node, TensorType, Type, Value, dims
from ingest.ir.operator import formal_inputs
from ingest.ir.summary import qualified_name
from ingest.ops.base import InvalidNode, Op
from ingest.phases.declared_types import contradicts
from ingest.tracing.blame import TraceError, first_line, misfit
from ingest.tracing.tracer import Tracer

Rewrite: TypeAlias = Callable[..., Any]
"""`function(node, *inputs)` gives what stands for the node's outputs, or None to keep the node."""

Rewrites: TypeAlias = Mapping[type[Op], Rewrite] | Mapping[str, Rewrite] | Mapping[type[Op] | str, Rewrite]
"""Functions by operator: a class, which covers its subclasses, or a name such as `com.example.Gelu`."""

Conflict: TypeAlias = Callable[[Type | None, Type | None], bool]


class RewriteTable:
    """Finds the rewrite of an operator."""

    def __init__(self, rewrites: Rewrites) -> None:
        self._rewrites: dict[type | str, Rewrite] = dict(rewrites.items())
        self._found: dict[object, Rewrite | None] = {}

    def find(self, op: Op) -> Rewrite | None:
        """The most specific one: for the operator's own class, then for its name, then for a base class."""
        if (key := op.identity if op.is_opaque else type(op)) not in self._found:
            own, *bases = type(op).__mro__
            name = qualified_name(op)
            order: list[type | str] = [name, own, *bases] if op.is_opaque else [own, name, *bases]
            self._found[key] = next(filter(None, map(self._rewrites.get, order)), None)
        return self._found[key]


def conflict(a: Type | None, b: Type | None) -> bool:
    """Whether no value can have both types."""
    if contradicts(a, b):
        return True
    are_tensors = isinstance(a, TensorType) and isinstance(b, TensorType)
    return bool(are_tensors and a and b and any(map(dims.differ, a.dims(), b.dims())))


def replacement(
    function: Rewrite,
    node: Node,
    inputs: Sequence[Value],
    expected: Sequence[Type | None],
    tracer: Tracer,
    conflicts: Conflict = conflict,
) -> list[Value] | None:
    """Trace `function` on the node, and hold what it gives against the `expected` types of the outputs."""
    arguments = [node, *map(tracer.argument, inputs)]
    formals = len(formal_inputs(type(node.op)))
    arguments += [None] * (min(_required(function), 1 + formals) - len(arguments))
    with tracer:
        try:
            results = function(*arguments)
        except TypeError:
            if problem := misfit(function, *arguments):
                problem = f"the function must take the node and {len(inputs)} inputs: {problem}"
                raise TraceError(Code.INVALID_NODE, problem, first_line(function)) from None
            raise
        if results is None:
            return None
        results = [*results] if isinstance(results, tuple | list) else [results]
        try:
            values = _values(results, node, expected, tracer)
        except InvalidNode as error:
            raise TraceError(Code.INVALID_NODE, str(error), first_line(function)) from None
    for output, kind, value in zip(node.outputs, expected, values, strict=True):
        if value is not OMITTED and kind != value.type and conflicts(kind, value.type):
            problem = f"the replacement gives {value.type}, where {output.name!r} is {kind}"
            raise TraceError(Code.INVALID_NODE, problem, tracer.lines.get(value) or first_line(function))
    return values


def _values(results: list[Any], node: Node, expected: Sequence[Type | None], tracer: Tracer) -> list[Value]:
    """One value for each of the node's outputs. One that nothing reads may be left out."""
    if len(results) > len(node.outputs):
        raise InvalidNode(f"the replacement gives {len(results)} values for {len(node.outputs)} outputs")
    values = []
    for index, (output, kind) in enumerate(zip(node.outputs, expected, strict=True)):
        result = results[index] if index < len(results) else None
        if result is None and output.is_used:
            raise InvalidNode(f"the replacement gives no value for the output {output.name!r}")
        if type(result) in (bool, int, float) and isinstance(kind, TensorType) and kind.dtype:
            result = np.asarray(result, np.result_type(result, kind.dtype.numpy))
        is_left_out = result is None or output is OMITTED
        values.append(OMITTED if is_left_out else tracer.values([result])[0])
    return values


@lru_cache(maxsize=256)
def _required(function: Rewrite) -> int:
    """How many arguments the function needs. It gets None for the optional inputs that a node leaves out."""
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
