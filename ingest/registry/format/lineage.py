"""The token that a registry shares with its mirrors, and with nothing else. docs/formats.md specifies it."""

from typing import NamedTuple

from ingest.storage.base import ObjectReader, Storage
from ingest.storage.files import unique_name

_KEY, _MIRROR = "lineage", b"mirror"


class Lineage(NamedTuple):
    """Where a registry's versions come from."""

    token: bytes
    """Empty if it is not known."""
    is_mirror: bool
    """Whether the token is another registry's. That ends with the first publication of its own."""


def read(storage: ObjectReader) -> Lineage:
    token, _, role = (storage.get(_KEY) or b"").partition(b" ")
    return Lineage(token, role == _MIRROR)


def begin(storage: Storage) -> None:
    """After a publication: have a token that no other registry publishes under."""
    if not (found := read(storage)).token or found.is_mirror:
        storage.put(_KEY, unique_name().encode())


def adopt(storage: Storage, source: ObjectReader) -> None:
    """Record that the registry in `storage` is a mirror of `source`."""
    if read(storage) != (wanted := Lineage(read(source).token, True)):
        storage.put(_KEY, b"%b %b" % (wanted.token, _MIRROR))
