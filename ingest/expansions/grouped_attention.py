"""The expansion of onnxruntime's GroupQueryAttention, with the caches of its CPU kernel.

Queries, keys and values have the dims batch, heads, tokens and head size here.
"""

import math
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.contrib_attention import AFTER_MASK, AFTER_SOFTMAX, attended, by_head
from ingest.expansions.steps import Table, converted, like, reshaped
from ingest.expansions.transformers import counting, rotated
from ingest.ir import DType, Node
from ingest.ops import microsoft
from ingest.ops.base import Inexpressible
from ingest.tracing.traced import Traced


def grouped(
    node: Node,
    query: Traced,
    key: Any,
    value: Any,
    past_key: Traced | None,
    past_value: Traced | None,
    last: Traced,
    total: Traced,
    cos: Any,
    sin: Any,
    positions: Traced | None,
    bias: Traced | None,
    sink: Traced | None,
    key_scale: Traced | None,
    value_scale: Traced | None,
    query_norm: Traced | None,
    key_norm: Traced | None,
    counts: Traced | None,
) -> Any:
    """Each row of the batch has its own length, `last + 1`, which ends with its new tokens."""
    op = cast(microsoft.GroupQueryAttention, node.op)
    if key_scale is not None or value_scale is not None:
        raise Inexpressible("its cache must not be quantised")
    if (key is None) != (value is None) or (op.do_rotary and (cos is None or sin is None)):
        raise Inexpressible("an input that it needs is missing")
    if key is None:
        sizes = [op.heads, op.kv_num_heads, op.kv_num_heads]
        q, k, v = ops.Split(axis=1)(by_head(query, sum(sizes)), sizes)
    else:
        q, k, v = by_head(query, op.heads), by_head(key, op.kv_num_heads), by_head(value, op.kv_num_heads)
    if query_norm is not None:
        q = ops.RMSNormalization(epsilon=op.q_norm_epsilon or op.qk_norm_epsilon)(q, query_norm)
        k = ops.RMSNormalization(epsilon=op.k_norm_epsilon or op.qk_norm_epsilon)(k, key_norm)
    lengths = converted(ops.Reshape()(last, [-1, 1]), DType.INT64) + 1
    total = converted(reshaped(total, []), DType.INT64)

    def cached_before(x: Traced) -> Any:
        """How many of each row's tokens come before those of `x`."""
        if counts is not None:
            return lengths - converted(counts, DType.INT64)[:, None]
        return np.maximum(lengths - x.shape[2], 0)

    places = cached_before(q) + counting(q.shape[2])
    if op.do_rotary:
        at = places
        if positions is not None:  # of a first prompt's, only the first counts
            at = np.where(total == q.shape[2], positions[:1, :1] + counting(q.shape[2]), positions)
        q, k = (rotated(x, cos, sin, at, bool(op.rotary_interleaved)) for x in (q, k))
    cached, pairs = cached_before(k), ((past_key, k), (past_value, v))
    if not op.sliding_window_cache:
        k, v = (_written(past, new, cached, total) for past, new in pairs)
        y, scores = _windowed(node, q, k, v, places, lengths, total, bias, sink)
        return [y, k, v, scores][: len(node.outputs)]
    if past_key is None or op.local_window_size < 1 or bias is not None or op.qk_output:
        raise Inexpressible("a cache that slides needs a past and a window, and no bias or scores")
    # The new tokens first extend the cache, since they may still see the rows that they evict.
    capacity = past_key.shape[2]
    start, new_start = (_evicted(count, capacity, op.local_window_size) for count in (cached, lengths))
    room = capacity + k.shape[2]
    k, v = (_written(past, new, cached - start, room) for past, new in pairs)
    y, _ = _windowed(node, q, k, v, places - start, lengths - start, room, None, sink)
    kept = np.minimum(new_start - start + counting(capacity), room - 1)
    return [y, _rows(k, kept), _rows(v, kept), None][: len(node.outputs)]


def _evicted(count: Traced, capacity: Any, window: int) -> Any:
    """How many of `count` tokens a sliding cache has dropped. When full, it drops all but the window."""
    stride = capacity - window + 1
    return (np.maximum(count - capacity, 0) + stride - 1) // stride * stride


def _rows(cache: Traced, picked: Traced) -> Any:
    """The tokens at the places that `picked` has for each sequence of the batch."""
    return ops.GatherND(batch_dims=2)(
        cache, ops.Expand()(picked[:, None, :, None], [1, cache.shape[1], 1, 1])
    )


def _with_zero_token(x: Traced) -> Any:
    return ops.Pad()(x, [0, 0, 0, 0, 0, 0, 1, 0])


def _written(past: Traced | None, new: Traced, cached: Traced, total: Any) -> Any:
    """A cache with `cached` rows of `past`, then the `new` ones, and zeros up to its old size or `total`."""
    count, held = new.shape[2], 0 if past is None else past.shape[2]
    rows = _with_zero_token(new if past is None else ops.Concat(axis=2)(past, new))
    places = counting(np.maximum(total, held))
    return _rows(rows, ops.Where()(places < cached, places, np.minimum(places - cached, count) + held))


def _windowed(
    node: Node,
    q: Traced,
    k: Any,
    v: Any,
    places: Traced,
    lengths: Traced,
    total: Any,
    bias: Any,
    sink: Any,
) -> tuple[Any, Any]:
    """The attention of queries at `places` on the keys that each may see."""
    op = cast(microsoft.GroupQueryAttention, node.op)
    shown = (
        {1: AFTER_MASK, 2: AFTER_SOFTMAX}.get(op.qk_output)
        if any(v.is_used for v in node.outputs[3:])
        else None
    )
    if bias is not None or shown is not None:
        k, v = k[:, :, :total], v[:, :, :total]
    keys, ends = counting(k.shape[2]), lengths[:, None, :, None]
    if op.causal:
        ends = np.minimum(ends, places[:, None, :, None] + 1)
    is_seen = keys < ends
    if op.local_window_size >= 0:
        is_seen = is_seen & (keys >= ends - op.local_window_size)
    mask = is_seen
    has_sink = sink is not None or op.smooth_softmax == 1
    if bias is not None or has_sink:
        mask = ops.Where()(mask, like(q, 0) if bias is None else bias[..., :total], like(q, -math.inf))
    if has_sink:  # one more key, whose value is 0 and whose score is the sink
        k, v = _with_zero_token(k), _with_zero_token(v)
        is_sink = counting(k.shape[2]) == k.shape[2] - 1
        mask = ops.Pad()(mask, [0, 0, 0, 0, 0, 0, 0, 1])
        mask = mask if sink is None else ops.Where()(is_sink, sink[:, None, None], mask)
    y, scores = attended(q, k, v, mask, op.scale, op.softcap or 0, shown)
    if scores is None:
        return y, None
    return y, ops.Where()(is_seen, scores[..., :-1] if has_sink else scores, like(q, 0))


TABLE: Table = {microsoft.GroupQueryAttention: grouped}
