"""A version as one object: a head that a listing reads, and then its small documents.

Each is a gzip member, which brings its own checksum. docs/formats.md specifies it.
"""

from __future__ import annotations

import zlib
from datetime import datetime

import msgspec

from ingest.registry.documents import digest_of
from ingest.registry.manifest import Manifest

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
        manifest = self.manifest
        if manifest.files or manifest.recipe_digest is None:
            return list(dict.fromkeys(file.recipe for file in manifest.files))
        return [manifest.recipe_digest]


class Act(msgspec.Struct, frozen=True):
    """When and by whom a version was published, or removed."""

    time: datetime
    actor: str | None


class Tombstone(msgspec.Struct, frozen=True):
    """What takes the place of a removed version. Format 1 kept none of the facts."""

    name: str
    version: int
    digest: str | None = None
    published: Act | None = None
    removed: Act | None = None


class _Head(msgspec.Struct, omit_defaults=True):
    record: Record | None = None
    tombstone: Tombstone | None = None


class VersionDraft(msgspec.Struct, frozen=True):
    """A version that can be put under any name and number."""

    record: Record
    documents: list[bytes]
    """The documents that are no blobs."""

    def changed(self, **fields: object) -> VersionDraft:
        """With other values in these fields of the manifest."""
        manifest = msgspec.structs.replace(self.record.manifest, **fields)
        return VersionDraft(msgspec.structs.replace(self.record, manifest=manifest), self.documents)

    def encode(self) -> bytes:
        return _member([msgspec.json.encode(_Head(self.record))]) + _member(self.documents)

    @classmethod
    def decode(cls, content: bytes) -> VersionDraft:
        """Raises ValueError unless `content` is a whole version."""
        head, rest = _inflated(content)
        if not isinstance(record := _parsed(head), Record):
            raise ValueError("it has been removed")
        return cls(record, _inflated(rest)[0].split(b"\n")[:-1])

    def by_digest(self) -> dict[str, bytes]:
        return {digest_of(document): document for document in self.documents}


class CutShort(ValueError):
    """The bytes end inside a gzip member."""


def encode_tombstone(tombstone: Tombstone) -> bytes:
    return _member([msgspec.json.encode(_Head(tombstone=tombstone))])


def decode_head(start: bytes) -> Record | Tombstone:
    """From the first bytes of an object. Raises CutShort if they are too few, and else ValueError."""
    return _parsed(_inflated(start)[0])


def _member(lines: list[bytes]) -> bytes:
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
