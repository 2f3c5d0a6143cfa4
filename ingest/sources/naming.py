"""The names that models get from where they lie."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath

_CACHED_REPOSITORY = "models--"
_SHORT_REVISION = 12


class Listing:
    """Stands in for the disk when the files are on another machine. Their paths count from the root `/`."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.files = {f"/{path}" for path in paths}
        self._revisions: dict[str, set[str]] = defaultdict(set)
        for file in self.files:
            repository, _, below = file.partition("/snapshots/")
            if "/" in below:
                self._revisions[repository].add(below.partition("/")[0])

    def only_revision(self, repository: Path) -> str | None:
        """The revision of a Hugging Face cache that has just one, since `refs/main` cannot be read."""
        revisions = self._revisions[str(repository)]
        return next(iter(revisions)) if len(revisions) == 1 else None


def name_of_file(path: PurePath) -> str:
    return _plain(path.stem)


def name_of_key(relative: str) -> str:
    """The name of the model at `relative` below a remote folder."""
    return _plain(os.path.splitext(relative)[0])


def name_in_folder(root: Path, relative: str, listing: Listing | None = None) -> str:
    """The name of the model at `relative` below the absolute path `root`."""
    parts = relative.rpartition(".")[0].split("/")
    return _plain("/".join(_hub_name(root, parts, listing) or _triton_name(root, parts, listing) or parts))


def name_of_folder(path: str) -> str:
    return _plain(path)


def name_of_bundle(root: Path, home: str, listing: Listing | None = None) -> str:
    """The name of the folder `home` below the absolute path `root`, which is "" for the root itself."""
    folder = Path(os.path.abspath(root / home))
    if is_cached(folder):  # wherever in the cache the root is, since a revision is no name
        return _plain("/".join(_hub_name(Path("/"), [*folder.parts[1:], ""], listing) or ()).rstrip("/"))
    return _plain(home or folder.name)


def is_cached(folder: Path) -> bool:
    """Whether this lies in a snapshot of a Hugging Face cache."""
    pairs = itertools.pairwise(folder.parts[:-1])
    return any(part.startswith(_CACHED_REPOSITORY) and below == "snapshots" for part, below in pairs)


def prefixed(prefix: str, name: str) -> str:
    return f"{prefix.rstrip('/')}/{name}" if prefix else name


def _plain(name: str) -> str:
    return name.replace("@", "_")


def _hub_name(root: Path, parts: list[str], listing: Listing | None) -> list[str] | None:
    """A Hugging Face cache has `models--org--repo/snapshots/revision/file`, named `org/repo/file`.

    A revision other than the one that `main` names, or the only one, gets its start after the repository.
    """
    whole = [root.name, *parts]
    for index, part in enumerate(whole[:-3]):
        if part.startswith(_CACHED_REPOSITORY) and whole[index + 1] == "snapshots":
            folder, revision = root.joinpath(*parts[:index]), whole[index + 2]
            main = listing.only_revision(folder) if listing else _main_revision(folder)
            tag = [] if revision == main else [revision[:_SHORT_REVISION]]
            return [*part.removeprefix(_CACHED_REPOSITORY).split("--"), *tag, *whole[index + 3 :]]
    return None


def _main_revision(repository: Path) -> str | None:
    with suppress(OSError):
        return (repository / "refs" / "main").read_text(errors="replace").strip()
    with suppress(OSError, ValueError):
        [only] = os.listdir(repository / "snapshots")
        return only
    return None


def _triton_name(root: Path, parts: list[str], listing: Listing | None) -> list[str] | None:
    """Triton has `name/3/model.onnx` or `name/3/model.onnx/model.onnx` by `name/config.pbtxt`: `name/3`."""
    folders = parts[:-2] if parts[-2:-1] == ["model.onnx"] else parts[:-1]
    if parts[-1] != "model" or not folders or not folders[-1].isdecimal():
        return None
    config = root.joinpath(*folders[:-1], "config.pbtxt")
    if not (str(config) in listing.files if listing else os.path.exists(config)):
        return None
    return folders if len(folders) > 1 else [root.name, *folders]
