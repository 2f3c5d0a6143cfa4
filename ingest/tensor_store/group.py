"""Tensors as a read-only zarr group, under names of the caller's choosing."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import NoReturn, TypeGuard

import msgspec
import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.core.buffer import Buffer, BufferPrototype

from ingest.ir import TensorData
from ingest.tensor_store.layout import METADATA, Layout
from ingest.tensor_store.stored_data import StoredData

_GROUP = msgspec.json.encode({"zarr_format": 3, "node_type": "group", "attributes": {}})
_UNSAFE = re.compile(r"[%/\\]|\A(?:\.(?=\.?\Z)|_(?=_)|z(?=arr\.json\Z))")


def open_group(tensors: Mapping[str, TensorData]) -> zarr.Group:
    return zarr.open_group(_NamedTensors(tensors), mode="r", zarr_format=3, use_consolidated=False)


def _key(name: str) -> str:
    """zarr takes slashes for nesting, and reserves a few names."""
    return _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", name) or "%"


def _as_zarr_asks(name: str) -> str:
    return "/".join(filter(None, re.split(r"[/\\]", name)))


class _NamedTensors(Store):
    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, tensors: Mapping[str, TensorData]) -> None:
        super().__init__(read_only=True)
        self._listed = {_key(name): data for name, data in tensors.items()}
        # A name with slashes is found as it is too, unless zarr cannot tell it from another.
        counts = Counter(map(_as_zarr_asks, tensors))
        plain = {path: data for name, data in tensors.items() if counts[path := _as_zarr_asks(name)] == 1}
        self._tensors = plain | self._listed

    def __eq__(self, other: object) -> bool:
        return self is other

    def _files(self, path: str) -> list[str]:
        data = self._tensors.get(path) if path else None
        return [] if data is None else [METADATA, _layout(data).chunk_name]

    def _read(self, key: str, request: ByteRequest | None) -> bytes | None:
        path, _, file = key.rpartition("/")
        if key == METADATA:
            return _GROUP[_part(request)]
        if file not in self._files(path):
            return None
        data = self._tensors[path]
        if file == METADATA:
            return msgspec.json.encode(_layout(data).metadata())[_part(request)]
        if not _is_an_array(data):
            return data.tobytes()[_part(request)]
        layout = _layout(data)
        start, stop, _ = _part(request).indices(layout.file_bytes)
        ending = (
            layout.ending()[max(start - layout.nbytes, 0) : stop - layout.nbytes]
            if stop > layout.nbytes
            else b""
        )
        return data.read(start, stop - start) + ending

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        content = await asyncio.to_thread(self._read, key, byte_range)
        return None if content is None else prototype.buffer.from_bytes(content)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, request) for key, request in key_ranges]

    async def exists(self, key: str) -> bool:
        path, _, file = key.rpartition("/")
        return key == METADATA or file in self._files(path)

    async def set(self, key: str, value: Buffer) -> NoReturn:
        await self.delete(key)

    async def delete(self, key: str) -> NoReturn:
        raise ValueError("a version's weights are read-only")

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in self._files(prefix.strip("/")) if prefix.strip("/") else [METADATA, *self._listed]:
            yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in [METADATA, *(f"{path}/{file}" for path in self._listed for file in self._files(path))]:
            if key.startswith(prefix):
                yield key

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")


def _is_an_array(data: TensorData) -> TypeGuard[StoredData]:
    """Whether a tensor is stored with this shape. Any other is served as one plain chunk."""
    return isinstance(data, StoredData) and data.base is data


def _layout(data: TensorData) -> Layout:
    """Never compressed, since the stored form may change between two of zarr's requests."""
    return (Layout.plan if _is_an_array(data) else Layout)(str(data.dtype), data.shape, data.nbytes)


def _part(request: ByteRequest | None) -> slice:
    match request:
        case RangeByteRequest(start, end):
            return slice(start, end)
        case OffsetByteRequest(offset):
            return slice(offset, None)
        case SuffixByteRequest(suffix):
            return slice(-suffix, None) if suffix else slice(0)
    return slice(None)
