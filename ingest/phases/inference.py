"""Inference: applies an operator's rules to the facts of its inputs, and checks what they give."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from ingest.ir import (
    OMITTED,
    Dim,
    DType,
    Expr,
    MapType,
    MemoryData,
    OptionalType,
    SequenceType,
    TensorType,
    Type,
    Value,
    dims,
)
from ingest.ir.graph import tracks_elements
from ingest.ir.operator import Formal, formal_inputs
from ingest.ir.types import Element
from ingest.ops.base import Fact, InvalidNode, NotKnown, Op, Tensor, type_of
from ingest.options import Limits

LARGEST_EXPRESSION = 200
"""A dim with more parts than this becomes an unknown, which keeps inference linear."""

_LARGEST_SIZE = (1 << 63) - 1
_NOTHING_KNOWN: dict[type, Fact] = {
    SequenceType: SequenceType(None),
    OptionalType: OptionalType(None),
    MapType: MapType(None, DType.UNDEFINED),
    Tensor: Tensor(DType.UNDEFINED),
}
_KIND_NAMES: dict[type, str] = {
    Tensor: "a tensor",
    SequenceType: "a sequence",
    OptionalType: "an optional",
    MapType: "a map",
}


class WrongArity(InvalidNode):
    """The node is invalid whatever the types of its inputs."""


class Inferred(msgspec.Struct, gc=False):
    """What is known of one output."""

    type: Type | None
    elements: tuple[Element, ...] | None = None
    settled: bool = True
    """Whether every dim can stand as it is."""
    contents: MemoryData | None = None
    """The tensor itself, if every element is a known integer."""


def needs_name(dim: Dim) -> bool:
    return isinstance(dim, Expr) and (dim.size > LARGEST_EXPRESSION or dims.is_provisional(dim))


def input_facts(op: Op, inputs: Sequence[Value]) -> list[Fact]:
    """The arguments for the operator's rules."""
    formals = formal_inputs(type(op))
    fixed = [formal for formal in formals if not formal.variadic]
    if len(inputs) > len(formals) == len(fixed):
        raise WrongArity(f"it has {len(inputs)} inputs, but takes at most {len(formals)}")
    if len(formals) == 1 and not fixed and not inputs and not formals[0].optional:
        raise WrongArity("it has no input")
    padded = [*inputs, *[OMITTED] * (len(fixed) - len(inputs))]
    return [_fact(value, formals[min(index, len(formals) - 1)]) for index, value in enumerate(padded)]


def _fact(value: Value, formal: Formal) -> Fact:
    kind = value.type
    if value is OMITTED:
        if not formal.optional:
            raise WrongArity(f"its input `{formal.name}` is missing")
        return None
    if kind is None:
        if Type in formal.accepts:  # the rule takes any `Fact`, and so None
            return None
        return _NOTHING_KNOWN.get(formal.accepts[0], _NOTHING_KNOWN[Tensor])
    fact = Tensor(kind.dtype, kind.shape, value.elements) if isinstance(kind, TensorType) else kind
    if not isinstance(fact, formal.accepts):
        wanted = " or ".join(_KIND_NAMES.get(accepted, accepted.__name__) for accepted in formal.accepts)
        raise InvalidNode(f"its input `{formal.name}` must be {wanted}, not {kind}")
    return fact


def infer_outputs(op: Op, inputs: Sequence[Value], count: int, limits: Limits) -> list[Inferred]:
    facts = input_facts(op, inputs)
    try:
        results = _taken(op.infer(*facts), count)
    except NotKnown:
        try:
            results = _taken(op.unranked(*facts), count)
        except NotKnown:
            results = [None] * count
    outputs = [_checked(type_of(result), limits) for result in results]
    if outputs and type(op).elements is not Op.elements and _tracked_size(outputs[0].type) is not None:
        _add_elements(op, facts, outputs)
    return outputs


def _taken(result: Any, count: int) -> list[Fact]:
    if result is None:
        return [None] * count
    results = list(islice(result, count)) if isinstance(result, tuple | list | Iterator) else [result][:count]
    if len(results) < count:
        raise WrongArity(f"it has {count} outputs, but gives only {len(results)}")
    return results


def _checked(kind: Type | None, limits: Limits) -> Inferred:
    if kind is None:
        return Inferred(None)
    if isinstance(kind, TensorType):
        limits.check("rank", kind.rank or 0, "the rank of its output")
    for dim in kind.dims():
        if type(dim) is int:
            if not 0 <= dim <= _LARGEST_SIZE:
                raise InvalidNode(f"its output would be {kind}")
        elif type(dim) is not Expr:
            # A NumPy integer from a user's rule equals an int, so the memo would hand it to other models.
            return _checked(kind.map_dims(lambda d: d if isinstance(d, Expr) else int(d)), limits)
    return Inferred(kind, settled=not any(map(needs_name, kind.dims())))


def _tracked_size(kind: Type | None) -> int | None:
    if not isinstance(kind, TensorType) or (shape := kind.static_shape) is None:
        return None
    size = math.prod(shape)
    return size if size and tracks_elements(kind.dtype, size) else None


def _add_elements(op: Op, facts: list[Fact], outputs: list[Inferred]) -> None:
    try:
        found = op.elements(*facts)
    except NotKnown:
        return
    for output, entries in zip(outputs, found if isinstance(found, tuple) else (found,), strict=False):
        if entries is not None and isinstance(output.type, TensorType) and _tracked_size(output.type):
            flat = np.asarray(entries, object).ravel().tolist()
            if len(flat) == _tracked_size(output.type):
                elements = tuple([_held(entry, output.type.dtype) for entry in flat])
                output.elements = elements if any(entry is not None for entry in elements) else None
                if all(type(entry) is int for entry in elements):
                    dtype, shape = output.type.dtype, output.type.static_shape or ()
                    output.contents = MemoryData(dtype, shape, np.array(elements, dtype.numpy).tobytes())


@cache
def _range_of(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype is DType.BOOL else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)


def _held(entry: Any, dtype: DType) -> Element:
    """`entry`, if an element of this dtype is sure to hold it. Sizes are taken to fit 32 bits."""
    if isinstance(entry, np.generic):
        entry = entry.item()
    if entry is None or needs_name(getattr(entry, "numerator", entry) if not isinstance(entry, float) else 0):
        return None
    if dtype.is_float:
        held: Element = float(entry) if isinstance(entry, int) else entry
        return held
    low, high = _range_of(dtype)
    if isinstance(entry, Expr):
        fits = low <= entry.low and entry.high <= high
        return entry if fits or (dtype.bits >= 32 and (low < 0 or entry.low >= 0)) else None
    return int(entry) if isinstance(entry, int) and low <= entry <= high else None
