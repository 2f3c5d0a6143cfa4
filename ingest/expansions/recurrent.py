"""Expansions of the recurrent layers.

Where ONNX is silent they do as onnxruntime: a sequence of no steps ends in a state of zeros, and `clip`
spares the cell state of an LSTM.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, converted, like, repeated, reshaped, widened
from ingest.ir import DType, Node
from ingest.ops.base import Inexpressible
from ingest.tracing.numpy_api.arguments import is_at_least
from ingest.tracing.traced import Traced

_Layer: TypeAlias = ops.RNN | ops.GRU | ops.LSTM
_Activation: TypeAlias = Callable[[Any], Any]

_PLAIN: dict[str, _Activation] = {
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


def activation(name: str, *parameters: Iterator[float]) -> _Activation:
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


def _activations(op: _Layer, directions: int) -> list[list[_Activation]]:
    """Those of each direction."""
    usual = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}[op.op_type]
    names, count = op.activations or usual * directions, len(usual)
    if len(names) < count * directions:
        raise Inexpressible(f"it needs {count * directions} activations, not {len(names)}")
    alphas, betas = iter(op.activation_alpha or ()), iter(op.activation_beta or ())
    functions = [activation(name, alphas, betas) for name in names[: count * directions]]
    return [functions[start : start + count] for start in range(0, len(functions), count)]


def _split(x: Traced, count: int) -> Any:
    return ops.Split(axis=x.ndim - 1, num_outputs=count)(x)


class _Cell(NamedTuple):
    """One direction of a layer. Each method takes a step's projected input and the states to new states."""

    op: Any
    functions: list[_Activation]
    recurrence: Sequence[Traced]
    """The transposed R. It has two parts in a GRU that resets first."""
    extra: Sequence[Traced]
    """Any peepholes of an LSTM, or the bias of R in a GRU that resets last."""

    def gate(self, index: int, x: Traced) -> Any:
        limit = self.op.clip
        return self.functions[index](x if limit is None else ops.Clip()(x, -limit, limit))

    def rnn(self, x: Traced, h: Traced) -> list[Any]:
        return [self.gate(0, x + h @ self.recurrence[0])]

    def gru(self, x: Traced, h: Traced) -> list[Any]:
        x_update, x_reset, x_new = _split(x, 3)
        h_update, h_reset, *h_new = _split(sum(self.extra, h @ self.recurrence[0]), 4 - len(self.recurrence))
        update, reset = self.gate(0, x_update + h_update), self.gate(0, x_reset + h_reset)
        new = self.gate(1, x_new + (reset * h_new[0] if h_new else (reset * h) @ self.recurrence[1]))
        return [(1 - update) * new + update * h]

    def lstm(self, x: Traced, h: Traced, c: Traced) -> list[Any]:
        *gates, new = _split(x + h @ self.recurrence[0], 4)  # input, output and forget

        def opened(index: int, cell: Traced) -> Any:
            return self.gate(0, gates[index] + self.extra[index] * cell if self.extra else gates[index])

        admitted = opened(0, c)
        c = (1 - admitted if self.op.input_forget else opened(2, c)) * c + admitted * self.gate(1, new)
        return [opened(1, c) * self.functions[2](c), c]


def _prepared(
    op: _Layer, functions: list[_Activation], x: Traced, w: Traced, r: Traced, b: Any, peepholes: Any
) -> tuple[Any, Callable[..., list[Any]]]:
    """For one direction: the projection of all inputs at once, and the function of a step."""
    projected, recurrence = x @ w.T, [r.T]
    extra = [] if peepholes is None else _split(peepholes, 3)
    if b is not None:
        bias, of_r = _split(b, 2)
        if isinstance(op, ops.GRU) and op.linear_before_reset:
            projected, extra = projected + bias, [of_r]
        else:
            projected = projected + (bias + of_r)
    if isinstance(op, ops.GRU) and not op.linear_before_reset:
        recurrence = [r[: 2 * r.shape[1]].T, r[2 * r.shape[1] :].T]
    return projected, getattr(_Cell(op, functions, recurrence, extra), op.op_type.lower())


def _run(cell: Callable[..., list[Any]], x: Traced, lengths: Any, backward: bool, *states: Any) -> list[Any]:
    """Every hidden state, and the last states. Beyond a sequence's length they stay, and the output is 0."""
    count, zero = x.shape[0], like(x, 0)

    def step(trip: Any, *before: Traced) -> list[Any]:
        time = count - 1 - trip if backward else trip
        after = cell(x[time], *before)
        if lengths is None:
            return [*after, after[0]]
        is_inside = time < lengths
        return [*map(partial(ops.Where(), is_inside), after, before), ops.Where()(is_inside, after[0], zero)]

    *last, y = repeated(count, step, *states)
    y = reshaped(y, [count, *states[0].shape])
    if lengths is not None or not is_at_least(count, 1):
        last = [ops.Where()((count if lengths is None else lengths) > 0, state, zero) for state in last]
    return [y[::-1] if backward and not (isinstance(count, int) and count == 1) else y, *last]


def layer(node: Node, x: Traced, w: Traced, r: Traced, *optional: Any) -> Any:
    op = cast(_Layer, node.op)
    if op.layout:
        return _batch_first(node, x, w, r, *optional)
    matrices = [[widened(v[index]) for v in (w, r)] for index in range(1 + (op.direction == "bidirectional"))]
    return stepped(node, op, x, op.hidden_size or r.shape[2], matrices, optional)


def stepped(
    node: Node, op: _Layer, x: Traced, width: Any, matrices: Sequence[Sequence[Any]], optional: Sequence[Any]
) -> Any:
    """The layer step by step, from the W and R of each direction. An LSTM needs only `x @ w.T` of them."""
    b, lengths, h, c, peepholes = [*optional] + [None] * (5 - len(optional))
    if lengths is not None:
        lengths = converted(lengths, DType.INT64)[:, None]
    wide, directions = widened(x), []
    zeros = ops.Expand()(like(wide, 0), [x.shape[1], width])
    for index, functions in enumerate(_activations(op, len(matrices))):
        own: list[Any] = [v if v is None else widened(v[index]) for v in (b, peepholes, h, c)]
        *vectors, h_0, c_0 = own
        projected, cell = _prepared(op, functions, wide, *matrices[index], *vectors)
        states = [zeros if v is None else v for v in ((h_0, c_0) if isinstance(op, ops.LSTM) else (h_0,))]
        directions.append(_run(cell, projected, lengths, index == 1 or op.direction == "reverse", *states))
    results = zip(zip(*directions, strict=True), (1, 0, 0), node.outputs, strict=False)
    return [np.stack(parts, axis).astype(x.dtype, copy=False) for parts, axis, _ in results]


def _batch_first(node: Node, *inputs: Traced | None) -> Any:
    """The plain layer between Transposes."""
    swap, has_batch = ops.Transpose(perm=(1, 0, 2)), (0, 5, 6)  # X and the initial states
    turned = (swap(x) if x is not None and index in has_batch else x for index, x in enumerate(inputs))
    y, *states = cast(_Layer, node.op).replace(layout=0)(*turned, outputs=len(node.outputs))
    return [ops.Transpose(perm=(2, 0, 1, 3))(y), *map(swap, states)]


TABLE: Table = dict.fromkeys((ops.RNN, ops.GRU, ops.LSTM), layer)
