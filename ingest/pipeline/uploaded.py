"""Makes a source of the files that a service has received, with their sender's list."""

import posixpath
from collections.abc import Mapping
from pathlib import Path

import msgspec

from ingest.derivation import Variant
from ingest.errors import Code, IngestError
from ingest.job.source import Source
from ingest.registry.format.recipe import OWN_LOCATION
from ingest.sources.bundles import bundle_at
from ingest.sources.selection import Selection


def uploaded_source(
    folder: Path,
    model: str,
    digests: Mapping[str, str | None],
    is_bundle: bool,
    variant: Variant | None = None,
) -> Source:
    """`model` is the ONNX file or the bundle's folder. It and the keys of `digests` are paths in `folder`.

    This blocks.
    """
    path = folder / model
    source = bundle_at(path, "", Selection(), None) if is_bundle else Source.local_model(path)
    if not source.parts:
        raise IngestError(Code.NOT_FOUND, "the upload has no .onnx file")
    home = path if is_bundle else path.parent
    listed = {
        OWN_LOCATION if file == model else posixpath.relpath(folder / file, home): digest
        for file, digest in digests.items()
    }
    # The service reports what is left out itself, since that may also lie outside the bundle's folder.
    return msgspec.structs.replace(source, digests=listed, skipped=(), is_private=True, variant=variant)
