"""Writes a request's body into a job's folder: one file, a tar or a multipart form. All of it blocks."""

import gzip
import shutil
import tarfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from ingest import Code, IngestError, ModelWarning
from ingest.buffers import STREAM_BYTES
from ingest.derivation import Variant
from ingest.errors import printable
from ingest.registry.format.manifest import MODEL_PATH
from ingest.sources.selection import Selection
from ingest.storage.files import writing
from ingest.tensor_store.arrays import Store
from workers.service.downloads import TAR
from workers.service.messages import invalid
from workers.service.upload_body import Body
from workers.service.upload_folder import UploadFolder
from workers.service.upload_form import unpack_form
from workers.service.upload_tar import starts_like_tar, unpack_tar

GZIP, MULTIPART = "application/gzip", "multipart/form-data"

_GZIP_MAGIC = b"\x1f\x8b"  # no protobuf starts so
_FILES_LISTED = 50


class UploadRequest(NamedTuple):
    """The content type of an upload, and the query parameters that say what its files are."""

    content_type: str
    file: str | None
    bundle: bool
    file_list: str | None


def receive(
    pull: Callable[[], bytes], path: Path, limit: int, request: UploadRequest, store: Store
) -> tuple[str, dict[str, str | None], Variant | None]:
    """Unpack a body into the new folder `path`.

    Returns the path within it of the model's file or the bundle's folder, the sender's digests by path,
    and the record of a variant that is being copied.
    """
    media_type, parameters = parse_options_header(request.content_type)
    kind, folder = media_type.decode("latin-1").lower(), UploadFolder(path, request.file_list)
    with writing(path.parent):
        path.mkdir()
        try:
            body = Body(pull, limit)
            if kind == GZIP or body.start.startswith(_GZIP_MAGIC):
                body = Body(partial(gzip.GzipFile(fileobj=body, mode="rb").read, STREAM_BYTES), limit)
            if kind == MULTIPART:
                unpack_form(body, parameters.get(b"boundary", b""), folder)
            elif kind == TAR or starts_like_tar(body.start):
                unpack_tar(body, folder, store)
            else:
                with folder.create(request.file or MODEL_PATH) as file:
                    shutil.copyfileobj(body, file, STREAM_BYTES)
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise _broken("gzip", error) from None
        except tarfile.TarError as error:
            raise _broken("tar", error) from None
        except FormParserError as error:
            raise _broken("form", error) from None
        digests = folder.check_list()
        model = folder.bundle() if request.bundle else folder.model(request.file)
        folder.make_durable()
    return str(model), digests, folder.variant


def _broken(kind: str, error: Exception) -> IngestError:
    return invalid(f"the upload is no whole {kind}: {error}. Pack the files again, and send all of it")


def files_in(path: Path) -> list[Path]:
    return [file for file in path.rglob("*") if file.is_file()]


def left_out(path: Path, model: str, is_bundle: bool, stored: Callable[[], list[str]]) -> list[ModelWarning]:
    """A warning about the files of the upload in `path` that the version of `model` lacks, if any.

    `stored` gives the paths of the version's files, of which a lone model's own is the first.
    """
    if others := {*files_in(path)} - {path / model}:
        home, taken = (path / model, stored()) if is_bundle else ((path / model).parent, stored()[1:])
        others -= {home / file for file in taken}
    if not (files := sorted(str(file.relative_to(path)) for file in others)):
        return []
    more = f" and {len(files) - _FILES_LISTED} more" if len(files) > _FILES_LISTED else ""
    if is_bundle or not any(map(Selection().takes, files)):
        advice = "Hidden and temporary files are skipped"
    else:
        advice = "A bundle keeps all but hidden and temporary files (in the API: ?bundle=true)"
    message = f"not stored: {printable(', '.join(files[:_FILES_LISTED]))}{more}. {advice}"
    return [ModelWarning(Code.LEFT_OUT, message)]
