"""Unpacks an upload that is a multipart form, which must be whole. All of it blocks."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, MultipartState, parse_options_header

from ingest.buffers import STREAM_BYTES
from workers.service.messages import invalid
from workers.service.upload_body import Body
from workers.service.upload_folder import UploadFolder


def unpack_form(body: Body, boundary: bytes, folder: UploadFolder) -> None:
    """Raises FormParserError unless the body is one whole form."""
    if not boundary:
        raise FormParserError("its type names no boundary")
    field, value = bytearray(), bytearray()
    headers: dict[bytes, bytes] = {}
    file: BinaryIO

    def end_header() -> None:
        headers[bytes(field).lower()] = bytes(value)
        field.clear()
        value.clear()

    def begin_file() -> None:
        nonlocal file
        _, parameters = parse_options_header(headers.pop(b"content-disposition", b""))
        if not (name := parameters.get(b"filename")):
            raise invalid("every part of the form must be a file with a filename")
        file = part.enter_context(folder.create(name.decode(errors="surrogateescape")))

    def write(data: bytes, start: int, end: int) -> None:
        file.write(data[start:end])

    with ExitStack() as part:
        parser = MultipartParser(
            boundary,
            {
                "on_part_begin": headers.clear,
                "on_header_field": lambda data, start, end: field.extend(data[start:end]),
                "on_header_value": lambda data, start, end: value.extend(data[start:end]),
                "on_header_end": end_header,
                "on_headers_finished": begin_file,
                "on_part_data": write,
                "on_part_end": part.close,
            },
        )
        for chunk in _up_to(b"\r\n--%s--" % boundary, body):
            parser.write(chunk)
    if parser.state != MultipartState.END:
        raise FormParserError("it ends before its last boundary")


def _up_to(last_boundary: bytes, body: Body) -> Iterator[bytes]:
    """The body up to and with its last boundary. The parser would silently drop any files after that."""
    tail = rest = b""
    while chunk := body.read(STREAM_BYTES):
        before, found, rest = (tail + chunk).partition(last_boundary)
        yield chunk[: len(chunk) - len(rest)]
        if found:
            break
        tail = before[-len(last_boundary) :]
    while rest := rest or body.read(STREAM_BYTES):
        if rest := rest.strip():
            raise FormParserError("data follows its last boundary")
