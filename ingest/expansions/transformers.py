"""Expansions of the operators around an attention: rotary positions, and onnxruntime's normalisations."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, converted, reshaped, widened
from ingest.ir import DType, Node
from ingest.ops import microsoft
from ingest.ops.base import Inexpressible
from ingest.ops.emitting import known_dtype
from ingest.tracing.traced import Traced

_FARTHEST = 1 << 16  # a table holds the bucket of each distance


def static_size(x: Traced, axis: int, what: str) -> int:
    if not isinstance(size := x.shape[axis], int):
        raise Inexpressible(f"{what} must be static")
    return size


def counting(count: Any) -> Any:
    """The int64 numbers below `count`."""
    return ops.Range()(0, count, 1)


def rotary(node: Node, x: Traced, cos: Traced, sin: Traced, positions: Traced | None) -> Any:
    """Each pair `(a, b)` of a head becomes `(a cos - b sin, b cos + a sin)`. Any other elements stay."""
    op = cast(ops.RotaryEmbedding, node.op)
    if x.ndim == 3 and not op.num_heads:
        return None
    heads = x if x.ndim == 4 else reshaped(x, [*x.shape[:2], op.num_heads, x.shape[2] // op.num_heads])
    size = heads.shape[3]
    turned = op.rotary_embedding_dim or 2 * static_size(cos, -1, "the width of the caches")
    if positions is not None:
        cos, sin = (ops.Gather()(table, positions) for table in (cos, sin))
    cos, sin = (ops.Unsqueeze()(table, [1 if x.ndim == 4 else 2]) for table in (cos, sin))
    if op.interleaved:
        a, b = heads[..., 0:turned:2], heads[..., 1:turned:2]
    else:
        a, b = heads[..., : turned // 2], heads[..., turned // 2 : turned]
    parts = [a * cos - b * sin, b * cos + a * sin]
    if op.interleaved:
        parts = [reshaped(cast(Any, np.stack(parts, -1)), [*heads.shape[:3], turned])]
    if not isinstance(size, int) or size > turned:
        parts.append(heads[..., turned:])
    return reshaped(ops.Concat(axis=3)(*parts) if parts[1:] else parts[0], x.shape)


def rotated(x: Traced, cos: Traced, sin: Traced, positions: Traced, interleaved: bool, heads: int = 0) -> Any:
    """ONNX's RotaryEmbedding on as much of each head as the caches are wide. Rows may share `positions`."""
    turned = 2 * static_size(cos, 1, "the width of the caches")
    op = ops.RotaryEmbedding(interleaved=interleaved, num_heads=heads or None, rotary_embedding_dim=turned)
    if (positions.value.shape or ())[:1] != (x.value.shape or ())[:1]:
        positions = ops.Expand()(positions, [x.shape[0], 1])
    return op(x, cos, sin, positions)


def contrib_rotary(node: Node, x: Traced, positions: Traced, cos: Traced, sin: Traced) -> Any:
    """A lone position is that of the first token."""
    op = cast(microsoft.RotaryEmbedding, node.op)
    turned = 2 * static_size(cos, 1, "the width of the caches")
    if op.rotary_embedding_dim not in (None, 0, turned):
        raise Inexpressible("its caches must be half as wide as `rotary_embedding_dim`")
    if positions.ndim < 2:
        positions = (counting(x.shape[-2]) + positions)[None]
    heads = 0 if x.ndim == 4 else static_size(x, 2, "the hidden size") // turned
    if x.ndim == 3 and op.rotary_embedding_dim:
        heads = op.num_heads or heads
    return rotated(x, cos, sin, positions, bool(op.interleaved), heads)


def relative_bias(node: Node, table: Traced, queries: Traced, keys: Traced) -> Any:
    """T5's bias. Near distances have a bucket each, and far ones share buckets on a logarithmic scale."""
    op = cast(microsoft.RelativePositionBias, node.op)
    buckets = static_size(table, 0, "the number of buckets")
    count = buckets // 2 if op.is_bidirectional else buckets  # for each direction
    if not 0 < (near := count // 2) < op.max_distance <= _FARTHEST:
        raise Inexpressible(f"`max_distance` must lie beyond its near buckets, and within {_FARTHEST}")
    logs = np.log(np.arange(near, op.max_distance + 1) / near)
    far = near + (logs / logs[-1] * (count - near) + 1e-9).astype(np.int64)  # a whole number stays whole
    behind = np.minimum([*range(near), *far], count - 1)
    ahead = behind[1:] + count if op.is_bidirectional else 0 * behind[1:]
    offsets = counting(reshaped(keys, [])) - counting(reshaped(queries, []))[:, None]
    places = ops.Clip()(offsets + op.max_distance, 0, 2 * op.max_distance)
    by_head = reshaped(table, [1, table.shape[1], buckets])  # it is stored column by column
    return ops.Gather(axis=2)(by_head, ops.Gather()(np.concatenate([behind[::-1], ahead]), places))


def _after_skip(node: Node, terms: list[Traced | None], scale: Traced, shift: Traced | None = None) -> Any:
    """The normalised sum of the terms, its mean, its inverse deviation, and the sum itself."""
    op = cast(microsoft.SkipLayerNormalization | microsoft.SkipSimplifiedLayerNormalization, node.op)
    first, *others = (widened(term) for term in terms if term is not None)  # half floats could overflow
    total, scale = sum(others, first), widened(scale)
    has_statistics = any(value.is_used for value in node.outputs[1:3])
    statistics = [None, None]
    if isinstance(op, microsoft.SkipLayerNormalization):
        layer = ops.LayerNormalization(epsilon=op.epsilon)
        y, *found = layer(
            total, scale, None if shift is None else widened(shift), outputs=1 + 2 * has_statistics
        )
        statistics = found or statistics
    elif has_statistics:
        y, inverse = microsoft.SimplifiedLayerNormalization(epsilon=op.epsilon)(total, scale, outputs=2)
        statistics = [np.zeros_like(inverse), inverse]
    else:
        y = ops.RMSNormalization(epsilon=op.epsilon)(total, scale)
    dtype = known_dtype(node.inputs[0])
    return [converted(y, dtype), *statistics, converted(total, dtype)][: len(node.outputs)]


def skip_layer(
    node: Node, x: Traced, skip: Traced, gamma: Traced, beta: Traced | None, bias: Traced | None
) -> Any:
    return _after_skip(node, [x, skip, bias], gamma, beta)


def skip_simplified(node: Node, x: Traced, skip: Traced, gamma: Traced, bias: Traced | None) -> Any:
    return _after_skip(node, [x, skip, bias], gamma)


def _normalized_embeddings(node: Node, ids: Traced, mask: Traced | None, *tensors: Any) -> Any:
    """The normalised sum of the embeddings, the number of ones in each row of the mask, and the sum."""
    op = cast(microsoft.EmbedLayerNormalization | microsoft.QEmbedLayerNormalization, node.op)
    words, places, segments, gamma, beta = tensors
    total = words + places if segments is None else words + places + segments
    if mask is None:
        lengths = ops.Expand()(np.int32(0), [ids.shape[0]])
    else:
        lengths = ops.ReduceSum(keepdims=False)(converted(mask == 1, DType.INT32), [1])
    y = ops.LayerNormalization(epsilon=op.epsilon)(total, gamma, beta)
    return [y, lengths, total][: len(node.outputs)]


def _looked_up(tables: Sequence[Any], *indices: Traced | None) -> list[Any]:
    return [
        None if at is None else ops.Gather()(table, at) for table, at in zip(tables, indices, strict=True)
    ]


def embed(node: Node, ids: Traced, segments: Traced | None, *others: Any) -> Any:
    mask, places = (*others[5:], None, None)[:2]
    rows = _looked_up(others[:3], ids, counting(ids.shape[1]) if places is None else places, segments)
    return _normalized_embeddings(node, ids, mask, *rows, *others[3:5])


def quantized_embed(node: Node, ids: Traced, segments: Traced | None, *others: Any) -> Any:
    """The three tables, gamma and beta are bytes. After the mask come their scales, and their zero points."""
    codes = [*_looked_up(others[:3], ids, counting(ids.shape[1]), segments), *others[3:5]]
    triples = zip(codes, others[6:11], others[11:16], strict=True)
    tensors = (None if triple[0] is None else ops.DequantizeLinear()(*triple) for triple in triples)
    return _normalized_embeddings(node, ids, others[5], *tensors)


TABLE: Table = {
    ops.RotaryEmbedding: rotary,
    microsoft.RotaryEmbedding: contrib_rotary,
    microsoft.RelativePositionBias: relative_bias,
    microsoft.SkipLayerNormalization: skip_layer,
    microsoft.SkipSimplifiedLayerNormalization: skip_simplified,
    microsoft.EmbedLayerNormalization: embed,
    microsoft.QEmbedLayerNormalization: quantized_embed,
}
