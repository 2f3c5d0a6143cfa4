"""The small steps that several expansions share."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeAlias

import numpy as np

from ingest import ops
from ingest.ir import DType, Node
from ingest.ir.dtypes import Array
from ingest.ir.operator import Operator
from ingest.ir.placeholders import may_inspect
from ingest.ops.base import Inexpressible
from ingest.ops.emitting import known_dtype, known_rank
from ingest.ops.rules import INT64_MAX
from ingest.phases.simplify.views import literal_target
from ingest.tracing.numpy_api import shapes
from ingest.tracing.replacements import Rewrite
from ingest.tracing.symbolic import length
from ingest.tracing.traced import Traced

Table: TypeAlias = dict[type[ops.Op], Rewrite | tuple[Rewrite, ...]]

HALF_FLOATS = (DType.FLOAT16, DType.BFLOAT16)
_MOST_READ = 1 << 14
"""The elements of a constant that an expansion may look at."""
_MOST_COPIES = 8
"""The calls of a repeated step that each get nodes of their own."""


def like(x: Traced, number: float | str) -> Array:
    """A scalar of the dtype of `x`."""
    return np.asarray(number, known_dtype(x.value).numpy)


def converted(x: Traced, dtype: DType) -> Any:
    return x if x.value.dtype is dtype else ops.Cast(to=dtype)(x)


def widened(x: Traced) -> Any:
    """`x` in float32 if it is a half float, and else as it is."""
    return converted(x, DType.FLOAT32) if x.value.dtype in HALF_FLOATS else x


def computed_as(dtype: DType, op: Operator, first: Traced, *others: Traced | None) -> Any:
    """`op` on inputs of a wider dtype, with the result in that of the first again."""
    assert isinstance(op, ops.Op)
    narrow = first.value.dtype
    wide = (converted(x, dtype) if x is not None and x.value.dtype is narrow else x for x in (first, *others))
    return converted(op(*wide), narrow)


def half_in_float32(node: Node, first: Traced, *others: Traced | None) -> Any:
    """The expansion that computes an operator on half floats in float32. None for other dtypes."""
    is_half = first.value.dtype in HALF_FLOATS
    return computed_as(DType.FLOAT32, node.op, first, *others) if is_half else None


def in_float32(expansion: Rewrite) -> Rewrite:
    """A decorator for an expansion with one result, whose steps half floats would round too much."""

    @wraps(expansion)
    def apply(node: Node, *inputs: Any) -> Any:
        result = half_in_float32(node, *inputs)
        return expansion(node, *inputs) if result is None else result

    return apply


def known_array(x: Traced) -> Array | None:
    """The contents of a constant that is small enough to read. None for any other value."""
    data = x.value.data
    return x.value.numpy() if data is not None and data.size <= _MOST_READ and may_inspect(data) else None


def known_number(x: Traced, beside: Traced | None = None) -> Any:
    """The one element of a constant, or None. With `beside`, it must not broadcast that to a higher rank."""
    known = known_array(x)
    if known is None or known.size != 1 or (beside is not None and known.ndim > (beside.value.rank or 0)):
        return None
    return known.item()


def reshaped(x: Traced, sizes: Sequence[Any]) -> Any:
    """`x` with these sizes: ints, dims of `shape`, and one -1 at most.

    Where the types allow, the target is a constant, so that a runtime needs no Shape for it.
    """
    result = shapes.reshaped(x, sizes)
    source, shape = x.value.shape, result.value.shape
    if source == shape:
        return x
    if (target := literal_target(source or (), shape)) is not None:
        return ops.Reshape()(x, [*target])
    # Without `allowzero`, onnxruntime's optimiser puts a -1 for a computed size, which fails beside a 0.
    is_inferred = any(isinstance(size, int) and size < 0 for size in sizes)
    return result if is_inferred else ops.Reshape(allowzero=True)(x, [*sizes])


def with_rank(x: Traced, rank: int) -> Any:
    """`x`, whose rank the operator implies, with that rank in its type. Each 0 copies a dim."""
    return ops.Reshape()(x, [0] * rank) if x.value.rank is None else x


def with_same_rank(a: Traced, b: Traced) -> tuple[Any, Any]:
    """Two tensors of equal rank, of which one may lack it in its type."""
    rank = a.value.rank or known_rank(b.value)
    return with_rank(a, rank), with_rank(b, rank)


def padded_axis(x: Traced, axis: int, before: Any, after: Any, fill: Array | None = None) -> Any:
    """Where it can, the Pad has no `axes`, which onnxruntime overlooks when it moves a Transpose past it."""
    if x.value.rank is None:
        return ops.Pad()(x, [before, after], fill, [axis])
    pads = [amount if at == axis % x.ndim else 0 for amount in (before, after) for at in range(x.ndim)]
    return ops.Pad()(x, pads, fill)


def as_standard(cls: Any, op: Any) -> Any:
    """ONNX's operator, with those attributes of `op` that it has."""
    return cls(**{name: getattr(op, name) for name in cls.__struct_fields__ if hasattr(op, name)})


def size_of(x: Traced, axis: int | list[int]) -> Any:
    return ops.Gather()(ops.Shape()(x), axis)


def entries(vector: Traced, count: int | None = None) -> list[Any]:
    """The `count` elements of an integer vector: an int for each that is known, and else an int64 scalar."""
    count = length(vector, 0) if count is None else count
    if not isinstance(count, int):
        raise Inexpressible("the length of a vector of sizes or axes must be static")
    found = vector.value.numpy().ravel().tolist() if vector.value.is_constant else vector.value.elements
    wide = converted(vector, DType.INT64)
    return [n if isinstance(n, int) else wide[at] for at, n in enumerate(found or [None] * count)]


def counted_from_front(index: Traced, size: Any) -> Any:
    """Indices into an axis of this size as int64, none of them negative."""
    known, index = known_array(index), converted(index, DType.INT64)
    return index if known is not None and (known >= 0).all() else index + size * (index < 0)


def gathered(x: Any, indices: Any, axis: int = 0) -> Any:
    """A Gather. Strings are gathered along the last axis, since onnxruntime copies only one of each slice."""
    if x.value.dtype is not DType.STRING or axis == -1:
        return ops.Gather(axis=axis)(x, indices)
    result = ops.Gather(axis=-1)(np.moveaxis(x, axis, -1), indices)
    added, first = result.ndim - x.ndim + 1, axis % x.ndim
    return np.moveaxis(result, range(-added, 0), range(first, first + added))


def listed(results: Any) -> list[Any]:
    """The one result or the several of a call, as a list."""
    return [*results] if isinstance(results, tuple | list) else [results]


def looped(count: Any, step: Callable[..., Any], *carried: Any) -> list[Any]:
    """A Loop of `count` calls of `step(trip, *carried)`, which gives the carried and the stacked values.

    With no trip, a stack loses its dynamic sizes.
    """
    loop = ops.Loop(body=lambda trip, going, *values: [going, *listed(step(trip, *values))])
    return listed(loop(count, True, *carried))


def unrolled(count: int, step: Callable[..., Any], *carried: Any) -> list[Any]:
    """As `looped`, with nodes of its own for each call. With no trip, it gives no stack."""
    rows = []
    for trip in range(count):
        results = listed(step(trip, *carried))
        rows.append(results[len(carried) :])
        carried = (*results[: len(carried)],)
    return [*carried, *(stacked(items, 0) for items in zip(*rows, strict=True))]


def repeated(count: Any, step: Callable[..., Any], *carried: Any) -> list[Any]:
    """`unrolled` if the count is static and small, and else `looped`."""
    is_small = isinstance(count, int) and 0 < count <= _MOST_COPIES
    return (unrolled if is_small else looped)(count, step, *carried)


def stacked(items: Sequence[Any], axis: int) -> Any:
    """As `np.stack`, also for items of unknown rank."""
    slices = [ops.Unsqueeze()(item, [axis]) for item in items]
    return ops.Concat(axis=axis)(*slices) if slices[1:] else slices[0]


def around_axis(x: Traced, axis: Traced) -> tuple[Any, Any, Any]:
    """For an axis that only run time knows: `x` in rank 3 around it, and the sizes before and after it."""
    shape, start = ops.Shape()(x), ops.Reshape()(converted(axis, DType.INT64), [1])
    before, rest = ops.Slice()(shape, [0], start), ops.Slice()(shape, start, [INT64_MAX])
    sizes = ops.Concat(axis=0)(ops.ReduceProd()(before), rest[:1], ops.ReduceProd()(rest[1:]))
    return ops.Reshape(allowzero=True)(x, ops.Reshape()(sizes, [3])), before, rest[1:]
