"""Attention and position embeddings."""

from typing import Any, Literal

from ingest.ir import Dim, DType, Graph, Shape
from ingest.ops.base import InvalidNode, Op, SameDtype, Tensor
from ingest.ops.rules import require, require_rank, same_dim, shaped, unknown_shape

__all__ = ["Attention", "FlexAttention", "LinearAttention", "RotaryEmbedding"]


def by_head(x: Tensor, name: str, heads: int | None) -> Shape:
    """Batch, heads, sequence and head size, of an input that has them apart or its heads side by side."""
    require_rank(x, name, 3, 4)
    if x.dims is None or x.rank == 4:
        return x.dims or unknown_shape(4)
    if heads is None or heads <= 0:
        raise InvalidNode(f"{name} has rank 3, which needs a positive number of heads")
    batch, sequence, hidden = x.dims
    require(not isinstance(hidden, int) or hidden % heads == 0, f"{name} does not split into {heads} heads")
    return batch, heads, sequence, hidden // heads


class Attention(Op):
    scale: float | None = None
    is_causal: bool = False
    q_num_heads: int | None = None
    kv_num_heads: int | None = None
    softcap: float = 0.0
    softmax_precision: DType | None = None
    qk_matmul_output_mode: int = 0
    left_window_size: int = -1
    right_window_size: int = -1

    def infer(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        past_key: Tensor | None = None,
        past_value: Tensor | None = None,
        nonpad_kv_seqlen: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        batch, heads, queries, q_size = by_head(q, "Q", self.q_num_heads)
        k_batch, kv_heads, keys, k_size = by_head(k, "K", self.kv_num_heads)
        v_size = by_head(v, "V", self.kv_num_heads)[3]
        k_size = same_dim(q_size, k_size, "the head sizes of Q and K")
        if past_key is not None:
            keys += shaped(past_key, "past_key", 4)[2]
        shapes = {3: (batch, queries, heads * v_size), 4: (batch, heads, queries, v_size)}
        return (
            q.with_shape(None if q.dims is None else shapes[q.rank]),
            k.with_shape((k_batch, kv_heads, keys, k_size)),
            v.with_shape((k_batch, kv_heads, keys, v_size)),
            q.with_shape((batch, heads, queries, keys)),
        )

    def macs(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Dim:
        _, keys, values, scores = self.infer(q, k, v, *rest)
        return scores.count * (keys.shape[3] + values.shape[3])


class FlexAttention(Op):
    domain = "ai.onnx.preview"
    pure = False  # its subgraphs may draw random numbers

    scale: float | None = None
    softmax_precision: DType | None = None
    score_mod: Graph | None = None
    prob_mod: Graph | None = None

    def infer(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return q.with_shape((*shaped(q, "Q", 4)[:3], shaped(v, "V", 4)[3]))

    def macs(self, q: Tensor, k: Tensor, v: Tensor) -> Dim:
        return Attention().macs(q, k, v)


class LinearAttention(Op):
    q_num_heads: int
    kv_num_heads: int
    v_num_heads: int = 0
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta"
    scale: float = 0.0
    chunk_size: int = 64

    def infer(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        past_state: Tensor | None = None,
        decay: Tensor | None = None,
        beta: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        def split(x: Tensor, name: str, heads: int) -> Shape:
            return by_head(x.with_shape(shaped(x, name, 3)), name, heads)

        batch, _, steps, q_size = split(query, "query", self.q_num_heads)
        k_size = same_dim(q_size, split(key, "key", self.kv_num_heads)[3], "the head sizes of query and key")
        _, heads, _, v_size = split(value, "value", self.v_num_heads or self.kv_num_heads)
        state = past_state or query
        return (
            query.with_shape((batch, steps, (self.v_num_heads or self.q_num_heads) * v_size)),
            state.with_shape((batch, heads, k_size, v_size)),
            state.with_shape((batch, steps, heads, k_size, v_size)),
        )

    def macs(self, *inputs: Any) -> Dim:
        """Each step writes the state, having read it first under a delta rule, and then reads its output."""
        output, state, states = self.infer(*inputs)
        return states.count * (2 if "delta" in self.update_rule else 1) + output.count * state.shape[2]


class RotaryEmbedding(SameDtype):
    interleaved: bool = False
    num_heads: int | None = None
    rotary_embedding_dim: int = 0

    def infer(
        self, x: Tensor, cos_cache: Tensor, sin_cache: Tensor, position_ids: Tensor | None = None
    ) -> Tensor:
        require_rank(x, "X", 3, 4)
        return x
