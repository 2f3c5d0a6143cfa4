"""onnxruntime's forms of attention."""

from typing import Any

from ingest.ir import Dim, DType, dims
from ingest.ops.attention import by_head
from ingest.ops.base import Tensor
from ingest.ops.microsoft.base import Contrib
from ingest.ops.operands import given_size
from ingest.ops.rules import require, require_rank, shaped, unknown_shape

__all__ = [
    "Attention",
    "GroupQueryAttention",
    "MultiHeadAttention",
    "QAttention",
    "RelativePositionBias",
    "RotaryEmbedding",
]


class _Heads(Contrib):
    num_heads: int
    scale: float | None = None

    @property
    def heads(self) -> int:
        require(self.num_heads > 0, "num_heads must be positive")
        return self.num_heads


class Attention(_Heads):
    qkv_hidden_sizes: tuple[int, ...] | None = None
    unidirectional: bool = False
    mask_filter_value: float | None = None
    do_rotary: bool | None = None
    rotary_embedding_dim: int | None = None
    past_present_share_buffer: bool | None = None

    def infer(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None = None,
        mask_index: Tensor | None = None,
        past: Tensor | None = None,
        attention_bias: Tensor | None = None,
        past_sequence_length: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        batch, sequence, _ = shaped(x, "the input", 3)
        given = self.qkv_hidden_sizes
        require(not given or (len(given) == 3 and min(given) >= 0), "qkv_hidden_sizes must be 3 sizes")
        _, keys, values = given or (shaped(weights, "weights", 2)[1] // 3,) * 3
        total = 0 if past is None else shaped(past, "past", 5)[3]
        if past is None or not self.past_present_share_buffer:
            total += sequence
        present = (2, batch, self.heads, total, keys // self.heads)
        return x.with_shape((batch, sequence, values)), x.with_shape(present)

    def macs(self, x: Tensor, weights: Tensor, *rest: Any) -> Dim | None:
        output, present = self.infer(x, weights, *rest)
        if self.past_present_share_buffer:  # an input then says how much of it is in use
            return None
        _, batch, heads, total, size = present.shape
        tokens = batch * output.shape[1]
        return tokens * (weights.count + total * (heads * size + output.shape[2]))


class QAttention(_Heads):
    unidirectional: bool = False
    mask_filter_value: float | None = None
    do_rotary: bool | None = None
    past_present_share_buffer: bool | None = None

    def infer(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        input_scale: Tensor,
        weight_scale: Tensor,
        mask_index: Tensor | None = None,
        input_zero_point: Tensor | None = None,
        weight_zero_point: Tensor | None = None,
        past: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        plain = Attention(num_heads=self.num_heads, past_present_share_buffer=self.past_present_share_buffer)
        return plain.infer(x.with_dtype(bias.dtype), weight, past=past)

    def macs(self, x: Tensor, weight: Tensor, *rest: Any) -> Dim | None:
        plain = Attention(num_heads=self.num_heads, past_present_share_buffer=self.past_present_share_buffer)
        return plain.macs(x, weight, None, None, rest[-1])


class MultiHeadAttention(_Heads):
    unidirectional: bool = False
    mask_filter_value: float | None = None

    def infer(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        bias: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        past_key: Tensor | None = None,
        past_value: Tensor | None = None,
        past_sequence_length: Tensor | None = None,
        cache_indirection: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        require_rank(query, "query", 3, 5)
        shape = query.dims or unknown_shape(5)
        batch, sequence = shape[:2]
        size = shape[4] if len(shape) == 5 else shape[2] // self.heads
        total: Dim = dims.unknown()
        v_size = size
        if value is not None:
            _, _, keys, v_size = by_head(value, "value", self.heads)
            if past_key is None:
                total = keys
            elif past_sequence_length is None and value.dims is not None and value.rank == 3:
                total = keys + shaped(past_key, "past_key", 4)[2]
        return (
            query.with_shape((batch, sequence, self.heads * v_size)),
            query.with_shape((batch, self.heads, total, size)),
            query.with_shape((batch, self.heads, total, v_size)),
            Tensor(DType.UNDEFINED, (batch, self.heads, sequence, total)),  # the schema leaves its dtype free
        )

    def macs(self, query: Tensor, key: Tensor | None, value: Tensor | None, *rest: Any) -> Dim:
        _, keys, values, scores = self.infer(query, key, value, *rest)
        is_packed = value is None and rest[3] is None  # into the query or the key, and there is no past
        total = (key or query).shape[1] if is_packed else scores.shape[3]
        return dims.product(scores.shape[:3]) * total * (keys.shape[3] + values.shape[3])


class GroupQueryAttention(_Heads):
    kv_num_heads: int
    causal: bool = True
    softcap: float | None = None
    smooth_softmax: int = -1
    local_window_size: int = -1
    sliding_window_cache: bool = False
    do_rotary: bool | None = None
    rotary_interleaved: bool | None = None
    qk_output: int = 0
    qk_norm_epsilon: float = 1e-6
    q_norm_epsilon: float | None = None
    k_norm_epsilon: float | None = None
    kv_cache_bit_width: int | None = None
    k_quant_type: str = "NONE"
    v_quant_type: str = "NONE"

    def infer(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        past_key: Tensor | None,
        past_value: Tensor | None,
        seqlens_k: Tensor,
        total_sequence_length: Tensor,
        cos_cache: Tensor | None = None,
        sin_cache: Tensor | None = None,
        position_ids: Tensor | None = None,
        attention_bias: Tensor | None = None,
        head_sink: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        q_norm_weight: Tensor | None = None,
        k_norm_weight: Tensor | None = None,
        query_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        require(self.kv_num_heads > 0, "kv_num_heads must be positive")
        batch, sequence, hidden = shaped(query, "query", 3)
        size = hidden // (self.heads + (2 * self.kv_num_heads if key is None else 0))
        total = given_size(total_sequence_length, "total_sequence_length")
        if query_seqlens is not None:
            total = dims.unknown()  # the input is then only a bound

        def present(past: Tensor | None) -> Tensor:
            if past is None:
                quantized = (self.k_quant_type, self.v_quant_type) != ("NONE", "NONE")
                dtype, last = (DType.UNDEFINED, dims.unknown()) if quantized else (query.dtype, size)
                return Tensor(dtype, (batch, self.kv_num_heads, total, last))
            # A cache that has room, or that slides, keeps its length.
            _, _, held, last = shaped(past, "a cache", 4)
            length = held if self.sliding_window_cache else dims.maximum(held, total)
            return past.with_shape((batch, self.kv_num_heads, length, last))

        return (
            query.with_shape((batch, sequence, self.heads * size if key is None else hidden)),
            present(past_key),
            present(past_value),
            query.with_shape((batch, self.heads, sequence, total)),
        )

    def macs(self, *inputs: Any) -> Dim:
        output, _, _, scores = self.infer(*inputs)
        return 2 * output.count * scores.shape[3]


class RelativePositionBias(Contrib):
    max_distance: int
    is_bidirectional: bool = False

    def infer(self, bias_table: Tensor, query_length: Tensor, key_length: Tensor) -> Tensor:
        lengths = given_size(query_length, "query_length"), given_size(key_length, "key_length")
        return bias_table.with_shape((1, shaped(bias_table, "bias_table", 2)[1], *lengths))


class RotaryEmbedding(Contrib):
    num_heads: int | None = None
    rotary_embedding_dim: int | None = None
    interleaved: bool | None = None
    is_packed_batching: bool | None = None
    scale: float | None = None

    def infer(self, x: Tensor, position_ids: Tensor, cos_cache: Tensor, sin_cache: Tensor) -> Tensor:
        return x
