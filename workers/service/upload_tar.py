"""Unpacks an upload that is a tar, which must be whole. All of it blocks."""

import re
import shutil
import tarfile
from tarfile import EmptyHeaderError, InvalidHeaderError, TruncatedHeaderError  # type: ignore[attr-defined]
from typing import IO, Self, cast

import msgspec

from ingest.buffers import STREAM_BYTES
from ingest.client.file_list import VARIANT_HEADER
from ingest.client.splices import HEADER, Splicing
from ingest.derivation import Variant
from ingest.tensor_store.arrays import Store
from workers.service.messages import invalid
from workers.service.upload_body import Body, check_size
from workers.service.upload_folder import UploadFolder

_CUT_OFF = "it is cut off before the two blocks of zeros that end a tar"
_HEADER_FIELDS = {
    124: re.compile(rb"[0-7 ]{10}[0-7][\0 ]"),  # the size
    148: re.compile(rb"[0-7 ]{5}[0-7][0-7\0 ][\0 ]"),  # the checksum
    257: re.compile(rb"ustar"),
}


def starts_like_tar(block: bytes) -> bool:
    """Two of a header's three typical fields suffice, so that a damaged tar is not taken for a model."""
    return sum(bool(field.match(block, offset)) for offset, field in _HEADER_FIELDS.items()) >= 2


class _StrictHeader(tarfile.TarInfo):
    """By itself, tarfile takes a damaged, cut or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except InvalidHeaderError as error:
            raise tarfile.ReadError(f"the header at byte {archive.offset} is damaged ({error})") from None
        except (EmptyHeaderError, TruncatedHeaderError):
            raise tarfile.ReadError(_CUT_OFF) from None


def unpack_tar(body: Body, folder: UploadFolder, store: Store) -> None:
    """Raises TarError unless the body is one whole tar."""
    body.headers_end, unpacked = STREAM_BYTES, 0

    def count(nbytes: int) -> None:
        nonlocal unpacked
        check_size(unpacked := unpacked + nbytes, body.limit)

    try:
        with tarfile.open(
            fileobj=body, mode="r|", bufsize=1 << 16, tarinfo=_StrictHeader, encoding="utf-8"
        ) as archive:
            while member := archive.next():
                body.headers_end = None
                if member.isdir():
                    folder.admit(member.name)
                elif member.islnk() and (size := folder.size_of(member.linkname)) is not None:
                    count(size)
                    folder.copy(member.linkname, member.name)
                elif member.isreg() and not member.issparse() and (content := archive.extractfile(member)):
                    text = member.pax_headers.get(HEADER)
                    splicing = None if text is None else msgspec.json.decode(text, type=Splicing)
                    if record := member.pax_headers.get(VARIANT_HEADER):
                        folder.variant = msgspec.json.decode(record, type=Variant)
                    count(member.size + (splicing.nbytes if splicing else 0))
                    _write(member.name, content, splicing, folder, store)
                else:
                    kinds = "a link to no earlier file, a symlink, a device or a sparse file"
                    raise invalid(f"the member {member.name!r} is {kinds}: pack plain files, with `tar ch`")
                archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
                body.headers_end = body.count + STREAM_BYTES
            body.headers_end = None
            _check_end(cast(IO[bytes], archive.fileobj))
    except (ValueError, RecursionError) as error:  # from numbers in extended headers, and chains of them
        raise tarfile.ReadError(error) from None


def _write(
    name: str, content: IO[bytes], splicing: Splicing | None, folder: UploadFolder, store: Store
) -> None:
    with folder.create(name) as file:
        if splicing is None:
            shutil.copyfileobj(content, file, STREAM_BYTES)
        elif not splicing.join(content, store, file):
            raise invalid(f"the member {name!r} does not have the digest that it states")


def _check_end(rest: IO[bytes]) -> None:
    """Read all that follows the first block of zeros, which also has gzip test its checksum."""
    zeros = 0
    while chunk := rest.read(STREAM_BYTES):
        if chunk.count(0) < len(chunk):
            raise tarfile.ReadError(
                "data follows a block of zeros, so a header is lost or two tars are joined"
            )
        zeros += len(chunk)
    if zeros < tarfile.BLOCKSIZE:
        raise tarfile.ReadError(_CUT_OFF)
