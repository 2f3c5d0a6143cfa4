"""Expansions of onnxruntime's mixtures of experts, as its CPU kernels compute them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np

from ingest import ops
from ingest.expansions.quantization import dequantized, floats
from ingest.expansions.steps import Table, converted, like, repeated, reshaped
from ingest.expansions.transformers import static_size
from ingest.ir import Node
from ingest.ops import microsoft
from ingest.ops.base import Inexpressible
from ingest.tracing.traced import Traced

_Mixture: TypeAlias = microsoft.MoE | microsoft.QMoE
_Layer: TypeAlias = tuple[Callable[[Traced], Any], Traced | None]
"""A function from an expert's number to its weight in float32, and the biases of all experts."""

_INTERLEAVED = 1  # a value of `swiglu_fusion`


def _filled(inputs: tuple[Any, ...], count: int) -> list[Any]:
    """The first `count` inputs, with None for trailing ones that are left out."""
    return [*inputs, *[None] * count][:count]


def mixture(node: Node, x: Traced, logits: Traced, *others: Any) -> Any:
    op = cast(microsoft.MoE, node.op)
    w1, b1, w2, b2, w3 = _filled(others, 5)
    if w1 is None or w2 is None or w3 is not None:
        raise Inexpressible("its experts must have two layers")
    chosen = _chosen(op, logits)
    shares = _of_chosen(ops.Softmax()(floats(logits)), chosen, op.normalize_routing_weights)
    return _mixed(op, x, chosen, shares, (lambda at: floats(w1[at]), b1), (lambda at: floats(w2[at]), b2))


def quantized_mixture(node: Node, x: Traced, logits: Traced, *others: Any) -> Any:
    """Without `router_weights`, the CPU kernel normalises the shares whatever the attribute says."""
    op = cast(microsoft.QMoE, node.op)
    w1, scale1, b1, w2, scale2, b2, w3, _, _, zero1, zero2, _, router_weights = _filled(others, 13)
    if w1 is None or w2 is None or w3 is not None:
        raise Inexpressible("its experts must have two layers")
    if op.quant_type != "int" or op.weights_prepacked == 1 or scale1 is None or scale2 is None:
        raise Inexpressible("its weights must be integers with scales, and not prepacked")
    chosen = _chosen(op, logits)
    if router_weights is None:
        shares = ops.Softmax()(_of_chosen(floats(logits), chosen, normalize=False))
    else:
        shares = _of_chosen(floats(router_weights), chosen, op.normalize_routing_weights)
        shares = ops.Relu()(shares)  # the kernel skips an expert whose share is negative
    first = partial(_weight, op.fc1_expert_weight_bits or op.expert_weight_bits, w1, scale1, zero1)
    second = partial(_weight, op.fc2_expert_weight_bits or op.expert_weight_bits, w2, scale2, zero2)
    return _mixed(op, x, chosen, shares, (first, b1), (second, b2))


def _weight(bits: int, packed: Traced, scales: Traced, zero: Traced | None, expert: Traced) -> Any:
    """One expert's matrix. It has a scale for each row, or for each block of a row."""
    unpack, columns = ops.Unpack(bits=bits), static_size(packed, 2, "the shape of its weights") * 8 // bits
    count = static_size(scales, -1, "the shape of its scales")
    codes = floats(unpack(packed[expert], columns))
    if zero is None:
        codes = codes - (1 << bits - 1)
    else:
        zero = unpack(zero[expert], count)
    axis, block = (1, columns // count) if scales.ndim == 3 else (0, 0)
    return dequantized(axis, block, codes, scales[expert], zero)


def _chosen(op: _Mixture, logits: Traced) -> Any:
    """Each token's `k` experts. Of equal logits the kernels take the last, and TopK the first."""
    if op.use_sparse_mixer:
        raise Inexpressible("no CPU kernel defines `use_sparse_mixer`")
    return logits.shape[1] - 1 - ops.TopK()(floats(logits)[:, ::-1], [op.k])[1]


def _of_chosen(scores: Traced, chosen: Traced, normalize: bool) -> Any:
    picked = ops.GatherElements(axis=1)(scores, chosen)
    if not normalize:
        return picked
    total = ops.ReduceSum()(picked, [1])
    return ops.Where()(total == 0, total, picked / total)


def _mixed(op: _Mixture, x: Traced, chosen: Traced, shares: Traced, first: _Layer, second: _Layer) -> Any:
    """A Loop over the experts that have tokens, so that it reads no other and computes only those tokens."""
    rows = reshaped(floats(x), [math.prod(x.shape[:-1]), x.shape[-1]])
    busy = ops.Unique()(chosen)

    def step(trip: Traced, total: Traced) -> list[Any]:
        expert = busy[trip]
        places = ops.NonZero()(chosen == expert)
        tokens, share = places[0], ops.GatherND()(shares, places.T)
        y = _applied(second, expert, _activated(op, _applied(first, expert, rows[tokens])))
        return [ops.ScatterND()(total, tokens[:, None], total[tokens] + y * share[:, None])]

    (total,) = repeated(busy.shape[0], step, np.zeros_like(rows))
    return converted(reshaped(total, x.shape), x.value.dtype)


def _applied(layer: _Layer, expert: Traced, x: Traced) -> Any:
    weight, biases = layer
    return ops.Gemm(transB=True)(x, weight(expert), None if biases is None else floats(biases[expert]))


def _activated(op: _Mixture, x: Traced) -> Any:
    match op.activation_type:
        case "identity":
            return x
        case "relu":
            return ops.Relu()(x)
        case "gelu":
            return ops.Gelu(approximate="tanh")(x)
        case "silu":
            return x * ops.Sigmoid()(x)
        case "swiglu" if op.swiglu_fusion == _INTERLEAVED and not op.swiglu_limit_after_activation:
            gate, linear = x[:, 0::2], x[:, 1::2]
            if (limit := op.swiglu_limit) is not None:
                gate, linear = np.minimum(gate, limit), ops.Clip()(linear, like(x, -limit), like(x, limit))
            return gate * ops.Sigmoid()(gate * op.activation_alpha) * (linear + op.activation_beta)
    raise Inexpressible("no CPU kernel defines its activation")


TABLE: Table = {microsoft.MoE: mixture, microsoft.QMoE: quantized_mixture}
