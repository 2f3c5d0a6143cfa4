"""A version as one object: a head that a listing reads, and then its small documents.

Each is a gzip member, which brings its own checksum. docs/formats.md specifies it.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from datetime import datetime

import msgspec

from ingest.registry.format.documents import digest_of
from ingest.registry.format.manifest import Manifest

_GZIP = 31
_QUICK_BYTES = 1 << 16


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """A version's manifest, and where its content lies."""

    manifest: Manifest
    holds: list[str]
    """The arrays that it needs: tensors, packs and blobs."""
    packs: list[str] = []
    """The documents that list the members of its packs."""
    blobs: dict[str, str] = {}
    """The array of each document that is too large for the version's object."""

    def documents(self) -> list[str]:
        """The digests of all its documents."""
        manifest = self.manifest
        graphs = [part.graph_digest for part in manifest.parts.values()] or [manifest.graph_digest]
        return list(dict.fromkeys([*graphs, *self.recipes(), *self.packs]))

    def recipes(self) -> list[str]:
        listed = [file.recipe for file in self.manifest.files] or filter(None, [self.manifest.recipe_digest])
        return list(dict.fromkeys(listed))


class Act(msgspec.Struct, frozen=True):
    """When and by whom a version was published, or removed."""

    time: datetime
    actor: str | None


class Tombstone(msgspec.Struct, frozen=True):
    """What takes the place of a removed version, with as much as is known of it."""

    name: str
    version: int
    digest: str | None = None
    published: Act | None = None
    removed: Act | None = None


class _Head(msgspec.Struct, omit_defaults=True):
    record: Record | None = None
    tombstone: Tombstone | None = None


class VersionObject(msgspec.Struct, frozen=True):
    """The content of a version's object."""

    record: Record
    compressed: bytes
    """The small documents as one gzip member. The worker compresses them, so the commit need not."""

    @classmethod
    def of(cls, record: Record, documents: Iterable[bytes]) -> VersionObject:
        return cls(record, _member(documents))

    def changed(self, **fields: object) -> VersionObject:
        """With other values in these fields of the manifest."""
        manifest = msgspec.structs.replace(self.record.manifest, **fields)
        return VersionObject(msgspec.structs.replace(self.record, manifest=manifest), self.compressed)

    def encode(self) -> bytes:
        return _member([msgspec.json.encode(_Head(self.record))]) + self.compressed

    @classmethod
    def decode(cls, content: bytes) -> VersionObject:
        """Raises ValueError unless `content` is a whole version."""
        head, compressed = _inflated(content)
        if not isinstance(record := _parsed(head), Record):
            raise ValueError("it has been removed")
        _inflated(compressed)
        return cls(record, compressed)

    def by_digest(self) -> dict[str, bytes]:
        return {digest_of(document): document for document in _inflated(self.compressed)[0].split(b"\n")[:-1]}


class CutShort(ValueError):
    """The bytes end inside a gzip member."""


def encode_tombstone(tombstone: Tombstone) -> bytes:
    return _member([msgspec.json.encode(_Head(tombstone=tombstone))])


def decode_head(start: bytes) -> Record | Tombstone:
    """From the first bytes of an object. Raises CutShort if they are too few, and else ValueError."""
    return _parsed(_inflated(start)[0])


def _member(lines: Iterable[bytes]) -> bytes:
    text = b"".join(line + b"\n" for line in lines)
    return zlib.compress(text, 6 if len(text) < _QUICK_BYTES else 1, _GZIP)


def _inflated(content: bytes) -> tuple[bytes, bytes]:
    """The first member's text, and what follows the member."""
    inflater = zlib.decompressobj(_GZIP)
    try:
        text = inflater.decompress(content)
    except zlib.error:
        raise ValueError("it does not match its checksum") from None
    if not inflater.eof:
        raise CutShort("it is cut short")
    return text, inflater.unused_data


def _parsed(text: bytes) -> Record | Tombstone:
    head = msgspec.json.decode(text, type=_Head)
    if (found := head.record or head.tombstone) is None:
        raise ValueError("it holds no version")
    return found
