"""The activations that recurrent layers and fused operators name in an attribute."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

from ingest import ops
from ingest.ops.base import Inexpressible

Activation: TypeAlias = Callable[[Any], Any]

_PLAIN: dict[str, Activation] = {
    op.op_type.lower(): op for op in (ops.Relu(), ops.Tanh(), ops.Sigmoid(), ops.Softsign(), ops.Softplus())
}
_PARAMETRIC: dict[str, tuple[Callable[..., Any], tuple[float | None, ...]]] = {
    "leakyrelu": (lambda alpha, x: ops.LeakyRelu(alpha=alpha)(x), (0.01,)),
    "elu": (lambda alpha, x: ops.Elu(alpha=alpha)(x), (1.0,)),
    "hardsigmoid": (lambda alpha, beta, x: ops.HardSigmoid(alpha=alpha, beta=beta)(x), (0.2, 0.5)),
    "thresholdedrelu": (lambda alpha, x: ops.ThresholdedRelu(alpha=alpha)(x), (None,)),
    "affine": (lambda alpha, beta, x: x * alpha + beta, (None, None)),
    "scaledtanh": (lambda alpha, beta, x: ops.Tanh()(x * beta) * alpha, (None, None)),
    "selu": (lambda alpha, gamma, x: ops.Selu(alpha=alpha, gamma=gamma)(x), (None, None)),
}
"""Each with the defaults of its parameters. None stands where ONNX and onnxruntime share no default."""


def activation(name: str, *parameters: Iterator[float]) -> Activation:
    """The function that an attribute names. It takes its alpha and any beta from the two iterators."""
    if (key := name.lower()) in _PLAIN:
        return _PLAIN[key]
    if key not in _PARAMETRIC:
        raise Inexpressible(f"the activation {name!r} is unknown")
    function, defaults = _PARAMETRIC[key]
    taken = [*map(next, parameters, defaults)]
    if None in taken:
        raise Inexpressible(f"the activation {name!r} lacks its parameters")
    return partial(function, *taken)
