"""Names of models and aliases, refs, and the folders that stand for them."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from blake3 import blake3

from ingest.errors import Code, IngestError

MODELS = "models"
"""The folder that has a subfolder for each model."""

_FORBIDDEN = re.compile("[@\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_ALIAS = re.compile(r"[A-Za-z][A-Za-z0-9_.-]*")
# Capitals are escaped for file systems that ignore case, outer dots for those that hide or drop them.
_UNSAFE = re.compile(rb"[^a-z0-9_.-]|\A\.|\.\Z")
_LONGEST_FOLDER = 128
_HASHED = "~"
_DIGEST_MARK = "blake3:"
_FEWEST_DIGITS, _DIGITS = 12, 64
_DIGEST = re.compile(f"[0-9a-f]{{{_FEWEST_DIGITS},{_DIGITS}}}")


class DigestPrefix(NamedTuple):
    """The digest of a version as a ref gives it: whole, or its first digits."""

    digits: str

    @property
    def is_whole(self) -> bool:
        return len(self.digits) == _DIGITS


def check_name(name: str) -> None:
    """A model's name is any text without `@` or control characters."""
    if not name:
        raise IngestError(Code.INVALID_NAME, "a model's name cannot be empty")
    if found := _FORBIDDEN.search(name):
        raise IngestError(Code.INVALID_NAME, f"the name {name!r} cannot hold {found[0]!r}")


def check_alias(alias: str) -> None:
    if not _ALIAS.fullmatch(alias):
        rule = "must start with a letter, and hold only letters, digits, '_', '.' and '-'"
        raise IngestError(Code.INVALID_NAME, f"the alias {alias!r} {rule}")


def check_tag(key: str, value: object) -> None:
    if not key or "=" in key or not key.isprintable():
        raise IngestError(Code.INVALID_NAME, f"the tag {key!r} must be printable text without '='")
    if not isinstance(value, str) or re.search("[\ud800-\udfff]", value):
        raise IngestError(
            Code.INVALID_NAME, f"the value of the tag {key!r} must be UTF-8 text, not {value!r}"
        )


def parse_ref(ref: str) -> tuple[str, int | str | DigestPrefix | None]:
    """The name in `ref`, and its version number, alias or digest if it has one."""
    name, at, which = ref.partition("@")
    check_name(name)
    if not at:
        return name, None
    if re.fullmatch("[0-9]{1,18}", which):
        return name, int(which)
    if (lowered := which.lower()).startswith(_DIGEST_MARK):
        digits = lowered.removeprefix(_DIGEST_MARK)
        if not _DIGEST.fullmatch(digits):
            rule = f"must be {_FEWEST_DIGITS} to {_DIGITS} hexadecimal digits"
            raise IngestError(Code.INVALID_NAME, f"the digest in {ref!r} {rule}")
        return name, DigestPrefix(digits)
    if not _ALIAS.fullmatch(which) and (hint := digest_hint(ref)):
        raise IngestError(Code.INVALID_NAME, f"{which!r} is no version's number and no alias{hint}")
    check_alias(which)
    return name, which


def digest_hint(ref: str) -> str:
    """The end of an error's message, if `ref` has a digest without its mark, as commands print it."""
    name, _, which = ref.partition("@")
    return f". For a digest, write {name}@{_DIGEST_MARK}{which}" if _DIGEST.fullmatch(which) else ""


def escaped(name: str) -> str:
    """One short, harmless path component that no other name shares."""
    raw = name.encode()
    folder = _UNSAFE.sub(lambda found: b"%%%02x" % found[0][0], raw).decode()
    if len(folder) <= _LONGEST_FOLDER:
        return folder
    digest = blake3(raw).hexdigest()
    return folder[: _LONGEST_FOLDER - len(digest) - 1] + _HASHED + digest


def unescaped(folder: str) -> str | None:
    """The name behind a folder, or None if it was too long to be kept there."""
    return None if _HASHED in folder else unquote(folder)
