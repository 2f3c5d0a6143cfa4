"""The contents of constant tensors, behind one interface wherever the bytes lie."""

from __future__ import annotations

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from blake3 import blake3
from numpy.typing import ArrayLike

from ingest.buffers import WINDOW_BYTES, Buffer
from ingest.ir.dtypes import Array, DType

INLINE_BYTES = 1024
"""A tensor of at most this many bytes stays in the graph; a larger one goes to the store."""
START_BYTES = 32
"""So much of a tensor's `head` is usually at hand with no read."""

_LENGTH = struct.Struct("<I")


class Origin(NamedTuple):
    """A tensor of the source file whose parameters a constant holds."""

    tensor: str | TensorData
    """Its `identity`, or the tensor itself if it has yet to be hashed."""
    size: int
    quantized: Literal["", "codes", "scaled"] = ""
    """For quantised codes, whether the constant still has them as they are, or times their scale."""


def small_identity(dtype: DType, content: bytes) -> str:
    """The `identity` of a tensor that is not stored."""
    return blake3(f"{dtype}\n".encode() + content).hexdigest()


class TensorData(ABC):
    """A constant tensor.

    Its bytes are those of ONNX's `raw_data`: little-endian, row-major, sub-byte elements packed.
    Strings are a 32-bit count and then a 32-bit length before each, which is zarr's `vlen-bytes`.
    """

    __slots__ = ("_digest", "dtype", "origins", "shape")

    def __init__(self, dtype: DType, shape: tuple[int, ...], digest: str | None = None) -> None:
        self.dtype = dtype
        self.shape = shape
        self._digest = digest
        self.origins: tuple[Origin, ...] | None = None
        """Set if a pass computed it, or if it repeats another tensor. Else it stands for itself."""

    @abstractmethod
    def chunks(self) -> Iterator[Buffer]:
        """The bytes in order. A chunk is valid only until the next one is asked for."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        if self.dtype is DType.STRING:
            return sum(map(len, self.chunks()))
        return (self.size * self.dtype.bits + 7) // 8

    @property
    def digest(self) -> str:
        """The BLAKE3 hash of dtype, shape and bytes, which names the tensor in a store."""
        if self._digest is None:
            hasher = self.hasher()
            for chunk in self.chunks():
                hasher.update(chunk)
            self._digest = hasher.hexdigest()
        return self._digest

    def hasher(self) -> blake3:
        """A hash that gives `digest` once it has been fed the bytes."""
        return blake3(f"{self.dtype}[{','.join(map(str, self.shape))}]\n".encode())

    @property
    def key(self) -> str:
        """Stands for the tensor in a document until its digest is known."""
        return self.digest

    @property
    def identity(self) -> str:
        """A hash of the contents that reshaping keeps."""
        return small_identity(self.dtype, self.tobytes()) if self.nbytes <= INLINE_BYTES else self.base.digest

    @property
    def known_identity(self) -> str:
        """`identity`, unless that would read a large tensor. Then it is the key of its base."""
        return self.identity if self.nbytes <= INLINE_BYTES else self.base._digest or self.base.key

    @property
    def base(self) -> TensorData:
        """The tensor that owns the bytes: this one, unless it is a view with a shape or dtype of its own."""
        return self

    def reshaped(self, shape: tuple[int, ...]) -> TensorData:
        """The same bytes under another shape, with no copy."""
        reshaped = self._reshaped(shape)
        if self.origins is not None:
            reshaped.origins = self.origins
        return reshaped

    def _reshaped(self, shape: tuple[int, ...]) -> TensorData:
        return self.base if shape == self.base.shape else _View(self.base, self.dtype, shape)

    def viewed(self, dtype: DType, shape: tuple[int, ...]) -> TensorData:
        """The same bytes as elements of another dtype, which must fill them. Only a few are ever copied."""
        if self.nbytes <= INLINE_BYTES:
            return MemoryData(dtype, shape, self.tobytes())
        return self.base.reshaped(shape) if dtype is self.base.dtype else _View(self.base, dtype, shape)

    def head(self, count: int) -> bytes:
        """The first bytes."""
        found = b""
        for chunk in self.chunks():
            if len(found := found + bytes(chunk[: count - len(found)])) == count:
                break
        return found

    def elements_at(self, indices: Sequence[int]) -> tuple[bytes, ...]:
        """The bytes of the elements at these flat indices, for a dtype of whole bytes."""
        width, start = self.dtype.bits // 8, 0
        found = dict.fromkeys(indices, b"")
        for chunk in self.chunks():
            for index in found:
                offset = index * width - start
                found[index] += bytes(chunk[max(offset, 0) : max(offset + width, 0)])
            start += len(chunk)
        return tuple(map(found.__getitem__, indices))

    def tobytes(self) -> bytes:
        return b"".join(bytes(chunk) for chunk in self.chunks())

    def numpy(self) -> Array:
        """The tensor as a read-only array. Strings are `str`, with surrogate escapes where not UTF-8."""
        return decode_array(self.tobytes(), self.dtype, self.shape)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)}>"


class MemoryData(TensorData):
    """A tensor whose bytes are in memory."""

    __slots__ = ("_bytes",)

    def __init__(self, dtype: DType, shape: tuple[int, ...], content: bytes) -> None:
        super().__init__(dtype, shape)
        self._bytes = content

    @classmethod
    def of(cls, values: ArrayLike, dtype: DType | None = None) -> MemoryData:
        array = np.asarray(values, dtype.numpy if dtype else None)
        dtype = DType.of(array.dtype)
        return cls(dtype, array.shape, encode_array(array, dtype))

    @property
    def nbytes(self) -> int:
        return len(self._bytes)

    def chunks(self) -> Iterator[Buffer]:
        whole = memoryview(self._bytes)
        return (whole[start : start + WINDOW_BYTES] for start in range(0, len(whole), WINDOW_BYTES))

    def head(self, count: int) -> bytes:
        return self._bytes[:count]

    def tobytes(self) -> bytes:
        return self._bytes

    def _reshaped(self, shape: tuple[int, ...]) -> TensorData:
        if len(self._bytes) <= INLINE_BYTES:
            return MemoryData(self.dtype, shape, self._bytes)
        return super()._reshaped(shape)


class _View(TensorData):
    """Another tensor's bytes under a shape and a dtype of its own."""

    __slots__ = ("_base",)

    def __init__(self, base: TensorData, dtype: DType, shape: tuple[int, ...]) -> None:
        super().__init__(dtype, shape)
        self._base = base

    @property
    def base(self) -> TensorData:
        return self._base

    def reshaped(self, shape: tuple[int, ...]) -> TensorData:
        if self.dtype is self._base.dtype:
            return super().reshaped(shape)
        return _View(self._base, self.dtype, shape)

    def chunks(self) -> Iterator[Buffer]:
        return self._base.chunks()

    def head(self, count: int) -> bytes:
        return self._base.head(count)

    def elements_at(self, indices: Sequence[int]) -> tuple[bytes, ...]:
        return (
            self._base.elements_at(indices)
            if self.dtype is self._base.dtype
            else super().elements_at(indices)
        )

    def numpy(self) -> Array:
        return self._base.numpy().reshape(self.shape) if self.dtype is self._base.dtype else super().numpy()


class SparseData(msgspec.Struct, frozen=True):
    """A sparse tensor as an attribute holds it. Sparse constants become dense."""

    values: TensorData
    indices: TensorData
    shape: tuple[int, ...]


def to_text(raw: bytes) -> str:
    """A model's bytes as text that `to_bytes` turns back exactly."""
    return raw.decode("utf-8", "surrogateescape")


def to_bytes(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode("utf-8", "surrogateescape")


def encode_count(count: int) -> bytes:
    """What comes before the strings of a tensor."""
    return _LENGTH.pack(count)


def encode_strings(strings: Iterable[bytes]) -> bytes:
    return b"".join(_LENGTH.pack(len(string)) + string for string in strings)


def decode_strings(content: Buffer) -> Iterator[bytes]:
    position = _LENGTH.size
    while position < len(content):
        start = position + _LENGTH.size
        position = start + _LENGTH.unpack_from(content, position)[0]
        yield bytes(content[start:position])


def pack_bits(codes: Array, bits: int) -> bytes:
    """The low `bits` of each byte of `codes`, packed from the lowest bit up."""
    spread = np.unpackbits(codes.reshape(-1, 1).view(np.uint8), axis=1, count=bits, bitorder="little")
    return np.packbits(spread, bitorder="little").tobytes()


def encode_array(array: Array, dtype: DType) -> bytes:
    if dtype is DType.STRING:
        return encode_count(array.size) + encode_strings(map(to_bytes, array.ravel().tolist()))
    if dtype.bits < 8:
        return pack_bits(np.ascontiguousarray(array), dtype.bits)
    return array.astype(dtype.numpy, copy=False).tobytes()


def decode_array(content: Buffer, dtype: DType, shape: tuple[int, ...]) -> Array:
    """A read-only array over `content`. Only strings and sub-byte types are copied."""
    array: Array
    if dtype is DType.STRING:
        array = np.array([to_text(string) for string in decode_strings(content)], object)
    elif dtype.bits < 8:
        count = math.prod(shape) * dtype.bits
        spread = np.unpackbits(np.frombuffer(content, np.uint8), count=count, bitorder="little")
        array = np.packbits(spread.reshape(-1, dtype.bits), axis=1, bitorder="little").view(dtype.numpy)
    else:
        array = np.frombuffer(content, dtype.numpy)
    array.flags.writeable = False
    return array.reshape(shape)
