"""Runs an operator on integers for which ONNX or onnxruntime lacks it, by way of another dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from ingest import ops
from ingest.tracing.numpy_api.arguments import cast, has_dtype

_WIDE = (np.int32, np.int64)
_ORDERED = (np.uint8, np.int8, *_WIDE)

_KERNELS: dict[type[ops.Op], tuple[type, ...]] = {
    **dict.fromkeys((ops.Max, ops.Min, ops.Clip, ops.Pad), (*_ORDERED, np.uint32, np.uint64)),
    **dict.fromkeys((ops.ReduceMax, ops.ReduceMin, ops.ArgMax, ops.ArgMin, ops.TopK), _ORDERED),
    **dict.fromkeys((ops.CumSum, ops.CumProd, ops.MatMul, ops.Trilu), _WIDE),
    ops.Where: (np.uint8, *_WIDE),
}
"""The integer dtypes that onnxruntime has for each operator that lacks some."""

_TOP_BIT = np.uint64(1 << 63)


def _is_reordered(op: ops.Op, x: Any) -> bool:
    """Whether int64 stands in for uint64 in a comparison. Flipping the top bit then keeps the order."""
    return x.dtype == np.uint64 and _KERNELS[type(op)] is _ORDERED


def widened(op: ops.Op, x: Any) -> Any:
    """`x` in a dtype that `op` can run on."""
    kernels = _KERNELS[type(op)]
    if not has_dtype(x) or x.dtype.kind not in "biu" or x.dtype in kernels:
        return x
    wider = next((dtype for dtype in kernels if np.can_cast(x.dtype, dtype)), np.int64)
    return cast(x ^ _TOP_BIT if _is_reordered(op, x) else x, wider)


def narrowed(op: ops.Op, result: Any, x: Any) -> Any:
    """The result of `op` in the dtype of `x` again. The cast drops the high bits, as NumPy's sums do."""
    if not has_dtype(x):
        return result
    result = cast(result, x.dtype)
    return result ^ _TOP_BIT if _is_reordered(op, x) else result


def computed(op: ops.Op, *operands: Any, **parameters: Any) -> Any:
    """`op` on operands of one dtype, which the result has too. Its other inputs go by name."""
    return narrowed(op, op(*(widened(op, x) for x in operands), **parameters), operands[0])
