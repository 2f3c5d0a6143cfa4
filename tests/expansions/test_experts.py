"""onnxruntime's mixtures of experts in ONNX's own operators, against its kernels."""

import numpy as np
import pytest

from ingest.codegen import CORE
from tests.support.expansions import assert_lowers, feeds_for
from tests.support.models import exported, parse
from tests.support.quantized import F16, F32, U8, codes, one_node, scales
from tests.support.registries import refused

EXPERTS, HIDDEN, INNER = 5, 32, 64
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"swiglu_limit": 0.5, "activation_alpha": 1.7, "activation_beta": 1.0}


def layer_shapes(attributes):
    return (EXPERTS, INNER * (2 if "swiglu_fusion" in attributes else 1), HIDDEN), (EXPERTS, HIDDEN, INNER)


def mixture(x="n", has_biases=True, **attributes):
    first, second = ((scales(*shape) - 0.05, scales(*shape[:2])) for shape in layer_shapes(attributes))
    layers = (*first, *second) if has_biases else (first[0], None, second[0])
    return one_node("ms.MoE", f"float[{x},{HIDDEN}]", f"float[n,{EXPERTS}]", *layers, **attributes)


def quantized(bits=4, block=0, has_zeros=False, router_weights=None, real=F32, **attributes):
    layers, zeros, kind = [], [], "float16" if real is F16 else "float"
    for *rows, columns in layer_shapes(attributes):
        *leading, count = (*rows, columns // block) if block else rows
        weight, scale = codes(U8, *rows, columns * bits // 8), scales(*leading, count, dtype=real) / 2**bits
        layers += [weight, scale, scales(*rows, dtype=real)]
        zeros.append(codes(U8, *leading, -(-count * bits // 8)) if has_zeros else None)
    attributes |= {"k": 2, "expert_weight_bits": bits} | ({"block_size": block} if block else {})
    inputs = f"{kind}[n,{HIDDEN}]", f"{kind}[n,{EXPERTS}]"
    return one_node("ms.QMoE", *inputs, *layers, *[None] * 3, *zeros, None, router_weights, **attributes)


MIXTURES = {
    "relu": mixture(has_biases=False),
    "a batch": mixture("1,n", k=2, activation_type="gelu", normalize_routing_weights=1),
    "all experts": mixture(k=EXPERTS, activation_type="silu"),
    "swiglu": mixture(k=2, **CLAMPED),
    "4 bits": quantized(activation_type="identity"),
    "8 bits with zero points": quantized(8, has_zeros=True, **SWIGLU),
    "4 bits with zero points": quantized(4, has_zeros=True, **SWIGLU),
    "blocks": quantized(4, 16, real=F16, **CLAMPED),
    "blocks with zero points": quantized(2, 16, has_zeros=True, **SWIGLU),
    "router weights": quantized(router_weights=f"float[n,{EXPERTS}]"),
    "normalised router weights": quantized(router_weights=f"float[n,{EXPERTS}]", normalize_routing_weights=1),
}


@pytest.mark.parametrize("form", MIXTURES)
def test_a_mixture(form):
    original = MIXTURES[form]
    feeds = feeds_for(original)
    feeds.append(feeds[0] | {"x1": np.zeros_like(feeds[0]["x1"])})  # every expert ties
    assert_lowers(original, feeds, standard=True)
    assert_lowers(original, feeds, to=CORE, opset=13)


@pytest.mark.parametrize(
    ("original", "reason"),
    [
        (mixture(use_sparse_mixer=1), "use_sparse_mixer"),
        (mixture(**SWIGLU | {"swiglu_fusion": 2}), "its activation"),
        (quantized(weights_prepacked=1), "not prepacked"),
    ],
)
def test_what_no_cpu_kernel_defines_is_refused(original, reason):
    with refused("unsupported", reason):
        exported(parse(original), standard=True)
