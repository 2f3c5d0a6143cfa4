"""Expansions of the operators that pool and select a detector's boxes."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.interpolation import Pixels, Taps, clamped, taps_around
from ingest.expansions.steps import Table, converted, reshaped, widened, with_rank
from ingest.expansions.windows import along, at_least
from ingest.ir import Node
from ingest.tracing.numpy_api.creation import positions
from ingest.tracing.symbolic import weakened
from ingest.tracing.traced import Traced


def _for_each(pooled: Callable[[Traced], Any], shape: Sequence[Any]) -> Any:
    """The results for all regions from a Loop, so that each takes only the memory that its own size needs."""
    stacked = ops.Loop(body=lambda trip, going: (going, pooled(trip)))(shape[0], True)
    return reshaped(stacked, shape)


def roi_align(node: Node, x: Traced, rois: Traced, batch_indices: Traced) -> Any:
    op = cast(ops.RoiAlign, node.op)
    x, rois, batch_indices = with_rank(x, 4), with_rank(rois, 2), with_rank(batch_indices, 1)
    bins = op.output_height, op.output_width
    pixels, corners = Pixels.of(widened(x)), widened(rois) * op.spatial_scale
    is_centred = op.coordinate_transformation_mode == "half_pixel"
    corners = corners - 0.5 if is_centred else corners
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    steps = (extents if is_centred else np.maximum(extents, 1)) / np.array(bins[::-1], corners.dtype)

    def pooled(images: Traced, starts: Traced, steps: Traced, samples: Sequence[Any]) -> Any:
        axes = [
            _bin_taps(
                starts[:, 1 - axis], steps[:, 1 - axis], bins[axis], samples[axis], pixels.sizes[axis], axis
            )
            for axis in range(2)
        ]
        terms = pixels.terms(along(images, 0, 5), axes)
        if op.mode == "max":  # of the weighted taps, as in ONNX's reference and onnxruntime
            return ops.ReduceMax(keepdims=False)(terms, [0, 1, 3, 4])
        return ops.ReduceSum(keepdims=False)(terms, [0, 1, 3, 4]) / (samples[0] * samples[1])

    def adaptive(trip: Traced) -> Any:
        """A bin has a sample for each pixel that it spans. An empty region gives zeros."""
        counts = np.ceil(steps[trip])
        samples = [weakened(np.maximum(counts[axis], 1).astype(np.int64)) for axis in (1, 0)]
        found = pooled(batch_indices[trip[None]], starts[trip[None]], steps[trip[None]], samples)
        return np.where(np.minimum(counts[0], counts[1]) > 0, found, 0)

    if op.sampling_ratio > 0:
        result = pooled(batch_indices, starts, steps, [op.sampling_ratio] * 2)
    else:
        result = _for_each(adaptive, [rois.shape[0], *bins, x.shape[1]])
    return converted(np.moveaxis(result, -1, 1), x.value.dtype)


def _bin_taps(start: Traced, step: Traced, bins: int, samples: Any, size: Any, axis: int) -> Taps:
    """For coordinates that broadcast to [regions, samples down, samples across, bins down, bins across]."""
    start, step = along(start, 0, 5), along(step, 0, 5)
    index, sample = (positions(count).astype(start.dtype) for count in (bins, samples))
    coordinates = start + along(index, 3 + axis, 5) * step + along(sample + 0.5, 1 + axis, 5) * step / samples
    places, weights = taps_around(np.clip(coordinates, 0, size - 1), "linear")
    return Taps(places, np.where((coordinates < -1) | (coordinates > size), 0, weights))


def max_roi_pool(node: Node, x: Traced, rois: Traced) -> Any:
    """Each bin gathers as many pixels as the largest has, and repeats its last. An empty bin gives 0."""
    op = cast(ops.MaxRoiPool, node.op)
    x, rois = with_rank(x, 4), with_rank(rois, 2)
    scaled = widened(rois)[:, 1:] * op.spatial_scale
    below = np.floor(scaled)
    corners = below + np.where(scaled < 0, scaled - below > 0.5, scaled - below >= 0.5)  # halves away from 0

    def pooled(trip: Traced) -> Any:
        y, corner = x[rois[trip, 0].astype(np.int64)], corners[trip]
        for axis, bins in enumerate(op.pooled_shape, 1):
            first, size = corner[2 - axis], x.shape[axis + 1]
            edges = np.arange(bins + 1, dtype=first.dtype) * (
                np.maximum(corner[4 - axis] - first + 1, 1) / bins
            )
            start, end = (
                np.clip(edge + first, 0, size) for edge in (np.floor(edges[:-1]), np.ceil(edges[1:]))
            )
            most = at_least(ops.ReduceMax(keepdims=False)(end - start).astype(np.int64), 1)
            places = np.minimum(start + positions(most).astype(start.dtype)[:, None], end - 1)
            y = ops.ReduceMax(keepdims=False)(ops.Gather(axis=axis)(y, clamped(places, 0, size - 1)), [axis])
            y = np.where(along(start < end, axis, 3), y, 0)
        return y

    return _for_each(pooled, [rois.shape[0], x.shape[1], *op.pooled_shape])


def non_max_suppression(
    node: Node,
    boxes: Traced,
    scores: Traced,
    most: Traced | None,
    iou_threshold: Traced | None,
    score_threshold: Traced | None,
) -> Any:
    """For each image and class, a Loop takes the best box that is left, and drops those that overlap it."""
    nothing = np.empty((0, 3), np.int64)
    if most is None:
        return nothing
    boxes, scores = with_rank(boxes, 3), with_rank(scores, 3)
    a, b = boxes[..., :2], boxes[..., 2:]
    is_centred = cast(ops.NonMaxSuppression, node.op).center_point_box
    lows, highs = (a - b / 2, a + b / 2) if is_centred else (np.minimum(a, b), np.maximum(a, b))
    limit, threshold = reshaped(most, []), 0 if iou_threshold is None else reshaped(iou_threshold, [])
    batch, classes, count = scores.shape

    def select(trip: Traced, going: Traced, selected: Traced) -> Any:
        image = ops.Div()(trip, at_least(classes, 1))
        label = trip - image * classes
        low, high, own = lows[image], highs[image], scores[image, label]

        def take_best(_trip: Traced, _going: Traced, left: Traced, rows: Traced) -> Any:
            best = left[ops.ArgMax(keepdims=False)(own[left])]
            overlaps = _iou(low[best], high[best], low[left], high[left]) > threshold
            left = left[~overlaps & (left != best)]
            return left.shape[0] > 0, left, np.concatenate([rows, np.stack([image, label, best])[None]])

        if score_threshold is None:
            left = ops.Range()(0, count, 1)
        else:
            (left,) = np.nonzero(own > reshaped(score_threshold, []))
        rows = ops.Loop(body=take_best)(limit, left.shape[0] > 0, left, nothing)[1]
        return going, np.concatenate([selected, rows])

    return ops.Loop(body=select)(batch * classes, True, nothing)


def _iou(low: Traced, high: Traced, lows: Traced, highs: Traced) -> Any:
    """The intersection over the union of one box with each of several. It is 0 or NaN for an empty box."""

    def area(sides: Traced) -> Any:
        return sides[..., 0] * sides[..., 1]

    shared = area(np.maximum(np.minimum(high, highs) - np.maximum(low, lows), 0))
    return shared / (area(high - low) + area(highs - lows) - shared)


TABLE: Table = {
    ops.RoiAlign: roi_align,
    ops.MaxRoiPool: max_roi_pool,
    ops.NonMaxSuppression: non_max_suppression,
}
