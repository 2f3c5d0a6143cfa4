"""A forward-only walk over an ONNX file by tag and length, which leaves the tensors' payloads where they are.

The scanner does no I/O. It yields the offset that it wants to read next and is sent the bytes there, so that
one walk serves a file in a worker, a stream on an event loop, and `ingest.parse`.
"""

from __future__ import annotations

import re
from collections.abc import Generator
from functools import cache
from typing import TypeAlias, TypeVar

import msgspec

from ingest.errors import Code, IngestError
from ingest.ir.data import INLINE_BYTES, START_BYTES
from ingest.options import Limits
from ingest.wire.framing import (
    DELIMITED,
    END_GROUP,
    FIXED32,
    FIXED64,
    MOST_VARINT_BYTES,
    START_GROUP,
    VARINT,
    field_header,
    read_varint,
    varint,
)
from ingest.wire.sniff import malformed, refuse_other_formats

_T = TypeVar("_T")
Reading: TypeAlias = Generator[tuple[int, int], bytes, _T]
"""Yields an offset and a length, and is sent those bytes: fewer only at the end of the file."""

Span: TypeAlias = tuple[int, int]
"""Where the body of a field starts and ends."""

UNKNOWN_SIZE = 1 << 62
RAW_DATA, STRING_DATA = 9, 6
TYPED_DATA = {4: FIXED32, 5: VARINT, 7: VARINT, 10: FIXED64, 11: VARINT}
"""TensorProto's numeric fields, with the wire type of an entry that is not packed."""

_BLOCK = 1 << 16
_HEADER = 2 * MOST_VARINT_BYTES
_PIECE_COST = 64  # what a piece counts toward the limit on the graph's size
_EXTERNAL_KEY = b"location"  # any section that holds an external tensor has this in it
_GRAPH_SIZE = "the size of the graph without its weights"
_NAME, _EXTERNAL_DATA = 8, 13
_INITIALIZER_TAG = 5 << 3 | DELIMITED
_NUMBERS = {VARINT: rb"[\x80-\xff]{0,9}[\x00-\x7f]", FIXED32: b".{4}", FIXED64: b".{8}"}
_USUAL_TENSOR = re.compile(rb"(?:[\x08\x10]%s)*+(?=\x42[\x00-\x7f]|\x4a)" % _NUMBERS[VARINT])
"""The dims and the element type, before a short name or the raw data."""
_NAME_TAG, _RAW_TAG = _NAME << 3 | DELIMITED, RAW_DATA << 3 | DELIMITED

# The fields that can lead to a tensor.
_CHILDREN = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
# Those that hold one tensor. If such a field occurs several times, protobuf merges the occurrences.
_MERGED = {"attribute": (5, 22), "sparse": (1, 2)}
# For each kind of message, the one-byte tags of the sections that may be passed unseen if they are small.
_PASSABLE = {
    kind: {number << 3 | DELIMITED for number in range(1, 16) if number not in _MERGED.get(kind, ())}
    for kind in _CHILDREN
}
_FIXED_LENGTHS = {FIXED32: 4, FIXED64: 8, START_GROUP: 0, END_GROUP: 0}


class Piece(msgspec.Struct, frozen=True, gc=False):
    """A run of a tensor's data in the file: the body of one field if `packed`, else whole fields."""

    field: int
    offset: int
    length: int
    packed: bool
    start: bytes = b""
    """Its first bytes, as far as the scanner had them."""


class Payload(msgspec.Struct, frozen=True, gc=False):
    """A large or external tensor."""

    header: bytes
    """Its TensorProto without the data."""
    pieces: list[Piece]


class Outline(msgspec.Struct, frozen=True):
    """What the scanner finds in a file: the model without its payloads, and where those lie."""

    skeleton: bytes
    """The ModelProto, with each payload's tensor as an external one whose location is its index."""
    payloads: list[Payload]


class Scanner:
    """One walk over a file of `size` bytes, which is `UNKNOWN_SIZE` for a stream."""

    def __init__(self, size: int, limits: Limits) -> None:
        self.payloads: list[Payload] = []
        """The large and external tensors that have been found so far."""
        self._size = size
        self._limits = limits
        self._kept = 0
        self._buffer = b""
        self._base = 0
        self._marker = -1

    def scan(self) -> Reading[Outline]:
        yield from self._load(0, _HEADER)
        refuse_other_formats(self._buffer)
        return Outline((yield from self._message("model", [(0, self._size)], 0)), self.payloads)

    def _load(self, offset: int, length: int) -> Reading[None]:
        """Have the buffer hold these bytes, as far as the file does."""
        if offset < self._base or min(offset + length, self._size) > self._base + len(self._buffer):
            self._buffer, self._base = (yield offset, max(length, _BLOCK)), offset
            self._marker = -1

    def _next_marker(self, position: int) -> int:
        """Where the buffer may next name an external tensor; its end if nowhere."""
        if self._marker < position:
            found = self._buffer.find(_EXTERNAL_KEY, position - self._base)
            self._marker = self._base + (found if found >= 0 else len(self._buffer))
        return self._marker

    def _take(self, start: int, end: int) -> Reading[bytes]:
        self._keep(end - start)
        yield from self._load(start, end - start)
        if end > self._base + len(self._buffer):
            raise self._overrun(start, self._size)
        return self._buffer[start - self._base : end - self._base]

    def _keep(self, count: int) -> None:
        self._kept += count
        self._limits.check("graph_bytes", self._kept, _GRAPH_SIZE)

    def _overrun(self, position: int, end: int) -> IngestError:
        if end == self._size:
            where = f"inside the field that starts at byte {position}"
            if end != UNKNOWN_SIZE:
                where = f"after {end:,} bytes"
            return IngestError(Code.TRUNCATED, f"the file is cut off {where}: copy or download it again")
        return malformed(f"the field at byte {position} is longer than its section")

    def _field(self, position: int, end: int) -> tuple[int, int, int, int]:
        """The number and wire type of the buffered field at `position`, where its body starts and its end."""
        try:
            tag, body = read_varint(self._buffer, position - self._base)
            wire = tag & 7
            if wire == DELIMITED:
                length, body = read_varint(self._buffer, body)
            elif wire == VARINT:
                length = read_varint(self._buffer, body)[1] - body
            else:
                length = _FIXED_LENGTHS.get(wire, -1)
            if length < 0 or not 8 <= tag < 1 << 32:
                raise ValueError("no field starts there")
        except IndexError:
            raise self._overrun(position, self._size) from None
        except ValueError as error:
            raise malformed(f"invalid protobuf at byte {position}: {error}") from None
        if (stop := self._base + body + length) > end:
            raise self._overrun(position, end)
        return tag >> 3, wire, self._base + body, stop

    def _group_end(self, position: int, end: int) -> Reading[int]:
        """Where the group that starts at `position` ends. ONNX has none, but a writer may add its own."""
        start, depth = position, 0
        while depth > 0 or position == start:
            self._limits.check("graph_bytes", self._kept + position - start, _GRAPH_SIZE)
            yield from self._load(position, _HEADER)
            _, wire, _, position = self._field(position, end)
            depth += (wire == START_GROUP) - (wire == END_GROUP)
        if depth:
            raise malformed(f"invalid protobuf at byte {start}: no field starts there")
        return position

    def _skip_small(self, position: int, end: int, kind: str) -> int:
        """Pass the buffered small sections from `position` on, which is where nearly all nodes go by."""
        buffer, here = self._buffer, position - self._base
        limit = min(self._next_marker(position), end) - self._base
        passable, in_graph = _PASSABLE[kind], kind == "graph"
        while here + 3 < limit and (tag := buffer[here]) in passable:
            length = buffer[here + 1]
            if length < 0x80:
                stop = here + 2 + length
            else:
                length += (buffer[here + 2] << 7) - 0x80
                stop = here + 3 + length
            if stop > limit or (
                length > INLINE_BYTES
                and not (in_graph and tag == _INITIALIZER_TAG and self._is_small(here + 3, stop))
            ):
                break
            here = stop
        return self._base + here

    def _message(self, kind: str, spans: list[Span], depth: int) -> Reading[bytes]:
        if kind == "tensor":
            return (yield from self._tensor(spans))
        if kind == "graph":
            self._limits.check("depth", depth, "the nesting of subgraphs")
            depth += 1
        kept = bytearray()  # a list of tiny fields would take sixty times their size
        merged: dict[int, list[Span]] = {number: [] for number in _MERGED.get(kind, ())}
        for start, end in spans:
            yield from self._fields(kind, start, end, depth, kept, merged)
        for number, occurrences in merged.items():
            if occurrences:
                inner = yield from self._message(_CHILDREN[kind][number], occurrences, depth)
                kept += field_header(number, len(inner)) + inner
        return bytes(kept)

    def _fields(
        self, kind: str, position: int, end: int, depth: int, kept: bytearray, merged: dict[int, list[Span]]
    ) -> Reading[None]:
        """Add each field of a message to `kept` without its payloads, or to `merged` to be read later."""
        children = _CHILDREN[kind]
        while position < end:
            yield from self._load(position, _HEADER)
            if end == UNKNOWN_SIZE and position == self._base + len(self._buffer):
                break
            if kind == "graph" and (stop := self._take_weights(position, end, kept)) > position:
                position = stop
                continue
            if (stop := self._skip_small(position, end, kind)) == position:
                number, wire, body, stop = self._field(position, end)
                if wire == DELIMITED and number in merged:
                    merged[number].append((body, position := stop))
                    self._keep(_PIECE_COST)
                    continue
                if wire == DELIMITED and number in children and (yield from self._is_heavy(body, stop)):
                    inner = yield from self._message(children[number], [(body, position := stop)], depth)
                    kept += field_header(number, len(inner))
                    kept += inner
                    continue
                if wire in (START_GROUP, END_GROUP):
                    stop = yield from self._group_end(position, end)
                elif wire != DELIMITED:  # a list has a field for each entry, and tree ensembles have millions
                    stop = max(stop, self._numbers_end(position, end))
            kept += yield from self._take(position, stop)
            position = stop

    def _is_heavy(self, start: int, end: int) -> Reading[bool]:
        if end - start > INLINE_BYTES:
            return True
        yield from self._load(start, end - start)
        return self._next_marker(start) < end

    def _usual_tensor(self, start: int, stop: int) -> tuple[int, int, int] | None:
        """Where the name, the raw data's field and its body start in the buffer, if there is no more."""
        buffer = self._buffer
        if (numbers := _USUAL_TENSOR.match(buffer, start, stop)) is None:
            return None
        name = field = numbers.end()
        if buffer[name] == _NAME_TAG:
            field += 2 + buffer[name + 1]
        try:
            length, body = read_varint(buffer, field + 1)
        except (IndexError, ValueError):
            return None
        return (name, field, body) if buffer[field] == _RAW_TAG and body + length == stop else None

    def _is_small(self, start: int, stop: int) -> bool:
        """Whether the tensor in this part of the buffer is surely small, as the common 256 floats are."""
        return (places := self._usual_tensor(start, stop)) is not None and stop - places[2] <= INLINE_BYTES

    def _take_weights(self, position: int, end: int, kept: bytearray) -> int:
        """Do for a buffered run of the usual large initializers what `_tensor` would, with fewer steps."""
        buffer, here, base = self._buffer, position - self._base, self._base
        while here + _HEADER < len(buffer) and base + here < end and buffer[here] == _INITIALIZER_TAG:
            start, stop = (place - base for place in self._field(base + here, end)[2:])
            if stop - start <= INLINE_BYTES or (places := self._usual_tensor(start, stop)) is None:
                break
            name, field, body = places
            if stop - body <= INLINE_BYTES:
                break
            self._keep(field - start + _PIECE_COST)
            piece = Piece(RAW_DATA, base + body, stop - body, True, buffer[body : body + START_BYTES])
            inner = buffer[name:field] + _reference(len(self.payloads))
            self.payloads.append(Payload(buffer[start:field], [piece]))
            kept += field_header(_INITIALIZER_TAG >> 3, len(inner)) + inner
            here = stop
        return base + here

    def _tensor(self, spans: list[Span]) -> Reading[bytes]:
        header, pieces, name, external = bytearray(), [], b"", False
        for position, end in spans:
            while position < end:
                yield from self._load(position, _HEADER)
                number, wire, body, stop = self._field(position, end)
                if wire == DELIMITED and (number == RAW_DATA or number in TYPED_DATA):
                    pieces.append(Piece(number, body, stop - body, packed=True))
                    self._keep(_PIECE_COST)
                elif wire == (DELIMITED if number == STRING_DATA else TYPED_DATA.get(number)):
                    stop = max(stop, self._run_end(number, wire, position, end))
                    pieces.append(Piece(number, position, stop - position, packed=False))
                    self._keep(_PIECE_COST)
                else:
                    if wire in (START_GROUP, END_GROUP):
                        stop = yield from self._group_end(position, end)
                    header += (field := (yield from self._take(position, stop)))
                    name = field if (number, wire) == (_NAME, DELIMITED) else name
                    external |= number == _EXTERNAL_DATA
                position = stop
        if not external and sum(piece.length for piece in pieces) <= INLINE_BYTES:
            whole = bytearray()
            for span in spans:
                whole += yield from self._take(*span)
            return bytes(whole)
        self.payloads.append(Payload(bytes(header), pieces))
        return name + _reference(len(self.payloads) - 1)

    def _run_end(self, number: int, wire: int, position: int, end: int) -> int:
        """Where the buffered run of unpacked entries that starts at `position` ends."""
        run = _run_pattern(number, wire).match(self._buffer, position - self._base, end - self._base)
        return self._base + run.end() if run else position

    def _numbers_end(self, position: int, end: int) -> int:
        """Where the buffered run of numeric fields that starts at `position` ends."""
        run = _numbers_pattern().match(self._buffer, position - self._base, end - self._base)
        return self._base + run.end() if run else position


@cache
def _numbers_pattern() -> re.Pattern[bytes]:
    """Fields of any number below 2048 that hold no section."""
    fields = [
        b"(?:[%s]|[%s][\\x01-\\x7f])%s"
        % (re.escape(bytes(range(8 + wire, 0x80, 8))), bytes(range(0x80 + wire, 0x100, 8)), body)
        for wire, body in _NUMBERS.items()
    ]
    return re.compile(b"(?:%s)++" % b"|".join(fields), re.DOTALL)


@cache
def _run_pattern(number: int, wire: int) -> re.Pattern[bytes]:
    short_strings = b"|".join(re.escape(bytes([size])) + b".{%d}" % size for size in range(0x80))
    entry = {**_NUMBERS, DELIMITED: short_strings}
    return re.compile(b"(?:%s(?:%s))+" % (re.escape(varint(number << 3 | wire)), entry[wire]), re.DOTALL)


def _reference(index: int) -> bytes:
    location = b"%d" % index
    return _reference_start(len(location)) + location


@cache
def _reference_start(digits: int) -> bytes:
    entry = field_header(1, len(_EXTERNAL_KEY)) + _EXTERNAL_KEY + field_header(2, digits)
    return field_header(_EXTERNAL_DATA, len(entry) + digits) + entry
