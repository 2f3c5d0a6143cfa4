"""Recurrent layers."""

from collections.abc import Sequence
from typing import Any, Literal

from ingest.ir import Dim, Value
from ingest.ops.base import Draft, Op, Tensor
from ingest.ops.rules import require, same_dim, shaped

__all__ = ["GRU", "LSTM", "RNN"]


class Recurrent(Op):
    hidden_size: int | None = None
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    activations: tuple[str, ...] | None = None
    activation_alpha: tuple[float, ...] | None = None
    activation_beta: tuple[float, ...] | None = None
    clip: float | None = None

    def outputs(
        self, x: Tensor, width: Dim, initial_h: Tensor | None, batch_first: bool
    ) -> tuple[Tensor, Tensor]:
        """The whole sequence and a last state. `width` is the hidden size by the weights."""
        require(self.hidden_size is None or self.hidden_size > 0, "hidden_size must be positive")
        hidden = same_dim(self.hidden_size or width, width, "hidden_size and the width of R")
        directions = 2 if self.direction == "bidirectional" else 1
        steps, batch, _ = shaped(x, "X", 3)
        if batch_first:
            steps, batch = batch, steps
        if initial_h is not None:
            held = shaped(initial_h, "initial_h", 3)[0 if batch_first else 1]
            batch = same_dim(batch, held, "the batch sizes of X and initial_h")
        if batch_first:
            return x.with_shape((batch, steps, directions, hidden)), x.with_shape((batch, directions, hidden))
        return x.with_shape((steps, directions, batch, hidden)), x.with_shape((directions, batch, hidden))

    def macs(self, x: Tensor, w: Tensor, r: Tensor, *rest: Any) -> Dim:
        return x.shape[0] * x.shape[1] * (w.count + r.count)


class _Layer(Recurrent):
    layout: Literal[0, 1] = 0

    def infer(
        self,
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        sequence_lens: Tensor | None = None,
        initial_h: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        same_dim(shaped(x, "X", 3)[2], shaped(w, "W", 3)[2], "the input sizes of X and W")
        return self.outputs(x, shaped(r, "R", 3)[2], initial_h, self.layout == 1)

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        node.attributes.pop("output_sequence", None)
        if node.attributes.get("direction") == "foward":  # the default of the first GRU
            del node.attributes["direction"]
        return None


class RNN(_Layer):
    activations: tuple[str, ...] = ("Tanh", "Tanh")


class GRU(_Layer):
    linear_before_reset: bool = False


class LSTM(_Layer):
    input_forget: bool = False

    def infer(
        self,
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        sequence_lens: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        p: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        sequence, state = super().infer(x, w, r, b, sequence_lens, initial_h)
        return sequence, state, state
