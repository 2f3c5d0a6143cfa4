"""The list of an upload's files, to which the service holds the version. docs/http-api.md specifies it."""

from typing import Annotated

import msgspec

VARIANT_HEADER = "ONNX_INGEST.variant"
"""The field of the list's extended tar header in which a copy of a variant brings its record."""


class SentFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One file of an upload, as its sender had it. A misspelt `digest` must not pass for none."""

    path: str
    size: int
    digest: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")] | None = None
    """The BLAKE3 hash of its bytes, if the sender can compute it."""
