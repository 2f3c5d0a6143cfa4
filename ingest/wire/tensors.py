"""Tensors in every encoding that ONNX has, as `TensorData`."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from ingest.buffers import WINDOW_BYTES, Buffer
from ingest.errors import Code, IngestError
from ingest.ir import DType, MemoryData, TensorData
from ingest.ir.data import encode_count, encode_strings, pack_bits
from ingest.options import Limits
from ingest.wire.external import DataFiles
from ingest.wire.files import SourceFile
from ingest.wire.framing import VARINT, field_header
from ingest.wire.proto import TensorProto, text
from ingest.wire.scanner import RAW_DATA, STRING_DATA, TYPED_DATA, Payload, Piece
from ingest.wire.sniff import malformed

_FLOAT_DATA, _INT32_DATA, _INT64_DATA, _DOUBLE_DATA, _UINT64_DATA = 4, 5, 7, 10, 11
_FIELDS = {
    DType.FLOAT32: _FLOAT_DATA,
    DType.COMPLEX64: _FLOAT_DATA,
    DType.FLOAT64: _DOUBLE_DATA,
    DType.COMPLEX128: _DOUBLE_DATA,
    DType.INT64: _INT64_DATA,
    DType.UINT32: _UINT64_DATA,
    DType.UINT64: _UINT64_DATA,
    DType.STRING: STRING_DATA,
}
_ENTRIES = {
    _FLOAT_DATA: ("float_data", np.float32),
    _INT32_DATA: ("int32_data", np.int32),
    _INT64_DATA: ("int64_data", np.int64),
    _DOUBLE_DATA: ("double_data", np.float64),
    _UINT64_DATA: ("uint64_data", np.uint64),
}
_DECODE_BYTES = 1 << 20  # a varint can grow eightfold
_DTYPES = {int(dtype): dtype for dtype in DType if dtype}
# One graph may hold tensors of several models, even from other processes, so each key is unique.
_SALT, _serials = os.urandom(8).hex(), itertools.count()
_MOST_ELEMENTS = 1 << 59  # beyond it NumPy cannot shape even an empty array

Forms: TypeAlias = dict[tuple[int, ...], tuple[DType, tuple[int, ...]]]
"""The dtype and shape behind what a tensor with raw data says of itself."""


def invalid(name: str | bytes, problem: str) -> IngestError:
    return IngestError(Code.INVALID_TENSOR, f"tensor {text(name)!r} {problem}")


def checked_shape(name: str | bytes, dims: Sequence[int], limits: Limits) -> tuple[int, ...]:
    shape = tuple(dims[:])  # protobuf slices far faster than it iterates
    if len(shape) > limits.rank:
        limits.check("rank", len(shape), f"the rank of tensor {text(name)!r}")
    if shape and (min(shape) < 0 or math.prod(filter(None, shape)) > _MOST_ELEMENTS):
        raise invalid(name, f"has the impossible dims {list(shape)}")
    return shape


def _checked_type(proto: TensorProto, limits: Limits) -> tuple[DType, tuple[int, ...]]:
    if (dtype := _DTYPES.get(proto.data_type)) is None:
        raise invalid(proto.name, f"has the unknown element type {proto.data_type}")
    if proto.HasField("segment"):
        raise IngestError(Code.UNSUPPORTED, f"tensor {text(proto.name)!r} is split into segments")
    return dtype, checked_shape(proto.name, proto.dims, limits)


def _check_size(name: str | bytes, dtype: DType, shape: tuple[int, ...], found: int) -> None:
    """`found` counts bytes, or strings."""
    size = math.prod(shape)
    needed, unit = (size, "strings") if dtype is DType.STRING else ((size * dtype.bits + 7) // 8, "bytes")
    if found != needed:
        raise invalid(name, f"holds {found} {unit}, but {dtype}{list(shape)} needs {needed}")


def _typed_bytes(
    fragments: Iterable[TensorProto], name: str, dtype: DType, shape: tuple[int, ...]
) -> Iterator[bytes]:
    """The bytes of a tensor whose typed field is spread over `fragments`."""
    found = 0
    if dtype is DType.STRING:
        yield encode_count(min(math.prod(shape), 0xFFFF_FFFF))
        for fragment in fragments:
            found += len(fragment.string_data)
            yield encode_strings(fragment.string_data)
    else:
        for chunk in _numeric_bytes(fragments, dtype):
            found += len(chunk)
            yield chunk
    _check_size(name, dtype, shape, found)


def _numeric_bytes(fragments: Iterable[TensorProto], dtype: DType) -> Iterator[bytes]:
    field, entry_type = _ENTRIES[_FIELDS.get(dtype, _INT32_DATA)]
    waiting = np.empty(0, np.uint8)
    for fragment in fragments:
        entries = np.array(getattr(fragment, field), entry_type)
        if entries.dtype.kind == "f":
            yield entries.tobytes()
        elif dtype.bits == 6:  # an entry is one element, and four of them fill three bytes
            codes = np.concatenate([waiting, entries.astype(np.uint8)])
            whole, waiting = np.split(codes, [len(codes) - len(codes) % 4])
            yield pack_bits(whole, 6)
        else:
            yield entries.astype(bool if dtype is DType.BOOL else f"<u{max(dtype.bits // 8, 1)}").tobytes()
    if len(waiting):
        yield pack_bits(waiting, 6)


def small_tensor(proto: TensorProto, limits: Limits, forms: Forms) -> MemoryData:
    """A tensor that the scanner left in the skeleton. Most have one of a few `forms`, each checked once."""
    content = proto.raw_data
    form = proto.data_type, len(content), proto.data_location, proto.HasField("segment"), *proto.dims[:]
    if known := forms.get(form):
        return MemoryData(*known, content)
    dtype, shape = _checked_type(proto, limits)
    if proto.data_location == TensorProto.EXTERNAL:
        raise invalid(proto.name, "is external, but names no location")
    if content and dtype is not DType.STRING:  # which has no raw form
        _check_size(proto.name, dtype, shape, len(content))
        forms[form] = dtype, shape
    else:
        content = b"".join(_typed_bytes([proto], proto.name, dtype, shape))
    return MemoryData(dtype, shape, content)


class SourceData(TensorData):
    """A tensor that stays in its file until somebody reads it."""

    __slots__ = ("_key", "index", "source")

    def __init__(self, dtype: DType, shape: tuple[int, ...], source: SourceFile, index: int) -> None:
        super().__init__(dtype, shape)
        self.source = source
        self.index = index
        self._key = f"@{_SALT}-{os.getpid()}-{next(_serials)}"

    @property
    def key(self) -> str:
        return self._key


class RangeData(SourceData):
    """Its bytes are one range of the file, at `offset`."""

    __slots__ = ("_nbytes", "_start", "offset")

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        source: SourceFile,
        index: int,
        offset: int,
        start: bytes = b"",
    ) -> None:
        super().__init__(dtype, shape, source, index)
        self.offset = offset
        self._start = start
        self._nbytes = (math.prod(shape) * dtype.bits + 7) // 8

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def chunks(self) -> Iterator[Buffer]:
        return self.source.windows(self.offset, self._nbytes)

    def head(self, count: int) -> bytes:
        if count <= len(self._start):
            return self._start[:count]
        return self.source.read(self.offset, min(count, self._nbytes))

    def elements_at(self, indices: Sequence[int]) -> tuple[bytes, ...]:
        width = self.dtype.bits // 8
        return tuple(self.source.read(self.offset + index * width, width) for index in indices)


class EncodedData(SourceData):
    """Its elements are varints, strings, or floats in several fields, and are decoded a window at a time."""

    __slots__ = ("_name", "_pieces")

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        source: SourceFile,
        index: int,
        name: str,
        pieces: list[Piece],
    ) -> None:
        super().__init__(dtype, shape, source, index)
        self._name = name
        self._pieces = pieces

    def chunks(self) -> Iterator[Buffer]:
        try:
            fragments = (
                TensorProto.FromString(part) for piece in self._pieces for part in self._parts(piece)
            )
            yield from _typed_bytes(fragments, self._name, self.dtype, self.shape)
        except DecodeError:
            raise malformed(f"the data of tensor {self._name!r} is invalid protobuf") from None

    def _parts(self, piece: Piece) -> Iterator[bytes]:
        """`piece` as serialised TensorProtos."""
        if not piece.packed:
            yield self.source.read(piece.offset, piece.length)
            return
        position, end = piece.offset, piece.offset + piece.length
        while position < end:
            window = self.source.read(position, min(_DECODE_BYTES, end - position))
            if TYPED_DATA[piece.field] == VARINT:  # end on a whole number
                window = window.rstrip(bytes(range(0x80, 0x100))) or window
            position += len(window)
            yield field_header(piece.field, len(window)) + window


def payload_tensor(
    payload: Payload, index: int, source: SourceFile, files: DataFiles, limits: Limits
) -> SourceData:
    """A tensor that the scanner cut out."""
    header = TensorProto.FromString(payload.header)
    dtype, shape = _checked_type(header, limits)
    if header.data_location == TensorProto.EXTERNAL:
        return _external_tensor(header, dtype, shape, index, files)
    raw = [piece for piece in payload.pieces if piece.field == RAW_DATA][-1:]
    typed = [piece for piece in payload.pieces if piece.field == _FIELDS.get(dtype, _INT32_DATA)]
    if raw and raw[0].length and dtype is not DType.STRING:
        whole = raw[0]
    elif len(typed) == 1 and typed[0].packed and TYPED_DATA[typed[0].field] != VARINT:
        whole = typed[0]
    else:
        data = EncodedData(dtype, shape, source, index, text(header.name), typed)
        encoded = sum(piece.length for piece in typed)
        if data.size > 4 * encoded:  # no entry holds more than four elements
            raise invalid(header.name, f"holds only {encoded} bytes of data for {dtype}{list(shape)}")
        if encoded <= WINDOW_BYTES:  # a larger one is checked when it is read
            sum(map(len, data.chunks()))
        return data
    _check_size(header.name, dtype, shape, whole.length)
    return RangeData(dtype, shape, source, index, whole.offset, whole.start)


def external_location(header: TensorProto) -> str:
    """The data file that a payload's header names; empty if the tensor is not external."""
    named = [text(entry.value) for entry in header.external_data if entry.key == "location"]
    return named[-1] if named and header.data_location == TensorProto.EXTERNAL else ""


def _external_tensor(
    header: TensorProto, dtype: DType, shape: tuple[int, ...], index: int, files: DataFiles
) -> RangeData:
    if not (location := external_location(header)):
        raise invalid(header.name, "is external, but names no location")
    if dtype is DType.STRING:
        raise invalid(header.name, "holds strings, which cannot be external")
    place = {entry.key: text(entry.value) for entry in header.external_data}
    try:
        offset, length = int(place.get("offset") or 0), int(place.get("length") or 0)
    except ValueError:
        offset = length = -1
    if offset < 0 or length < 0:
        raise invalid(header.name, "has an offset or a length that is no count of bytes")
    if length:
        _check_size(header.name, dtype, shape, length)
    file = files.open(location)
    data = RangeData(dtype, shape, file, index, offset)
    if offset + data.nbytes > file.size:
        ends = f"tensor {text(header.name)!r} ends at byte {offset + data.nbytes}"
        raise IngestError(
            Code.DATA_TOO_SHORT,
            f"the data file {location!r} has {file.size} bytes, but {ends}: copy or download it again",
        )
    return data
