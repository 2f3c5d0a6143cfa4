"""Tells URLs from local paths."""

import os
import re
from typing import NamedTuple

from ingest.errors import Code, IngestError

BUCKET_SCHEMES = ("s3", "gs", "az")
SERVICE_SCHEMES = ("http", "https")

# `Path` leaves one slash of the two, so for the usual schemes one is enough.
_SCHEME = re.compile(r"\s*(?:([a-z][a-z0-9+.-]*)://|(s3|gs|az|hf|https?):/)", re.IGNORECASE)
_BUCKET_URL = re.compile(r"(?i:(s3|gs|az))://(\w[\w.-]*)(?:/([^?]*))?", re.ASCII)


def scheme_of(place: str | os.PathLike[str]) -> str:
    """A URL's scheme in lower case. Empty for a local path."""
    found = _SCHEME.match(os.fsdecode(place))
    return (found[1] or found[2]).lower() if found else ""


def check_local(place: str | os.PathLike[str], role: str) -> None:
    """Refuse a URL, which would become a folder named `s3:`. All but its scheme may be secret."""
    if scheme := scheme_of(place):
        raise IngestError(Code.INVALID_URL, f"{role} must be a local path, not a URL ({scheme}://…)")


def registry_scheme(place: str | os.PathLike[str]) -> str:
    """The scheme of a registry's path or URL. Raises for one at which no registry can be."""
    if (scheme := scheme_of(place)) not in ("", *BUCKET_SCHEMES, *SERVICE_SCHEMES):
        kinds = "a folder, or a URL with s3://, gs://, az://, http:// or https://"
        raise IngestError(Code.INVALID_URL, f"a registry cannot be at {scheme}://…: give {kinds}")
    if scheme and not os.fsdecode(place).lstrip().lower().startswith(f"{scheme}://"):
        raise IngestError(Code.INVALID_URL, f"write the registry's URL as a string that starts {scheme}://")
    return scheme


def needs_extra(scheme: str, error: ModuleNotFoundError) -> IngestError:
    return IngestError(
        Code.UNSUPPORTED, f"{scheme} URLs need {error.name}: pip install 'onnx-ingest[remote]'"
    )


class BucketUrl(NamedTuple):
    """An object or a prefix in S3, Google Cloud Storage or Azure, where the bucket is a container."""

    scheme: str
    bucket: str
    key: str = ""

    @classmethod
    def parse(cls, url: str) -> "BucketUrl":
        if (parts := _BUCKET_URL.fullmatch(url.strip())) is None:
            form = f"{scheme_of(url)}://bucket[/prefix]"
            raise IngestError(Code.INVALID_URL, f"the URL does not have the form {form}")
        return cls(parts[1].lower(), parts[2], (parts[3] or "").lstrip("/"))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}"
