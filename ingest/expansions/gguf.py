"""The expansion of DequantizePacked, for GGUF's formats. Each field of a block is read through a table."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from ingest import ops
from ingest.expansions.packing import bit_fields, byte_table
from ingest.expansions.steps import Table, converted, reshaped
from ingest.ir import DType, Node
from ingest.ir.dtypes import Array
from ingest.ops.base import Inexpressible
from ingest.tracing.traced import Traced

_BYTE = np.arange(256)
_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])


class _Blocks(NamedTuple):
    """The bytes as int32, with a row for each block. Each method gives float32 with the same rows."""

    rows: Traced

    def read(self, table: Array, start: int, count: int = 1, run: int = 1) -> Any:
        """The table's entries for `count` bytes. Each `run` of bytes gives all its first ones first."""
        table, blocks = table.reshape(256, -1).astype(np.float32), self.rows.shape[0]
        runs = reshaped(self.rows[:, start : start + count], [blocks, count // run, run])
        entries = ops.Gather()(table, runs)
        return reshaped(entries.mT if run > 1 else entries, [blocks, count * table.shape[1]])

    def fields(self, bits: int, start: int, count: int, run: int = 1) -> Any:
        return self.read(bit_fields(bits), start, count, run)

    def signed(self, start: int, count: int) -> Any:
        return self.read(byte_table(DType.INT8), start, count)

    def half(self, start: int) -> Any:
        """A float16. Its high byte decides where it starts, and how much its low byte counts."""
        with np.errstate(invalid="ignore"):
            first, second = ((_BYTE * 256 + n).astype("u2").view("f2").astype("f4") for n in (0, 1))
            base, unit = self.read(first, start + 1), self.read(second - first, start + 1)
        low = self.fields(8, start, 1)
        return ops.Where()(low == 0, base, base + low * unit)  # an infinity has NaN as its unit


def _grouped(codes: Traced, scales: Traced, offsets: Traced | None = None) -> Any:
    """`scales * codes - offsets`, where each scale is for an equal share of a block's codes."""
    blocks, groups = scales.shape
    real = scales[..., None] * reshaped(codes, [blocks, groups, codes.shape[1] // groups])
    return real if offsets is None else real - offsets[..., None]


def _five_bits(b: _Blocks, start: int) -> Any:
    return b.fields(4, start + 4, 16, run=16) + 16 * b.fields(1, start, 4)


def _q2_k(b: _Blocks) -> Any:
    scales, offsets = b.read(_BYTE % 16, 0, 16), b.read(_BYTE // 16, 0, 16)
    return _grouped(b.fields(2, 16, 64, run=32), b.half(80) * scales, b.half(82) * offsets)


def _q3_k(b: _Blocks) -> Any:
    codes = b.fields(2, 32, 64, run=32) + 4 * b.fields(1, 0, 32, run=32) - 4
    scales = b.fields(4, 96, 8, run=8) + 16 * b.fields(2, 104, 4, run=4) - 32
    return _grouped(codes, b.half(108) * scales)


def _q4_k_or_q5_k(b: _Blocks, bits: int) -> Any:
    def six_bits(start: int, nibble: int) -> Any:
        """Eight numbers. The last four have their high bits above the first four."""
        later = b.read(bit_fields(4)[:, nibble], 12, 4) + b.read(_BYTE // 64 * 16, start, 4)
        return ops.Concat(axis=1)(b.read(_BYTE % 64, start, 4), later)

    codes = b.fields(4, 16 if bits == 4 else 48, 128, run=32)
    codes = codes if bits == 4 else codes + 16 * b.fields(1, 16, 32, run=32)
    return _grouped(codes, b.half(0) * six_bits(4, 0), b.half(2) * six_bits(8, 1))


def _q6_k(b: _Blocks) -> Any:
    codes = b.fields(4, 0, 128, run=64) + 16 * b.fields(2, 128, 64, run=32) - 32
    return _grouped(codes, b.half(208) * b.signed(192, 16))


def _iq4_xs(b: _Blocks) -> Any:
    scales = b.fields(4, 4, 4) + 16 * b.fields(2, 2, 2) - 32
    return _grouped(b.read(_NONLINEAR[bit_fields(4)], 8, 128, run=16), b.half(0) * scales)


def _tq1_0(b: _Blocks) -> Any:
    """A byte is a fraction of 256, whose first digits in base 3 are the codes."""
    digits = _BYTE[:, None] * 3 ** np.arange(5) % 256 * 3 // 256 - 1
    parts = b.read(digits, 0, 32, run=32), b.read(digits, 32, 16, run=16), b.read(digits[:, :4], 48, 4, run=4)
    return b.half(52) * ops.Concat(axis=1)(*parts)


def _float4(b: _Blocks, scales: Array, groups: int, run: int) -> Any:
    """Its scales are halved and its codes doubled, so that the largest exponent stays finite."""
    doubled = 2 * byte_table(DType.FLOAT4_E2M1FN).astype(np.float32)
    return _grouped(b.read(doubled, groups, groups * run, run), b.read(scales / 2, 0, groups))


def _nvfp4(b: _Blocks) -> Any:
    """A scale is a float8 with no sign and no NaN."""
    scales = np.tile(np.append(byte_table(DType.FLOAT8_E4M3FN)[:127].astype(np.float32), 480), 2)
    return _float4(b, np.where(_BYTE == 127, 0, scales), groups=4, run=8)


_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Any]]] = {
    "q1_0": (128, 18, lambda b: b.half(0) * (2 * b.fields(1, 2, 16) - 1)),
    "q2_0": (64, 18, lambda b: b.half(0) * (b.fields(2, 2, 16) - 1)),
    "q4_0": (32, 18, lambda b: b.half(0) * (b.fields(4, 2, 16, run=16) - 8)),
    "q4_1": (32, 20, lambda b: b.half(0) * b.fields(4, 4, 16, run=16) + b.half(2)),
    "q5_0": (32, 22, lambda b: b.half(0) * (_five_bits(b, 2) - 16)),
    "q5_1": (32, 24, lambda b: b.half(0) * _five_bits(b, 4) + b.half(2)),
    "q8_0": (32, 34, lambda b: b.half(0) * b.signed(2, 32)),
    "q8_1": (32, 36, lambda b: b.half(0) * b.signed(4, 32)),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, partial(_q4_k_or_q5_k, bits=4)),
    "q5_k": (256, 176, partial(_q4_k_or_q5_k, bits=5)),
    "q6_k": (256, 210, _q6_k),
    "iq4_nl": (32, 18, lambda b: b.half(0) * b.read(_NONLINEAR[bit_fields(4)], 2, 16, run=16)),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b: b.half(64) * (b.fields(2, 0, 64, run=32) - 1)),
    "mxfp4": (32, 17, lambda b: _float4(b, 2.0 ** (_BYTE - 127), groups=1, run=16)),
    "nvfp4": (64, 36, _nvfp4),
}
"""The elements and the bytes of a block, and its decoder."""


def dequantize_packed(node: Node, x: Traced) -> Any:
    op = cast(ops.DequantizePacked, node.op)
    family, _, name = op.format.partition(":")
    if family != "gguf" or name not in _FORMATS:
        raise Inexpressible(f"the format {op.format!r} cannot be written out")
    elements, size, decode = _FORMATS[name]
    if not (count := math.prod(op.shape)):
        return np.zeros(op.shape, op.output_dtype.numpy)
    rows = reshaped(converted(x, DType.INT32), [count // elements, size])
    return converted(reshaped(decode(_Blocks(rows)), op.shape), op.output_dtype)


TABLE: Table = {ops.DequantizePacked: dequantize_packed}
