"""Decides the dtype of each input that is a Python number, a list or a NumPy array."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import onnx

from ingest import ops
from ingest.ir import DType
from ingest.ir.dtypes import Array
from ingest.tracing.traced import Traced, Weight, as_dtype, is_weak

_USUAL = (DType.BOOL, DType.INT64, DType.FLOAT32, DType.COMPLEX64, DType.STRING)
"""The dtype of a Python value of each kind. A kind can become any later one but the last."""


class Operand(msgspec.Struct):
    """An input of a traced call, while its dtype is being decided."""

    content: Traced | Array
    dtype: DType
    is_fixed: bool
    """Whether the dtype is settled, as that of a traced tensor or a weight is."""
    is_weak: bool

    @classmethod
    def of(cls, given: Any) -> Operand:
        if isinstance(given, Traced):
            is_float = given.is_weak and given.value.dtype.is_float
            return cls(
                given, DType.FLOAT32 if is_float else given.value.dtype, not given.is_weak, given.is_weak
            )
        try:
            array = given if isinstance(given, Weight) else np.asarray(given)
        except ValueError:
            raise ops.InvalidNode("the rows of a list differ in length") from None
        if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
            raise ops.InvalidNode(f"ONNX has no tensor for this {type(given).__name__}")
        dtype = as_dtype(array.dtype)
        if is_weak(given):
            dtype = _USUAL[_kind(dtype)] if array.size else DType.INT64
        return cls(array, dtype, False, is_weak(given))


class _Slot(NamedTuple):
    """What ONNX asks of one input. Inputs with one `group` have one dtype."""

    group: str | int
    allowed: tuple[DType, ...]


@cache
def _kind(dtype: DType) -> int:
    kinds = (dtype is DType.BOOL, dtype.is_integer, dtype.is_float, dtype is not DType.STRING, True)
    return kinds.index(True)


def schema_of(op: ops.Op) -> onnx.defs.OpSchema | None:
    return _schema(op.op_type, op.identity[0])


@cache
def _schema(name: str, domain: str) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(name, domain) if onnx.defs.has(name, domain) else None


@cache
def _slot(name: str, domain: str, index: int) -> _Slot:
    if (schema := _schema(name, domain)) is None or not schema.inputs:
        return _Slot(index, ())
    formal = schema.inputs[min(index, len(schema.inputs) - 1)]
    if index >= schema.max_input:
        return _Slot(index, ())
    listed = formal.types
    allowed = (d for d in DType if f"tensor({onnx.TensorProto.DataType.Name(d).lower()})" in listed)
    return _Slot(formal.type_str if formal.is_homogeneous else index, tuple(allowed))


def settle_dtypes(op: ops.Op, operands: Sequence[Operand | None]) -> None:
    """Give each operand the dtype that `op` needs of it."""
    given = {index: operand for index, operand in enumerate(operands) if operand and operand.dtype}
    fixed = [operand.dtype for operand in given.values() if operand.is_fixed]
    floats = next((dtype for dtype in fixed if dtype.is_float), None)
    groups: defaultdict[_Slot, list[Operand]] = defaultdict(list)
    # ONNX lets an exponent have its own dtype, but 2 ** x must be a float if x is.
    as_base = isinstance(op, ops.Pow) and (len(fixed) == 1 or any(one.is_weak for one in given.values()))
    for index, operand in given.items():
        groups[_slot(op.op_type, op.identity[0], 0 if as_base else index)].append(operand)
    for slot, members in groups.items():
        leader = max(members, key=_precedence)
        # float64 is only NumPy's default, unless the array is there to say the dtype or to be carried.
        is_default = leader.dtype is DType.FLOAT64 and not isinstance(op, ops.CastLike | ops.Loop | ops.Scan)
        wish = floats if leader.is_weak or is_default else None
        dtype = leader.dtype if leader.is_fixed else _nearest(leader.dtype, slot.allowed, wish)
        if slot.allowed and dtype not in slot.allowed:
            raise ops.InvalidNode(f"it cannot take {dtype} there, only {', '.join(map(str, slot.allowed))}")
        for member in members:
            convert(member, dtype)


def _precedence(operand: Operand) -> tuple[bool, int, bool]:
    return operand.is_fixed, _kind(operand.dtype), not operand.is_weak


def _nearest(own: DType, allowed: tuple[DType, ...], floats: DType | None) -> DType:
    wishes = [floats] if floats and own.is_float else []
    wishes += [own, _USUAL[_kind(own)], *(d for d in allowed if _kind(d) == _kind(own)), DType.FLOAT32]
    return next((dtype for dtype in wishes if not allowed or dtype in allowed), own)


def convert(operand: Operand, dtype: DType) -> None:
    """Give the operand this dtype. Refuses one whose dtype is fixed, or whose values it cannot hold."""
    content, own = operand.content, operand.dtype
    is_traced = isinstance(content, Traced)
    if own is not dtype and (
        operand.is_fixed or DType.STRING in (own, dtype) or (is_traced and _kind(own) > _kind(dtype))
    ):
        raise ops.InvalidNode(f"the inputs must have one dtype, not {dtype} and {own}")
    if isinstance(content, Traced):
        operand.content = content if content.value.dtype is dtype else content.astype(dtype)
    elif not operand.is_fixed:
        operand.content = _cast(content, dtype)
    operand.dtype = dtype


def _cast(array: Array, dtype: DType) -> Array:
    """Floats may be rounded. Anything else must keep its value."""
    if array.dtype == dtype.numpy:
        return array
    with np.errstate(all="ignore"), suppress(TypeError):
        if array.dtype.kind != "c" or dtype.numpy.kind == "c":
            cast = array.astype(dtype.numpy, copy=False)
            if _kind(dtype) >= _kind(DType.FLOAT32) or np.array_equal(cast, array):
                return cast
    raise ops.InvalidNode(f"{dtype} cannot hold {np.array2string(array, threshold=8)}")
