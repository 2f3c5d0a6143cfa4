"""Expansions of the recurrent layers.

Where ONNX is silent they do as onnxruntime: a sequence of no steps ends in a state of zeros, and `clip`
spares the cell state of an LSTM.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from ingest import ops
from ingest.expansions.named_activations import Activation, activation
from ingest.expansions.steps import Table, converted, like, repeated, reshaped, widened, with_rank
from ingest.ir import DType, Node
from ingest.ops.base import Inexpressible
from ingest.tracing.numpy_api.arguments import is_at_least
from ingest.tracing.traced import Traced

_Layer: TypeAlias = ops.RNN | ops.GRU | ops.LSTM
_Cell: TypeAlias = Callable[..., list[Any]]
"""Takes a step's projected input and the states to the next states. The hidden state is the first."""


def _activations(op: _Layer, directions: int) -> list[list[Activation]]:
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


def _parts(vectors: Traced | None, direction: int, count: int) -> Any:
    """The `count` parts of one direction's row of an optional input."""
    return () if vectors is None else _split(widened(with_rank(vectors, 2)[direction]), count)


class _Direction(NamedTuple):
    """The parameters of one direction of a layer.

    `rnn`, `gru` and `lstm` give the projection of all inputs and the cell, so that the Loop does little.
    """

    op: Any
    functions: list[Activation]
    w: Traced
    r: Traced
    biases: Sequence[Traced]
    """That of W and that of R, if there are any."""
    peepholes: Sequence[Traced]

    def gate(self, index: int, x: Traced) -> Any:
        limit = self.op.clip
        return self.functions[index](x if limit is None else ops.Clip()(x, -limit, limit))

    def projected(self, inputs: Traced, biases: Sequence[Traced]) -> Any:
        product = inputs @ self.w.T
        return product + reduce(operator.add, biases) if biases else product

    def rnn(self, inputs: Traced) -> tuple[Any, _Cell]:
        r = self.r.T
        return self.projected(inputs, self.biases), lambda x, h: [self.gate(0, x + h @ r)]

    def gru(self, inputs: Traced) -> tuple[Any, _Cell]:
        resets_last, width = self.op.linear_before_reset, self.r.shape[1]
        r, r_gates, r_new = self.r.T, self.r[: 2 * width].T, self.r[2 * width :].T

        def cell(x: Traced, h: Traced) -> list[Any]:
            x_update, x_reset, x_new = _split(x, 3)
            if resets_last:
                h_update, h_reset, h_new = _split(h @ r + self.biases[1] if self.biases else h @ r, 3)
            else:
                h_update, h_reset = _split(h @ r_gates, 2)
            update, reset = self.gate(0, x_update + h_update), self.gate(0, x_reset + h_reset)
            new = self.gate(1, x_new + (reset * h_new if resets_last else (reset * h) @ r_new))
            return [(1 - update) * new + update * h]

        return self.projected(inputs, self.biases[:1] if resets_last else self.biases), cell

    def lstm(self, inputs: Traced) -> tuple[Any, _Cell]:
        r = self.r.T

        def cell(x: Traced, h: Traced, c: Traced) -> list[Any]:
            *gates, new = _split(x + h @ r, 4)

            def gate(index: int, state: Traced) -> Any:
                total = gates[index] + self.peepholes[index] * state if self.peepholes else gates[index]
                return self.gate(0, total)

            input_gate = gate(0, c)
            forget_gate = 1 - input_gate if self.op.input_forget else gate(2, c)
            c = forget_gate * c + input_gate * self.gate(1, new)
            return [gate(1, c) * self.functions[2](c), c]

        return self.projected(inputs, self.biases), cell


def _run(cell: _Cell, x: Traced, lengths: Any, backward: bool, *states: Any) -> list[Any]:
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
    w, r = with_rank(w, 3), with_rank(r, 3)
    directions = range(2 if op.direction == "bidirectional" else 1)
    matrices = [(widened(w[index]), widened(r[index])) for index in directions]
    return stepped(node, op, x, op.hidden_size or r.shape[2], matrices, optional)


def stepped(
    node: Node, op: _Layer, x: Traced, width: Any, matrices: Sequence[Sequence[Any]], optional: Sequence[Any]
) -> Any:
    """The layer step by step, from the W and R of each direction. An LSTM needs only `x @ w.T` of them."""
    b, lengths, h, c, peepholes = [*optional] + [None] * (5 - len(optional))
    if lengths is not None:
        lengths = converted(with_rank(lengths, 1), DType.INT64)[:, None]
    wide, runs = widened(with_rank(x, 3)), []
    zeros = ops.Expand()(like(wide, 0), [wide.shape[1], width])
    for index, functions in enumerate(_activations(op, len(matrices))):
        (w, r), parts = matrices[index], (_parts(b, index, 2), _parts(peepholes, index, 3))
        projected, cell = getattr(_Direction(op, functions, w, r, *parts), op.op_type.lower())(wide)
        initial = (h, c) if isinstance(op, ops.LSTM) else (h,)
        states = (zeros if state is None else widened(with_rank(state, 3)[index]) for state in initial)
        runs.append(_run(cell, projected, lengths, index == 1 or op.direction == "reverse", *states))
    ys, *last_states = zip(*runs, strict=True)
    results: list[Any] = [np.stack(ys, 1), *map(np.stack, last_states)]
    return [converted(result, x.value.dtype) for result in results[: len(node.outputs)]]


def _batch_first(node: Node, *inputs: Traced | None) -> Any:
    """The plain layer between Transposes."""
    swap, has_batch = ops.Transpose(perm=(1, 0, 2)), (0, 5, 6)  # X and the initial states
    turned = (swap(x) if x is not None and index in has_batch else x for index, x in enumerate(inputs))
    y, *states = cast(_Layer, node.op).replace(layout=0)(*turned, outputs=len(node.outputs))
    return [ops.Transpose(perm=(2, 0, 1, 3))(y), *map(swap, states)]


TABLE: Table = dict.fromkeys((ops.RNN, ops.GRU, ops.LSTM), layer)
