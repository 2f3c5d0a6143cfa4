"""Operators that sample, rearrange or decode images."""

from typing import Literal

from ingest.ir import Dim, DType, dims
from ingest.ops.base import Draft, Inexpressible, NotKnown, Op, Param, SameDtype, Tensor
from ingest.ops.changes import NewDefault, NewNames
from ingest.ops.operands import given_shape
from ingest.ops.rules import require, require_rank, same_dim, shaped
from ingest.ops.windows import Ints, window_axes, with_defaults

__all__ = [
    "AffineGrid",
    "Col2Im",
    "DepthToSpace",
    "GridSample",
    "ImageDecoder",
    "NonMaxSuppression",
    "RoiAlign",
    "SpaceToDepth",
]


def _divided(size: Dim, parts: Dim, what: str) -> Dim:
    require(parts != 0, "a block must not be empty")
    rest = size % parts
    require(not isinstance(rest, int) or rest == 0, f"{what} {size} is no multiple of {parts}")
    return size // parts


class _Blocks(SameDtype):
    blocksize: int
    mode: Literal["DCR", "CRD"] = "DCR"

    @property
    def side(self) -> int:
        require(self.blocksize > 0, "blocksize must be positive")
        return self.blocksize


class DepthToSpace(_Blocks):
    def infer(self, x: Tensor) -> Tensor:
        batch, depth, height, width = shaped(x, "the input", 4)
        depth = _divided(depth, self.side**2, "the depth")
        return x.with_shape((batch, depth, height * self.side, width * self.side))


class SpaceToDepth(_Blocks):
    def infer(self, x: Tensor) -> Tensor:
        batch, depth, *sizes = shaped(x, "the input", 4)
        return x.with_shape(
            (batch, depth * self.side**2, *(_divided(n, self.side, "the size") for n in sizes))
        )


class Col2Im(SameDtype):
    strides: Ints | None = None
    dilations: Ints | None = None
    pads: Ints | None = None

    def infer(self, x: Tensor, image_shape: Param, block_shape: Param) -> Tensor:
        batch, columns, _ = shaped(x, "the input", 3)
        count = len((block_shape if image_shape.size is None else image_shape).entries())
        block = given_shape(block_shape, "block_shape", count)
        window_axes(block, self.strides, self.dilations, self.pads)
        channels = _divided(columns, dims.product(block), "the column size")
        return x.with_shape((batch, channels, *given_shape(image_shape, "image_shape", count)))

    def refine(self, x: Tensor, image_shape: Tensor, block_shape: Tensor) -> Op:
        count = image_shape.size or block_shape.size
        return with_defaults(self, given_shape(block_shape, "block_shape", count)) if count else self


_INTERPOLATIONS = NewNames(20, "mode", {"bilinear": "linear", "bicubic": "cubic"})


class GridSample(SameDtype):
    opset_changes = (_INTERPOLATIONS,)

    mode: Literal["linear", "nearest", "cubic"] = "linear"
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: bool = False

    def infer(self, x: Tensor, grid: Tensor) -> Tensor:
        rank = grid.rank if x.dims is None else x.rank
        require(rank >= 3, f"the input needs rank 3 or more, not {rank}")
        batch, channels, *_ = shaped(x, "the input", rank)
        grids, *sizes, _ = shaped(grid, "the grid", rank)
        return x.with_shape((same_dim(batch, grids, "the batch sizes"), channels, *sizes))

    @classmethod
    def upgrade(cls, node: Draft) -> None:
        _INTERPOLATIONS.upgrade(node)  # exporters write the old names at any opset

    def lower(self, node: Draft) -> None:
        if node.opset < 20 <= node.source_opset and 4 not in (node.inputs[0].rank, node.inputs[1].rank):
            raise Inexpressible("the input must have rank 4")
        super().lower(node)


class AffineGrid(SameDtype):
    align_corners: bool = False

    def infer(self, theta: Tensor, size: Param) -> Tensor:
        count = shaped(theta, "theta", 3)[1] if size.size is None else size.size - 2
        if not isinstance(count, int):
            raise NotKnown
        require(count in (2, 3), f"a grid has 2 or 3 axes, not {count}")
        batch, _, *sizes = given_shape(size, "size", count + 2)
        return theta.with_shape((batch, *sizes, count))


class RoiAlign(SameDtype):
    opset_changes = (NewDefault(16, "coordinate_transformation_mode", "output_half_pixel", "half_pixel"),)

    mode: Literal["avg", "max"] = "avg"
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel"
    output_height: int = 1
    output_width: int = 1
    sampling_ratio: int = 0
    spatial_scale: float = 1.0

    def infer(self, x: Tensor, rois: Tensor, batch_indices: Tensor) -> Tensor:
        require(min(self.output_height, self.output_width) >= 0, "the output's sizes must not be negative")
        count = same_dim(
            shaped(rois, "rois", 2)[0], shaped(batch_indices, "batch_indices", 1)[0], "the numbers of regions"
        )
        return x.with_shape((count, shaped(x, "the input", 4)[1], self.output_height, self.output_width))

    @classmethod
    def upgrade(cls, node: Draft) -> None:
        if isinstance(mode := node.attributes.get("mode"), str):
            node.attributes["mode"] = mode.lower()  # as in onnxruntime
        super().upgrade(node)


class NonMaxSuppression(Op):
    center_point_box: bool = False

    def infer(
        self,
        boxes: Tensor,
        scores: Tensor,
        max_output_boxes_per_class: Param | None = None,
        iou_threshold: Param | None = None,
        score_threshold: Param | None = None,
    ) -> Tensor:
        require_rank(boxes, "boxes", 3)
        require_rank(scores, "scores", 3)
        return Tensor(DType.INT64, (dims.unknown(), 3))


class ImageDecoder(Op):
    pixel_format: Literal["RGB", "BGR", "Grayscale"] = "RGB"

    def infer(self, encoded_stream: Tensor) -> Tensor:
        return Tensor(
            DType.UINT8, (dims.unknown(), dims.unknown(), 1 if self.pixel_format == "Grayscale" else 3)
        )
