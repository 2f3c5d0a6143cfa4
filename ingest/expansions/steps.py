"""The small steps that several expansions share."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ingest import ops
from ingest.ir import DType
from ingest.ir.dtypes import Array
from ingest.ir.operator import Operator
from ingest.ops.emitting import known_dtype
from ingest.phases.simplify.views import literal_target
from ingest.tracing.numpy_api import shapes
from ingest.tracing.replacements import Rewrite
from ingest.tracing.traced import Traced

Table: TypeAlias = dict[type[ops.Op], Rewrite | tuple[Rewrite, ...]]

HALF_FLOATS = (DType.FLOAT16, DType.BFLOAT16)


def like(x: Traced, number: float | str) -> Array:
    """A scalar of the dtype of `x`."""
    return np.asarray(number, known_dtype(x.value).numpy)


def converted(x: Traced, dtype: DType) -> Any:
    return x if x.value.dtype is dtype else ops.Cast(to=dtype)(x)


def computed_as(dtype: DType, op: Operator, first: Traced, *others: Traced | None) -> Any:
    """`op` on inputs of a wider dtype, with the result in that of the first again."""
    assert isinstance(op, ops.Op)
    narrow = first.value.dtype
    wide = (converted(x, dtype) if x is not None and x.value.dtype is narrow else x for x in (first, *others))
    return converted(op(*wide), narrow)


def reshaped(x: Traced, sizes: Sequence[Any]) -> Any:
    """`x` with these sizes: ints, dims of `shape`, and one -1 at most.

    Where the types allow, the target is a constant, so that a runtime needs no Shape for it.
    """
    result = shapes.reshaped(x, sizes)
    source, shape = x.value.shape, result.value.shape
    if source == shape:
        return x
    target = literal_target(source or (), shape)
    return result if target is None else ops.Reshape()(x, [*target])


def size_of(x: Traced, axis: int | list[int]) -> Any:
    return ops.Gather()(ops.Shape()(x), axis)
