"""Protobuf messages whose large parts are read only when the message is written out."""

from __future__ import annotations

from collections.abc import Iterator

from ingest.buffers import Buffer
from ingest.ir import TensorData
from ingest.wire.framing import field_header


class Rope:
    """Bytes of a known size, of which the tensors are read only when they are written out."""

    def __init__(self, start: bytes = b"") -> None:
        self.parts: list[bytearray | TensorData] = [bytearray(start)]
        self.size = len(start)

    def append(self, part: bytes | bytearray | TensorData) -> None:
        if isinstance(part, TensorData):
            self.parts.append(part)
            self.size += part.nbytes
            return
        if not isinstance(last := self.parts[-1], bytearray):
            self.parts.append(last := bytearray())
        last += part
        self.size += len(part)

    def add_field(self, number: int, body: bytes | Rope | TensorData) -> None:
        size = len(body) if isinstance(body, bytes) else body.size if isinstance(body, Rope) else body.nbytes
        self.append(field_header(number, size))
        for part in body.parts if isinstance(body, Rope) else [body]:
            self.append(part)

    def chunks(self) -> Iterator[Buffer]:
        for part in self.parts:
            yield from part.chunks() if isinstance(part, TensorData) else [memoryview(part)]
