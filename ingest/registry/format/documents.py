"""JSON documents that open with a checksum of the rest, since `gc` and deployments rely on them."""

from typing import TypeVar

import msgspec
from blake3 import blake3

_T = TypeVar("_T")
_OPENING = b'{"checksum":"%s",'
_OPENING_BYTES = len(_OPENING % bytes(64))


def digest_of(content: bytes) -> str:
    return blake3(content).hexdigest()


def sealed(document: msgspec.Struct) -> bytes:
    rest = msgspec.json.encode(document)[1:]
    return _OPENING % digest_of(rest).encode() + rest


def is_sealed(text: bytes) -> bool:
    """Whether `text` opens with a checksum, right or wrong."""
    return text.startswith(b'{"checksum"')


def unsealed(text: bytes, kind: type[_T]) -> _T:
    """Raises ValueError if `text` is damaged."""
    if not text.startswith(_OPENING % digest_of(text[_OPENING_BYTES:].rstrip(b" ")).encode()):
        raise ValueError("it does not match its checksum")
    return msgspec.json.decode(text, type=kind)
