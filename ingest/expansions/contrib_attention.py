"""Expansions of onnxruntime's attentions into ONNX's, with the masks and caches of its CPU kernels.

Queries, keys and values have the dims batch, heads, tokens and head size here.
"""

import math
from typing import Any, TypeAlias, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, converted, like, reshaped, widened
from ingest.expansions.transformers import counting, static_size
from ingest.ir import DType, Node
from ingest.ops import microsoft
from ingest.ops.base import Inexpressible
from ingest.ops.coalesced import ALMOST, LOWEST
from ingest.ops.emitting import known_dtype
from ingest.tracing.traced import Traced

_MaskedAttention: TypeAlias = microsoft.Attention | microsoft.QAttention | microsoft.MultiHeadAttention

_DEFAULT_MASK_FILTER = -10000.0
_ALMOST_LOWEST = LOWEST[DType.FLOAT32] * ALMOST  # ONNX's Attention would take the lowest for -inf
AFTER_MASK, AFTER_SOFTMAX = 2, 3  # values of `qk_matmul_output_mode`


def by_head(x: Traced, heads: int) -> Any:
    batch, tokens, hidden = x.shape
    return reshaped(x, [batch, tokens, heads, hidden // heads]).transpose(0, 2, 1, 3)


def attended(
    q: Traced, k: Traced, v: Traced, mask: Any, scale: float | None, cap: float = 0, shown: int | None = None
) -> tuple[Any, Any]:
    """The result with its heads side by side, and the stage of the scores that is `shown`."""
    if not scale and not isinstance(size := q.shape[3], int):
        q, scale = q / ops.Sqrt()(converted(size, known_dtype(q.value))), 1.0
    scale = scale or 1 / math.sqrt(max(q.shape[3], 1))
    if cap or shown is not None:
        if mask is not None:  # onnxruntime wants a row of the mask for each query
            mask = ops.Expand()(mask, [q.shape[2], 1])
        op = ops.Attention(scale=scale, softcap=cap, qk_matmul_output_mode=shown or 0)
        y, *others = op(q, k, v, mask, outputs=1 if shown is None else 4)
    else:
        op = ops.CoalescedAttention(scale=scale, scalings=("q*",), factors=(scale,), as_standard=True)
        y, others = op(q, k, v, mask), []
    batch, heads, tokens, _ = q.shape
    joined = reshaped(y.transpose(0, 2, 1, 3), [batch, tokens, heads * y.shape[3]])
    return joined, others[-1] if others else None


def _is_kept(padding: Traced, batch: Any, total: Any) -> Any:
    """Which keys a mask keeps. One of rank 1 has the end of each row, and then perhaps the start of each."""
    if padding.ndim > 3:
        raise Inexpressible("its mask cannot have rank 4")
    if padding.ndim == 3:
        return (padding > 0)[:, None]
    if padding.ndim == 2:  # it may have one column for all keys, which ONNX's Attention does not broadcast
        return ops.Expand()(padding > 0, [total])[:, None, None]
    bounds, places = converted(padding, DType.INT64)[:, None, None, None], counting(total)
    is_kept = places < bounds[:batch]
    return is_kept & ((places >= bounds[-batch:]) | (padding.shape[0] != 2 * batch))


def _additive_mask(
    op: _MaskedAttention, q: Traced, k: Traced, padding: Traced | None, bias: Traced | None, past: Any
) -> Any:
    """What is added to the scores, after `past` cached tokens.

    Padding only lowers a score, so a row that is all padding still has weights.
    """
    q = widened(q)
    (batch, _, tokens, _), total, mask = q.shape, k.shape[2], None
    if padding is not None:
        filler = _DEFAULT_MASK_FILTER if op.mask_filter_value is None else op.mask_filter_value
        mask = ops.Where()(_is_kept(padding, batch, total), like(q, 0), like(q, max(filler, _ALMOST_LOWEST)))
    if op.unidirectional:  # the last query sees every key, even if there are more keys than queries
        queries = counting(tokens)[:, None]
        is_later = (counting(total) > queries + past) & (queries < tokens - 1)
        mask = ops.Where()(is_later, like(q, _ALMOST_LOWEST), like(q, 0) if mask is None else mask)
    if bias is not None:
        mask = widened(bias) if mask is None else mask + widened(bias)
    return mask


def _self_attention(node: Node, projected: Traced, padding: Any, past: Any, bias: Any = None) -> Any:
    op = cast(microsoft.Attention | microsoft.QAttention, node.op)
    if op.do_rotary or op.past_present_share_buffer:
        raise Inexpressible("no CPU kernel defines `do_rotary` or `past_present_share_buffer`")
    size = (getattr(op, "qkv_hidden_sizes", None) or [projected.shape[2] // 3])[0]
    parts = projected[..., :size], projected[..., size : 2 * size], projected[..., 2 * size :]
    q, k, v = (by_head(part, op.heads) for part in parts)
    if past is not None:
        k, v = ops.Concat(axis=2)(past[0], k), ops.Concat(axis=2)(past[1], v)
    mask = _additive_mask(op, q, k, padding, bias, 0 if past is None else past.shape[3])
    y, _ = attended(widened(q), widened(k), widened(v), mask, op.scale)
    y = converted(y, known_dtype(projected.value))
    return [y, np.stack([k, v]) if node.outputs[1].is_used else None] if node.outputs[1:] else y


def attention(
    node: Node, x: Traced, weights: Traced, shift: Any, padding: Any, past: Any, bias: Any, *_: Any
) -> Any:
    projected = ops.MatMul()(x, weights)
    return _self_attention(node, projected if shift is None else projected + shift, padding, past, bias)


def quantized_attention(
    node: Node,
    x: Traced,
    weights: Traced,
    shift: Traced,
    x_scale: Traced,
    weight_scale: Traced,
    padding: Traced | None,
    x_zero: Traced | None,
    weight_zero: Traced | None,
    past: Traced | None,
) -> Any:
    product = converted(ops.MatMulInteger()(x, weights, x_zero, weight_zero), DType.FLOAT32)
    projected = product * (widened(x_scale) * widened(weight_scale))
    return _self_attention(node, converted(projected, known_dtype(shift.value)) + shift, padding, past)


def multi_head(
    node: Node,
    query: Traced,
    key: Any,
    value: Any,
    shift: Traced | None,
    padding: Traced | None,
    bias: Traced | None,
    past_key: Any,
    past_value: Any,
    *buffer_inputs: Traced | None,
) -> Any:
    """Keys and values of rank 4 come from a cache, so they have had their bias."""
    op = cast(microsoft.MultiHeadAttention, node.op)
    if any(given is not None for given in buffer_inputs):
        raise Inexpressible("it cannot write into a shared buffer")
    if query.ndim == 5:
        query, key, value = _unpacked(query)
    elif key is not None and key.ndim == 5:
        key, value = _unpacked(key)
    if key is None or value is None:
        raise Inexpressible("its keys or values are missing")
    if shift is not None:
        size = query.shape[2]
        query = query + shift[:size]
        if key.ndim == 3:
            key, value = key + shift[size : 2 * size], value + shift[2 * size :]
    q, k, v = (by_head(x, op.heads) if x.ndim == 3 else x for x in (query, key, value))
    if past_key is not None:
        k, v = ops.Concat(axis=2)(past_key, k), ops.Concat(axis=2)(past_value, v)
    mask = _additive_mask(op, q, k, padding, bias, 0 if past_key is None else past_key.shape[2])
    shown = AFTER_MASK if any(value.is_used for value in node.outputs[3:]) else None
    y, scores = attended(widened(q), widened(k), widened(v), mask, op.scale, shown=shown)
    results = [y, k, v, scores][: len(node.outputs)]
    return [None if result is None else converted(result, known_dtype(query.value)) for result in results]


def _unpacked(packed: Traced) -> list[Any]:
    """The inputs that lie side by side within each head."""
    batch, tokens, heads, _, size = packed.shape
    count = static_size(packed, 3, "the number of packed inputs")
    return [reshaped(packed[:, :, :, index], [batch, tokens, heads * size]) for index in range(count)]


TABLE: Table = {
    microsoft.Attention: attention,
    microsoft.QAttention: quantized_attention,
    microsoft.MultiHeadAttention: multi_head,
}
