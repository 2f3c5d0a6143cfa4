"""The store's folder: which arrays it holds, and how they enter and leave."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ingest.errors import Code, IngestError, unreadable
from ingest.storage.files import entries, read_file, rename_if_absent, sync, unique_name
from ingest.store.layout import METADATA, Layout

_DIGEST = re.compile("[0-9a-f]{64}")


def damaged(digest: str, problem: str) -> IngestError:
    remedy = "once `verify` has found it, adding its source again heals it"
    return IngestError(Code.DAMAGED, f"the stored tensor {digest} {problem}: {remedy}")


class Store:
    """The arrays under `root`. Making one touches nothing."""

    def __init__(self, root: Path) -> None:
        self.path = root / "values"
        self.quarantine = root / "damaged"

    def folder(self, digest: str) -> Path:
        if not _DIGEST.fullmatch(digest):
            raise IngestError(Code.DAMAGED, f"{digest!r} is not the digest of a tensor")
        return self.path.joinpath(digest[:2], digest)

    def digests(self) -> Iterator[str]:
        for prefix in sorted(entries(self.path)):
            names = sorted(entries(self.path / prefix))
            yield from (name for name in names if _DIGEST.fullmatch(name) and name[:2] == prefix)

    def layout(self, digest: str) -> Layout:
        """The layout of an array whose files are there in full. Their content is not read."""
        folder = self.folder(digest)
        if (text := read_file(folder / METADATA)) is None:
            raise damaged(digest, "is missing")
        try:
            layout = Layout.parse(text)
            size = os.stat(folder / layout.chunk_name).st_size
        except ValueError:
            raise damaged(digest, "has invalid metadata") from None
        except FileNotFoundError:
            raise damaged(digest, "has lost its data") from None
        except OSError as error:
            raise unreadable(folder, error) from error
        if size != layout.file_bytes:
            raise damaged(digest, f"has {size} bytes instead of {layout.file_bytes}")
        return layout

    def holds(self, digest: str) -> bool:
        try:
            self.layout(digest)
        except IngestError as error:
            if error.code is not Code.DAMAGED:
                raise
            return False
        return True

    def enter(self, digest: str, staged: Path) -> bool:
        """Move in a durable array, in place of a damaged one if need be. False if another came first."""
        target = self.folder(digest)
        target.parent.mkdir(parents=True, exist_ok=True)
        while not rename_if_absent(staged, target):
            if self.holds(digest):
                return False
            self.set_aside(digest)
        return True

    def sync(self, digests: Iterable[str]) -> None:
        """Make it durable that these arrays have entered, whoever moved them in."""
        if prefixes := {digest[:2] for digest in digests}:
            sync([*(self.path / prefix for prefix in prefixes), self.path])

    def set_aside(self, digest: str) -> None:
        """Take a damaged array out, but keep it: it may be all that is left of the tensor."""
        self.quarantine.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            os.rename(self.folder(digest), self.quarantine / f"{digest}.{unique_name()}")
