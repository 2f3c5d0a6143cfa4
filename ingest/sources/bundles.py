"""Finds the folders that are whole models, on a disk or at a URL. All of it blocks."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ingest.errors import Code, IngestError, unreadable
from ingest.job.source import Source
from ingest.net.urls import scheme_of
from ingest.sources.entries import Entry, Given, is_url, no_onnx_file
from ingest.sources.folders import Found, files_in, walk
from ingest.sources.naming import is_cached, name_of_bundle, name_of_folder
from ingest.sources.remote_files import ListedFile, RemoteBundle, RemoteFolder, no_model
from ingest.sources.selection import Selection, home_above, homes_of, is_onnx
from ingest.storage.stamps import Stamp


def bundle_entries(
    source: Given, selection: Selection, avoid: Path, listing: Callable[[str], RemoteFolder], *, whole: bool
) -> Iterator[Entry]:
    """At least one entry. With `whole`, the source is the one model, whatever its layout."""
    if is_url(source):
        yield from _remote(source.strip(), selection, listing, whole)
    elif not isinstance(source, str | os.PathLike):
        yield Entry("<stream>", "", IngestError(Code.INVALID_OPTION, "only a folder can be a bundle"))
    elif os.path.isdir(given := os.fsdecode(source)):
        yield from _local(given, selection, avoid, whole)
    elif os.path.lexists(given):
        yield Entry(given, "", _no_folder())
    else:
        yield Entry(given, "", IngestError(Code.NOT_FOUND, "there is no such folder"))


def _no_folder() -> IngestError:
    return IngestError(Code.INVALID_OPTION, "it is one file, and a bundle is a folder: give its folder")


def find_bundles(root: Path, selection: Selection, avoid: Path | None, *, whole: bool = False) -> list[Found]:
    """The folders below `root` that are models, and those outside them that cannot be listed."""
    found = list(walk(root, selection, avoid))
    homes = homes_of(relative for relative, error in found if error is None)
    if whole and homes:
        homes = {"": None}
    closed = [(relative, error) for relative, error in found if error and home_above(relative, homes) is None]
    return [*((home, None) for home in homes), *closed]


def bundle_at(
    root: Path, home: str, selection: Selection, avoid: Path | None, stamps: frozenset[Stamp] | None = None
) -> Source:
    """The folder `home` of the absolute path `root`, with the files that it has now."""
    files = []
    for relative, error in files_in(root, home, selection.takes, selection.enters, avoid):
        if error:
            raise unreadable(root / relative, error)
        files.append(_checked_path(relative.removeprefix(home and f"{home}/")))
    return local_bundle(root / home, files, root, stamps)


def local_bundle(
    folder: Path, files: Sequence[str], within: Path, stamps: frozenset[Stamp] | None = None
) -> Source:
    """These files of a folder as one model. Its parts' data files are taken in any case."""
    paths = {file: folder / file for file in files}
    return Source(paths, tuple(filter(is_onnx, files)), str(folder), str(within), stamps)


def note_loose_files(root: Path, homes: Iterable[str], selection: Selection, avoid: Path | None) -> None:
    """Count as left out what lies in no model's folder. A hub's cache has files of its own there."""
    taken = set(homes)
    if taken and "" not in taken and not any(is_cached(root / home) for home in taken):

        def enters(folder: str) -> bool:
            return folder not in taken and selection.enters(folder)

        loose = files_in(root, "", selection.takes, enters, avoid)
        selection.left_out.found(f"{root}/{relative}" for relative, error in loose if not error)


def _local(given: str, selection: Selection, avoid: Path, whole: bool) -> Iterator[Entry]:
    root = Path(given).absolute()
    if not (found := find_bundles(root, selection, avoid, whole=whole)):
        yield no_onnx_file(given, selection)
    for home, error in found:
        source, name = os.path.join(given, home) if home else given, name_of_bundle(root, home)
        try:
            if error:
                raise unreadable(source, error)
            yield _entry(source, name, bundle_at(root, home, selection, avoid))
        except IngestError as refusal:
            yield Entry(source, name, refusal)
    note_loose_files(root, (home for home, error in found if not error), selection, avoid)


def _entry(source: str, name: str, bundle: Source) -> Entry:
    return Entry(source, name, bundle, bundle.size_of(bundle.files))


def _remote(
    url: str, selection: Selection, listing: Callable[[str], RemoteFolder], whole: bool
) -> Iterator[Entry]:
    try:
        folder = listing(url)
    except IngestError as error:
        yield Entry(f"{scheme_of(url)}://…", "", error)  # there is no telling which part of it is secret
        return
    members = list(folder.files)
    if not (homes := homes_of(member.path for member in members if selection.wants(member.path))):
        is_file = not members and folder.source.lower().endswith(".onnx")
        yield Entry(folder.source, "", _no_folder() if is_file else no_model(folder.source))
        return
    by_home: dict[str | None, list[ListedFile]] = defaultdict(list)
    for member in members:
        by_home["" if whole else home_above(member.path, homes)].append(member)
    loose = (member.path for member in by_home.pop(None, ()) if selection.takes(member.path))
    selection.left_out.found(f"{folder.source}/{path}" for path in loose)
    for home, own in by_home.items():
        yield _remote_entry(folder, home or "", own, selection)


def _remote_entry(folder: RemoteFolder, home: str, members: list[ListedFile], selection: Selection) -> Entry:
    source, origin = (f"{url}/{home}".rstrip("/") for url in (folder.source, folder.origin))
    is_hub = scheme_of(source) == "hf"
    name = name_of_folder(f"{folder.name}/{home}".rstrip("/") if is_hub or not home else home)
    listed = {member.path.removeprefix(home and f"{home}/"): member for member in members}
    try:
        files = tuple(_checked_path(path) for path, member in listed.items() if selection.takes(member.path))
    except IngestError as error:
        return Entry(source, name, error)
    return Entry(source, name, RemoteBundle(origin, files, listed), sum(listed[f].size or 0 for f in files))


def _checked_path(path: str) -> str:
    """A manifest must be able to hold it, and an export to write it."""
    is_text = path == path.encode(errors="replace").decode() and "\0" not in path
    if not is_text or path.startswith("/") or path != posixpath.normpath(path):
        raise IngestError(
            Code.INVALID_NAME, f"the file {path!r} has no plain UTF-8 path: rename or exclude it"
        )
    return path
