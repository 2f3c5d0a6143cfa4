"""An upload's body as a file that is read once, and may not exceed a limit."""

import io
import tarfile
from collections.abc import Callable

from ingest import Code, IngestError
from workers.service.messages import invalid


def check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"the upload is over the limit of {limit} bytes (service.upload_bytes): have it raised"
        raise IngestError(Code.LIMIT_EXCEEDED, message)


class Body(io.RawIOBase):
    """A file over `pull`, which gives whole chunks, and b"" at the end."""

    def __init__(self, pull: Callable[[], bytes], limit: int) -> None:
        self._pull = pull
        self.limit = limit
        self._chunk = io.BytesIO(first := pull())
        self.start = first[: tarfile.BLOCKSIZE]
        self.count = 0
        self.headers_end: int | None = None
        """Set while tarfile reads headers, since it holds them in memory whatever size they claim."""

    def read(self, size: int = -1) -> bytes:
        if not (data := self._chunk.read(size)):
            self._chunk = io.BytesIO(self._pull())
            data = self._chunk.read(size)
        self.count += len(data)
        check_size(self.count, self.limit)
        if self.headers_end is not None and self.count > self.headers_end:
            raise invalid("a header of the tar stream is too long")
        return data
