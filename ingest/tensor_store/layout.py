"""How a tensor lies in a zarr v3 array. docs/formats.md specifies it."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

METADATA = "zarr.json"
CHUNK_BYTES = 1 << 20
"""About how much zarr must read to get at one element."""
INDEX_ENTRY = struct.Struct("<QQ")
ZSTD_LEVEL = 1

_WIDTHS = {
    **dict.fromkeys(("bool", "int8", "uint8"), 1),
    **dict.fromkeys(("int16", "uint16", "float16"), 2),
    **dict.fromkeys(("int32", "uint32", "float32"), 4),
    **dict.fromkeys(("int64", "uint64", "float64", "complex64"), 8),
    "complex128": 16,
}
_STRINGS, _STRINGS_ALIAS = "bytes", "variable_length_bytes"  # zarr has both names for one type
_FILLS: dict[str, Any] = {"bool": False, "complex64": [0, 0], "complex128": [0, 0], _STRINGS: ""}
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}

_Size = Annotated[int, msgspec.Meta(ge=0)]


class Layout(msgspec.Struct, frozen=True, omit_defaults=True):
    """The attributes of a stored array, from which all its other metadata follows."""

    dtype: str
    shape: tuple[_Size, ...]
    nbytes: _Size
    split: tuple[Annotated[int, msgspec.Meta(gt=0)], ...] | None = None
    """The shape of the chunks within the array's one shard. None if the array is one plain chunk."""
    compressed_bytes: _Size | None = None
    """The size of the chunk file, if it is compressed."""
    bare_keys: bool = False
    """Whether the chunk file's name lacks the `c`. Writers that race with two encodings so share no file."""
    seal: str | None = None
    """In a bucket, a digest of these attributes and of the tag that the chunk file had when written."""

    @classmethod
    def plan(cls, dtype: str, shape: tuple[int, ...], nbytes: int) -> Layout:
        plain = cls(dtype, shape, nbytes)
        if nbytes <= CHUNK_BYTES or dtype == "string":
            return plain
        return cls(dtype, shape, nbytes, _split(plain.zarr_shape, plain.width))

    @property
    def zarr_dtype(self) -> str:
        """A type that zarr lacks is stored as its bits."""
        if self.dtype in _WIDTHS:
            return self.dtype
        return {"string": _STRINGS, "bfloat16": "uint16"}.get(self.dtype, "uint8")

    @property
    def width(self) -> int:
        return _WIDTHS.get(self.zarr_dtype, 1)

    @property
    def zarr_shape(self) -> tuple[int, ...]:
        is_packed = self.zarr_dtype == "uint8" and not self.dtype.startswith(("uint8", "float8"))
        return (self.nbytes,) if is_packed else self.shape

    @property
    def chunk_name(self) -> str:
        zeros = ["0"] * len(self.zarr_shape)
        return ".".join((zeros or ["0"]) if self.bare_keys else ["c", *zeros])

    @property
    def chunk_bytes(self) -> int:
        """The size of each chunk before compression. The last one is padded to it."""
        return math.prod(self.split) * self.width if self.split else self.nbytes

    @property
    def chunk_count(self) -> int:
        return -(-self.nbytes // self.chunk_bytes) if self.split else 1

    @property
    def index_bytes(self) -> int:
        return self.chunk_count * INDEX_ENTRY.size if self.split else 0

    @property
    def file_bytes(self) -> int:
        return self.compressed_bytes or self.chunk_count * self.chunk_bytes + self.index_bytes

    def index(self, sizes: Iterable[int] = ()) -> bytes:
        """What ends the chunk file, after chunks of these sizes: by default, uncompressed ones."""
        if not self.split:
            return b""
        sizes = list(sizes) or [self.chunk_bytes] * self.chunk_count
        return b"".join(map(INDEX_ENTRY.pack, itertools.accumulate(sizes, initial=0), sizes))

    def ending(self) -> bytes:
        """What follows the tensor's bytes in a chunk file that is not compressed."""
        return bytes(self.chunk_count * self.chunk_bytes - self.nbytes) + self.index()

    def metadata(self) -> dict[str, Any]:
        """The content of zarr.json."""
        codecs: list[Any] = [
            {"name": "vlen-bytes", "configuration": {}} if self.dtype == "string" else _LITTLE_ENDIAN
        ]
        if self.compressed_bytes:
            blosc = {"cname": "zstd", "clevel": ZSTD_LEVEL, "shuffle": "shuffle", "typesize": self.width}
            codecs.append({"name": "blosc", "configuration": blosc | {"blocksize": CHUNK_BYTES}})
        grid = [max(size, 1) for size in self.zarr_shape]
        if self.split:
            grid = [-(-size // step) * step for size, step in zip(grid, self.split, strict=True)]
            shard = {
                "chunk_shape": list(self.split),
                "codecs": codecs,
                "index_codecs": [_LITTLE_ENDIAN],
                "index_location": "end",
            }
            codecs = [{"name": "sharding_indexed", "configuration": shard}]
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.zarr_shape),
            "data_type": self.zarr_dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": grid}},
            "chunk_key_encoding": {
                "name": "v2" if self.bare_keys else "default",
                "configuration": {"separator": "."},
            },
            "fill_value": _FILLS.get(self.zarr_dtype, 0),
            "codecs": codecs,
            "attributes": msgspec.json.decode(msgspec.json.encode(self)),
        }

    @classmethod
    def parse(cls, text: bytes) -> Layout:
        """Raises ValueError unless `text` would make zarr read the tensor that its attributes describe."""
        metadata = msgspec.json.decode(text, type=dict[str, Any])
        layout = msgspec.convert(metadata.get("attributes"), cls)
        if not layout.nbytes or (layout.split and len(layout.split) != len(layout.zarr_shape)):
            raise ValueError("the attributes are impossible")
        if metadata.get("data_type") == _STRINGS_ALIAS:
            metadata["data_type"] = _STRINGS
        # Other tools may add attributes and fields of their own.
        if any(metadata.get(key) != value for key, value in layout.metadata().items() if key != "attributes"):
            raise ValueError("the metadata does not match its attributes")
        return layout


def _split(shape: tuple[int, ...], width: int) -> tuple[int, ...]:
    """A chunk shape under which the chunks, one after another, are the array's bytes in row-major order."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) * width <= CHUNK_BYTES)
    size, rest = shape[axis], shape[axis + 1 :]
    count = -(-size // (CHUNK_BYTES // (math.prod(rest) * width)))
    if math.prod(shape[:axis]) > 1:  # padding would fall inside the bytes, so the cut must be even
        count = next((even for even in range(count, 16 * count) if size % even == 0), 1)
    return (1,) * axis + (-(-size // count), *rest)
