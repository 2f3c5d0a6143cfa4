"""Operators written out in simpler ones, where ONNX gives them no body or a poor one."""

import math
from collections.abc import Sequence

from ingest.ir import OMITTED, DType, Value
from ingest.ops.base import Draft, Inexpressible
from ingest.ops.emitting import cast, emit, known_dtype, known_numbers, known_rank, scalar_like, size_of
from ingest.ops.rules import INT64_MAX


def normalized(node: Draft, axis: int, epsilon: float, stash: DType, *, centred: bool) -> list[Value]:
    """Layer normalisation or, unless `centred`, its RMS kin: the output, any mean, and the inverse deviation.

    ONNX's body subtracts the squared mean from the mean square, which cancels. Runtimes fuse this form.
    """
    x, scale, bias = node.input(0), node.input(1), node.input(2)
    axes = list(range(axis, 0 if axis < 0 else known_rank(x)))
    standard, means, deviation = _standardized(node, x, axes, epsilon, stash, centred=centred)
    y = emit(node, "Mul", cast(node, standard, known_dtype(scale)), scale)
    statistics = (*means, emit(node, "Reciprocal", deviation))
    return [y if bias is OMITTED else emit(node, "Add", y, bias), *(cast(node, v, stash) for v in statistics)]


def normalized_in_groups(node: Draft, groups: int, epsilon: float, stash: DType) -> Value:
    """Group normalisation, whose body in ONNX cancels as that of layer normalisation does."""
    x, *parameters = node.inputs
    rows = emit(node, "Reshape", x, [0, groups, -1])
    standard = cast(node, _standardized(node, rows, [2], epsilon, stash, centred=True)[0], known_dtype(x))
    y = emit(node, "Reshape", standard, emit(node, "Shape", x))
    scale, bias = (emit(node, "Reshape", value, [-1] + [1] * (known_rank(x) - 2)) for value in parameters)
    return emit(node, "Add", emit(node, "Mul", y, scale), bias)


def _standardized(
    node: Draft, x: Value, axes: list[int], epsilon: float, stash: DType, *, centred: bool
) -> tuple[Value, list[Value], Value]:
    """`(x - mean) / deviation`, the mean if it is `centred`, and the deviation."""
    wide = cast(node, x, x.dtype if x.dtype is DType.FLOAT64 else stash)
    means = [emit(node, "ReduceMean", wide, axes)] if centred else []
    if centred:
        wide = emit(node, "Sub", wide, *means)
    variance = emit(node, "ReduceMean", emit(node, "Pow", wide, scalar_like(node, 2, wide)), axes)
    deviation = emit(node, "Sqrt", emit(node, "Add", variance, scalar_like(node, epsilon, wide)))
    return emit(node, "Div", wide, deviation), means, deviation


def softplus(node: Draft, x: Value) -> Value:
    """`max(x, 0) + log(1 + exp(-|x|))`, since the `exp(x)` of ONNX's body overflows."""
    small = emit(node, "Exp", emit(node, "Neg", emit(node, "Abs", x)))
    rest = emit(node, "Log", emit(node, "Add", small, node.emit.constant(1, known_dtype(x))))
    return emit(node, "Add", emit(node, "Relu", x), rest)


def log_sum_exp(node: Draft) -> Value:
    """With each row's largest element taken off first, since the `exp(x)` of ONNX's body overflows."""
    x, *axes = node.inputs
    zero, kept = node.emit.constant(0, x.dtype), node.attributes | {"keepdims": True}
    largest = emit(node, "ReduceMax", x, *axes, **kept)
    is_finite = emit(node, "Equal", emit(node, "Sub", largest, largest), zero)
    shift = emit(node, "Where", is_finite, largest, zero)
    total = emit(node, "ReduceSum", emit(node, "Exp", emit(node, "Sub", x, shift)), *axes, **kept)
    # Each sum is of one element, and drops the axes that the node does.
    return emit(
        node, "ReduceSum", emit(node, "Add", emit(node, "Log", total), shift), *axes, **node.attributes
    )


def gelu(node: Draft, x: Value, *, by_tanh: bool) -> Value:
    """In the steps that PyTorch writes, and that runtimes therefore fuse."""

    def apply(name: str, value: Value, number: float) -> Value:
        return emit(node, name, value, node.emit.constant(number, known_dtype(x)))

    if by_tanh:
        cubic = emit(node, "Add", x, apply("Mul", apply("Pow", x, 3), 0.044715))
        curve = emit(node, "Tanh", apply("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = emit(node, "Erf", apply("Div", x, math.sqrt(2)))
    return emit(node, "Mul", apply("Mul", x, 0.5), apply("Add", curve, 1))


def triangle(node: Draft, upper: bool) -> Value:
    x, k = node.input(0), node.input(1)
    zero, one = node.emit.constant(0, DType.INT64), node.emit.constant(1, DType.INT64)
    rows, columns = (emit(node, "Range", zero, size_of(node, x, axis), one) for axis in (-2, -1))
    if k is not OMITTED:
        rows = emit(node, "Add", rows, emit(node, "Min", _scalar(node, k), INT64_MAX // 2))  # or it overflows
    dropped = emit(node, "Less" if upper else "Greater", columns, emit(node, "Unsqueeze", rows, [1]))
    if x.dtype is DType.BOOL:
        return emit(node, "And", emit(node, "Not", dropped), x)
    nothing = node.emit.constant("" if x.dtype is DType.STRING else 0, known_dtype(x))
    return emit(node, "Where", dropped, nothing, x)


def _scalar(node: Draft, x: Value) -> Value:
    return x if x.rank == 0 else emit(node, "Squeeze", x)


def split_sizes(node: Draft, axis: int, count: int) -> Value:
    """The sizes of `count` parts that are equal, but for a shorter last one."""
    length = emit(node, "Gather", emit(node, "Shape", node.input(0)), [axis])
    chunk = emit(node, "Div", emit(node, "Add", length, [count - 1]), [count])
    last = emit(node, "Sub", length, emit(node, "Mul", chunk, [count - 1]))
    return emit(node, "Concat", *[chunk] * (count - 1), last, axis=0)


def slices(node: Draft, axis: int, sizes: Value) -> list[Value]:
    parts, start = [], node.emit.constant([0], DType.INT64)
    for index in range(len(node.wanted)):
        end = emit(node, "Add", start, emit(node, "Gather", sizes, [index]))
        parts.append(emit(node, "Slice", node.input(0), start, end, [axis]))
        start = end
    return parts


def pads_of_all_axes(node: Draft) -> Value:
    """The pads of a Pad that names its axes, with 0 for the others."""
    rank = known_rank(node.input(0))
    axes = [axis % rank for axis in known_numbers(node.input(3), "axes")]
    count = len(axes)
    places = [axes.index(a) + side if a in axes else 2 * count for side in (0, count) for a in range(rank)]
    return emit(node, "Gather", emit(node, "Concat", node.input(1), [0], axis=0), places)


def wrapped(node: Draft) -> Value:
    """A Pad that goes round, as a Gather on each padded axis."""
    x = node.input(0)
    pads = known_numbers(node.input(1) if node.input(3) is OMITTED else pads_of_all_axes(node), "pads")
    if min(pads, default=0) < 0:
        raise Inexpressible("it cannot both crop and wrap")
    for axis, (before, after) in enumerate(zip(pads, pads[len(pads) // 2 :], strict=False)):
        if before or after:
            size = size_of(node, x, axis)
            places = emit(node, "Range", -before, emit(node, "Add", size, after), 1)
            x = emit(node, "Gather", x, emit(node, "Mod", places, size), axis=axis)
    return x


def reshaped_with_zeros(node: Draft) -> Value:
    """A Reshape whose 0 means 0. The input first gets a 0 in each such place, for the Reshape to copy."""
    x, target = node.inputs
    is_positive = cast(node, cast(node, target, DType.BOOL), DType.INT64)
    spread = emit(
        node, "Expand", emit(node, "Reshape", x, [-1]), emit(node, "Concat", is_positive, [1], axis=0)
    )
    return emit(node, "Reshape", spread, target)


def last_extreme(node: Draft, name: str, axis: int, keepdims: bool) -> Value:
    """ArgMax or ArgMin that takes the last of equal elements."""
    x = node.input(0)
    first = emit(
        node, name, emit(node, "Slice", x, [-1], [-INT64_MAX], [axis], [-1]), axis=axis, keepdims=keepdims
    )
    return emit(node, "Sub", emit(node, "Sub", size_of(node, x, axis), 1), first)


def per_axis(node: Draft, axis: int) -> list[Value]:
    """The scale and the zero point of a quantisation as floats that broadcast along `axis`."""
    rank = known_rank(node.input(0))
    shape = [-1] + [1] * (rank - 1 - axis % rank) if rank else []
    given = (value for value in node.inputs[1:] if value is not OMITTED)
    return [emit(node, "Reshape", cast(node, value, DType.FLOAT32), shape) for value in given]


def contraction(node: Draft, terms: Sequence[str], result: str) -> Value:
    """An Einsum as matrix products, from left to right. Each axis has a letter, and no term has it twice."""
    x, held = node.input(0), terms[0]
    for index, (y, term) in enumerate(zip(node.inputs[1:], terms[1:], strict=True), 2):
        later = set(result).union(*terms[index:])
        x, held = _summed(node, x, held, later | set(term))
        y, term = _summed(node, y, term, later | set(held))
        batch = [label for label in held if label in term and label in later]
        inner = [label for label in held if label in term and label not in later]
        rows, columns = ([label for label in a if label not in b] for a, b in ((held, term), (term, held)))
        if any(_sizes(x, held, [label]) != _sizes(y, term, [label]) for label in inner):
            raise Inexpressible("the sizes that it sums over must be known to be equal")
        product = emit(
            node,
            "MatMul",
            _matrices(node, x, held, batch, rows, inner),
            _matrices(node, y, term, batch, inner, columns),
        )
        if (len(rows), len(columns)) != (1, 1):
            parts = (product, batch, batch), (x, held, rows), (y, term, columns)
            shape = emit(node, "Concat", *(_shape_of(node, *part) for part in parts), axis=0)
            product = emit(node, "Reshape", product, shape, allowzero=True)
        x, held = product, "".join(batch + rows + columns)
    x, held = _summed(node, x, held, set(result))
    return _ordered(node, x, held, result)


def _sizes(x: Value, held: str, labels: Sequence[str]) -> list[object]:
    return [x.shape[held.index(label)] if x.shape else object() for label in labels]


def _summed(node: Draft, x: Value, held: str, kept: set[str]) -> tuple[Value, str]:
    if axes := [axis for axis, label in enumerate(held) if label not in kept]:
        x = emit(node, "ReduceSum", x, axes, keepdims=False)
    return x, "".join(label for label in held if label in kept)


def _ordered(node: Draft, x: Value, held: str, order: Sequence[str]) -> Value:
    return x if [*held] == [*order] else emit(node, "Transpose", x, perm=tuple(map(held.index, order)))


def _shape_of(node: Draft, x: Value, held: Sequence[str], labels: Sequence[str]) -> Value:
    return emit(node, "Gather", emit(node, "Shape", x), [*map(held.index, labels)])


def _matrices(
    node: Draft, x: Value, held: str, batch: list[str], rows: list[str], columns: list[str]
) -> Value:
    ordered = _ordered(node, x, held, batch + rows + columns)
    if len(rows) == len(columns) == 1:
        return ordered
    sides = (
        emit(node, "ReduceProd", _shape_of(node, x, held, side)) if side else [1] for side in (rows, columns)
    )
    shape = emit(node, "Concat", _shape_of(node, x, held, batch), *sides, axis=0)
    return emit(node, "Reshape", ordered, shape, allowzero=True)
