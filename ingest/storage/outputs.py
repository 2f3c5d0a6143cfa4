"""Files for a user, which appear only once all of them are complete and durable."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from ingest.cancellation import checkpoint, with_checkpoints
from ingest.errors import Code, IngestError
from ingest.net.urls import check_local
from ingest.storage.files import rename_if_absent, sync, unique_name, writing
from ingest.storage.parallel import read_ahead


class OutputFiles:
    """Files under temporary names, which take their targets' places together."""

    def __init__(self) -> None:
        self.paths: dict[Path, Path] = {}
        """The temporary name of each target."""

    @classmethod
    @contextmanager
    def beside(cls, path: Path) -> Iterator[OutputFiles]:
        """The file that was written first appears last, so a model never lacks its data files."""
        outputs = cls()
        with writing(path.parent):
            try:
                yield outputs
                sync(outputs.paths.values())
                checkpoint()
                for target, temporary in reversed(outputs.paths.items()):
                    os.replace(temporary, target)
            finally:
                for temporary in outputs.paths.values():
                    temporary.unlink(missing_ok=True)
            sync({target.parent for target in outputs.paths})

    def write(self, target: Path, chunks: Iterable[bytes | memoryview]) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self.paths[target] = target.with_name(f".{unique_name()}")
        _write(self.paths[target], chunks)


def _write(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    from ingest.storage.direct import write_new  # which loads NumPy

    write_new(path, with_checkpoints(read_ahead(chunks)))


def write_folder(out: str | os.PathLike[str], files: Mapping[str, Iterable[bytes | memoryview]]) -> None:
    """Make `out`, which must be missing or empty, a folder of these files by their relative paths."""
    check_local(out, "an export")
    if not os.fspath(out):
        raise IngestError(Code.INVALID_OPTION, "an export needs the path of a folder")
    target = Path(os.path.realpath(out))
    taken = IngestError(
        Code.NAME_CONFLICT, f"{os.fspath(out)} exists, and is no empty folder: export to a new one"
    )
    with writing(target):
        if (exists := os.path.lexists(target)) and not (target.is_dir() and not os.listdir(target)):
            raise taken
        in_place = exists and not _is_replaceable(target)
        (temporary := (target if in_place else target.parent) / f".{unique_name()}").mkdir(parents=True)
        try:
            if exists:
                shutil.copymode(target, temporary)
            _fill(temporary, files)
            checkpoint()
            if in_place:
                for entry in list(temporary.iterdir()):
                    entry.rename(target / entry.name)
            elif not rename_if_absent(temporary, target):
                raise taken
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
        sync([temporary.parent])


def _is_replaceable(folder: Path) -> bool:
    """A rename cannot replace a volume's root, and would leave a shell in a folder that is gone."""
    is_held = os.path.ismount(folder) or os.path.samefile(folder, ".")
    return not is_held and os.access(folder.parent, os.W_OK)


def _fill(folder: Path, files: Mapping[str, Iterable[bytes | memoryview]]) -> None:
    written: set[PurePosixPath] = set()
    for name, chunks in files.items():
        if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts or "\0" in name:
            raise IngestError(Code.DATA_OUTSIDE, f"the file {name!r} would lie outside the export's folder")
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        _write(folder / path, chunks)
        written.update((path, *path.parents))
    sync(folder / path for path in written)
