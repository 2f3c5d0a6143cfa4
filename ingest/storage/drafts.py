"""Files for a user, which appear only once all of them are complete and durable."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ingest.storage.files import sync, unique_name, writing


class Drafts:
    def __init__(self) -> None:
        self.paths: dict[Path, Path] = {}
        """The draft of each target."""

    @classmethod
    @contextmanager
    def beside(cls, path: Path) -> Iterator[Drafts]:
        """The file that was written first appears last, so a model never lacks its data files."""
        drafts = cls()
        with writing(path.parent):
            try:
                yield drafts
                sync(drafts.paths.values())
                for target, draft in reversed(drafts.paths.items()):
                    os.replace(draft, target)
            finally:
                for draft in drafts.paths.values():
                    draft.unlink(missing_ok=True)
            sync({target.parent for target in drafts.paths})

    def write(self, target: Path, chunks: Iterable[bytes | memoryview]) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self.paths[target] = target.with_name(f".{unique_name()}")
        with open(self.paths[target], "xb") as file:
            file.writelines(chunks)
