"""What convolutions and pools share: a window that slides over the axes after batch and channels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeAlias, TypeVar

import msgspec

from ingest.ir import Dim, Shape, Value, dims
from ingest.ops.base import Draft, Inexpressible, NotKnown, Op, SameDtype, Tensor
from ingest.ops.rules import require, same_dim, shaped

Ints: TypeAlias = tuple[int, ...]
_Windowed = TypeVar("_Windowed", bound=Op)


class Axis(NamedTuple):
    """The window along one spatial axis."""

    kernel: Dim
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> Dim:
        return (self.kernel - 1) * self.dilation + 1

    def slack(self, size: Dim) -> Dim:
        """How far the window can move within the padded input."""
        return size + self.before + self.after - self.span

    def positions(self, size: Dim) -> Dim:
        return checked_size(self.slack(size) // self.stride + 1)

    def source(self, positions: Dim) -> Dim:
        """The least size that has this many positions."""
        return (positions - 1) * self.stride + self.span - self.before - self.after


def checked_size(size: Dim) -> Dim:
    require(not isinstance(size, int) or size >= 0, "the window does not fit the padded input")
    return size


def window_axes(kernel: Shape, strides: Ints | None, dilations: Ints | None, pads: Ints | None) -> list[Axis]:
    count = len(kernel)
    strides, dilations, pads = strides or (1,) * count, dilations or (1,) * count, pads or (0, 0) * count
    require(
        len(strides) == count and min(strides, default=1) > 0, f"strides must be {count} positive numbers"
    )
    require(
        len(dilations) == count and min(dilations, default=1) > 0,
        f"dilations must be {count} positive numbers",
    )
    require(len(pads) == 2 * count, f"pads must be {2 * count} numbers")
    require(all(size > 0 for size in kernel if isinstance(size, int)), "the kernel's sizes must be positive")
    return [Axis(*axis) for axis in zip(kernel, strides, dilations, pads[:count], pads[count:], strict=True)]


class Window(SameDtype):
    """An operator with a sliding window, whose padding may be automatic."""

    auto_pad: Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"] = "NOTSET"
    strides: Ints | None = None
    pads: Ints | None = None

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        # As in onnxruntime, an empty auto_pad is none, and any other overrides the pads.
        if node.attributes.get("auto_pad", "") in ("", "NOTSET"):
            node.attributes.pop("auto_pad", None)
        else:
            node.attributes.pop("pads", None)
        return None

    def lower(self, node: Draft) -> Sequence[Value] | None:
        """Leave out the defaults that `refine` gave: onnxruntime hands them to fusions that lack them."""
        for name, default in (("strides", 1), ("dilations", 1), ("pads", 0), ("output_padding", 0)):
            if {*node.attributes.get(name, ())} == {default}:
                del node.attributes[name]
        return None

    @property
    def pads_to_same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def spatial_sizes(self, x: Tensor, count: int) -> Shape:
        """The sizes that the window slides over."""
        shape = shaped(x, "the input", count + 2)
        return shape[1:-1] if self.has_channels_last else shape[2:]

    @property
    def has_channels_last(self) -> bool:
        return bool(getattr(self, "channels_last", False))

    def spelled_out(self, sizes: Shape, kernel: Shape) -> Self:
        """This operator with its defaults filled in, and with explicit pads if these sizes decide them."""
        pads = self.pads or (0, 0) * len(sizes)
        if not self.pads_to_same:
            return with_defaults(self, kernel).replace(auto_pad="NOTSET", pads=pads)
        axes = window_axes(kernel, self.strides, getattr(self, "dilations", None), None)
        return with_defaults(self, kernel).padded_by([*map(self.same_padding, sizes, axes)])

    def same_padding(self, size: Dim, axis: Axis) -> Dim | None:
        """How much SAME pads on both ends of an axis together. None where runtimes disagree."""
        total = axis.source(dims.ceil_divide(size, axis.stride)) - size
        if not isinstance(total, int) or not (isinstance(size, int) or axis.stride == 1):
            return None
        # A stride beyond the window leaves elements over. onnxruntime skips half of them at the front.
        return max(total, 0) if total >= -1 - (self.auto_pad == "SAME_LOWER") else None

    def padded_by(self, totals: Sequence[Dim | None]) -> Self:
        """With these amounts split between the ends of each axis, if all are known, and else with no pads."""
        known = [total for total in totals if isinstance(total, int)]
        if len(known) < len(totals):
            return self.replace(pads=None)
        less, more = [total // 2 for total in known], [total - total // 2 for total in known]
        pads = less + more if self.auto_pad == "SAME_UPPER" else more + less
        return self.replace(auto_pad="NOTSET", pads=tuple(pads))

    def kinds(self) -> Sequence[type[Op]]:
        """The operator's special kinds for 1, 2 and 3 spatial axes, if it has any."""
        return ()

    def as_kind(self) -> Op:
        """An operator that is `spelled_out` as the special kind for its number of spatial axes."""
        kinds = self.kinds()
        if not self.strides or len(self.strides) > len(kinds):
            return self
        return kinds[len(self.strides) - 1](**msgspec.structs.asdict(self))  # type: ignore[arg-type]


def with_defaults(op: _Windowed, kernel: Shape) -> _Windowed:
    """`op` with numbers for those attributes of a window that it has and leaves out."""
    ones = (1,) * len(kernel)
    defaults = {
        "kernel_shape": kernel if all(isinstance(size, int) for size in kernel) else None,
        "strides": ones,
        "dilations": ones,
        "pads": (0, 0) * len(kernel),
        "output_padding": (0,) * len(kernel),
    }
    return op.replace(**{name: value for name, value in defaults.items() if not getattr(op, name, True)})


if TYPE_CHECKING:

    class Spelled(Window):
        """A window whose rank is known, so that `refine` has put numbers in the place of None."""

        strides: Ints = ()
        dilations: Ints = ()
else:

    class Spelled:
        __slots__ = ()


class Convolution(Window):
    """A window whose kernel is a weight."""

    kernel_shape: Ints | None = None
    dilations: Ints | None = None
    group: int = 1

    def spatial_rank(self, x: Tensor, w: Tensor) -> int | None:
        for shape in (w.dims, x.dims):
            if shape is not None:
                require(len(shape) >= 3, f"the input and the weight need rank 3 or more, not {len(shape)}")
                return len(shape) - 2
        return len(self.kernel_shape or self.strides or self.dilations or ()) or None

    def operands(self, x: Tensor, w: Tensor) -> tuple[Shape, Shape, list[Axis]]:
        """The shapes of the input and the weight, and the window."""
        require(self.group > 0, "group must be positive")
        if (count := self.spatial_rank(x, w)) is None:
            raise NotKnown
        weight = shaped(w, "the weight", count + 2)
        kernel = self.kernel_shape or weight[2:]
        require(len(kernel) == count, f"kernel_shape must be {count} numbers")
        for size, own in zip(kernel, weight[2:], strict=True):
            same_dim(size, own, "kernel_shape and the weight")
        axes = window_axes(kernel, self.strides, self.dilations, self.pads)
        return shaped(x, "the input", count + 2), weight, axes

    def kernel(self, *inputs: Tensor) -> Shape | None:
        """The spatial sizes of the weight, if their number is known."""
        x, w = inputs[:2]
        count = self.spatial_rank(x, w)
        return self.kernel_shape or shaped(w, "the weight", count + 2)[2:] if count else None

    def refine(self, *inputs: Any) -> Op:
        if (kernel := self.kernel(*inputs)) is None:
            return self.replace(auto_pad="NOTSET") if self.auto_pad == "VALID" else self
        return self.spelled_out(self.spatial_sizes(inputs[0], len(kernel)), kernel).as_kind()

    def convolved(self, x: Tensor, w: Tensor) -> Shape:
        (batch, channels, *sizes), weight, axes = self.operands(x, w)
        same_dim(channels, weight[1] * self.group, "the channels of the input and the weight")
        spatial = (
            dims.ceil_divide(size, axis.stride) if self.pads_to_same else axis.positions(size)
            for size, axis in zip(sizes, axes, strict=True)
        )
        return (batch, weight[0], *spatial)

    def macs(self, x: Tensor, w: Tensor, *rest: Any) -> Dim:
        result: Tensor = self.infer(x, w, *rest)
        return result.count * dims.product(w.shape[1:])


class Pool(Window):
    """A window that reduces each channel on its own."""

    kernel_shape: Ints
    ceil_mode: bool = False

    def pooled(self, x: Tensor, dilations: Ints | None) -> Shape:
        require(self.kernel_shape, "kernel_shape is empty")
        batch, channels, *sizes = shaped(x, "the input", len(self.kernel_shape) + 2)
        axes = window_axes(self.kernel_shape, self.strides, dilations, self.pads)
        return (batch, channels, *map(self._size, sizes, axes))

    def refine(self, x: Tensor, *rest: Tensor | None) -> Op:
        pool = self.spelled_out(self.spatial_sizes(x, len(self.kernel_shape)), self.kernel_shape)
        if self.pads_to_same and not pool.pads_to_same:  # SAME ignores `ceil_mode`, and explicit pads do not
            pool = pool.replace(ceil_mode=False)
        return pool.as_kind()

    def same_padding(self, size: Dim, axis: Axis) -> Dim | None:
        return super().same_padding(size, axis) if axis.span == axis.kernel else None  # see `_size`

    def lower(self, node: Draft) -> Sequence[Value] | None:
        """Before opset 22, the specification counts a last window that starts in the padding."""
        x, dilations = node.inputs[0], node.attributes.get("dilations")
        if node.opset < 22 <= node.source_opset and self.ceil_mode and not self.pads_to_same and x.shape:
            axes = [
                *zip(
                    x.shape[2:],
                    window_axes(self.kernel_shape, self.strides, dilations, self.pads),
                    strict=True,
                )
            ]
            if any(
                dims.differ(self._size(n, a), dims.ceil_divide(a.slack(n), a.stride) + 1) for n, a in axes
            ):
                if any(self._size(n, a) != a.positions(n) for n, a in axes):
                    raise Inexpressible("`ceil_mode` would add a window")
                del node.attributes["ceil_mode"]
        return super().lower(node)

    def _size(self, size: Dim, axis: Axis) -> Dim:
        stride, slack = axis.stride, axis.slack(size)
        if self.pads_to_same:
            # onnxruntime leaves the dilation out of the padding, and the specification does not.
            return dims.ceil_divide(size, stride) if axis.span == axis.kernel else dims.unknown()
        if self.ceil_mode:
            # No window starts in the padding at the end.
            return checked_size(dims.ceil_divide(dims.minimum(slack + stride, size + axis.before), stride))
        # onnxruntime rounds toward zero, so a window that overhangs by less than a stride still counts.
        # It refuses an empty axis, unless the batch is empty too, so the slack at size 1 counts as least.
        least = slack if isinstance(slack, int) else axis.slack(1)
        if stride == 1 or dims.at_most(0, least):
            return axis.positions(size)
        if dims.at_most(1 - stride, least):
            return dims.maximum(slack // stride + 1, 1)
        return checked_size(dims.maximum(slack, 0) // stride - dims.maximum(-slack, 0) // stride + 1)
