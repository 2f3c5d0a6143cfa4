"""Small checks and shape rules that operator families share."""

from collections.abc import Iterable

from ingest.ir import Dim, DType, Expr, Shape, dims
from ingest.ops.base import InvalidNode, Tensor

INT64_MAX = (1 << 63) - 1
"""As the end of a Slice, it means all the way."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidNode(problem)


def require_rank(tensor: Tensor, name: str, *ranks: int) -> None:
    """Refuse a known rank that is none of `ranks`."""
    if tensor.dims is not None and len(tensor.dims) not in ranks:
        raise InvalidNode(f"{name} must have rank {' or '.join(map(str, ranks))}, not {len(tensor.dims)}")


def require_kind(kinds: str, *tensors: Tensor | None) -> None:
    """Refuse a plain dtype that is of none of these NumPy kinds, such as "iu" for integers."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype.is_native and tensor.dtype.numpy.kind not in kinds:
            raise InvalidNode(f"an input has the dtype {tensor.dtype}, which it cannot take there")


def shaped(tensor: Tensor, name: str, rank: int) -> Shape:
    """The shape of an input that must have this rank, with unknown dims if its rank is not known."""
    require_rank(tensor, name, rank)
    return unknown_shape(rank) if tensor.dims is None else tensor.dims


def unknown_shape(rank: int) -> Shape:
    return tuple(dims.unknown() for _ in range(rank))


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidNode(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> list[int]:
    return [normal_axis(axis, rank) for axis in axes]


def replaced(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """`shape` with the dim at `axis` replaced by any number of others."""
    axis = normal_axis(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def common_dtype(*tensors: Tensor | None) -> DType:
    """The dtype that these inputs must share."""
    known = {tensor.dtype for tensor in tensors if tensor is not None and tensor.dtype}
    if len(known) > 1:
        raise InvalidNode(f"the inputs must have one dtype, not {' and '.join(sorted(map(str, known)))}")
    return known.pop() if known else DType.UNDEFINED


def same_dim(a: Dim, b: Dim, what: str) -> Dim:
    """The better known of two dims that must be equal."""
    if a == b:
        return a
    if isinstance(a, int) and isinstance(b, int):
        raise InvalidNode(f"{what} differ: {a} and {b}")
    return min(a, b, key=_vagueness)


def same_shape(a: Shape | None, b: Shape | None, what: str) -> Shape | None:
    """The better known dims of two shapes that must be equal."""
    if a is None or b is None:
        return b if a is None else a
    require(len(a) == len(b), f"{what} differ in rank: {len(a)} and {len(b)}")
    return tuple(same_dim(x, y, what) for x, y in zip(a, b, strict=True))


def _vagueness(dim: Dim) -> tuple[bool, bool, int]:
    if not isinstance(dim, Expr):
        return False, False, 0
    return dims.is_provisional(dim), not dims.is_resolved(dim), dim.size


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    try:
        return tuple(dims.broadcast(*sizes) for sizes in zip(*padded, strict=True))
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise InvalidNode(f"the shapes {listed} do not broadcast") from None
