"""Finds the folders that are whole models, on a disk or at a URL. All of it blocks."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from ingest.errors import Code, IngestError, unreadable
from ingest.job.source import Source
from ingest.net.urls import scheme_of
from ingest.registry.format.manifest import is_plain_path
from ingest.sources.entries import Entry, Given, is_url, left_out_of, no_onnx_file
from ingest.sources.folders import Found, files_around, offered_in, walk
from ingest.sources.naming import name_of_bundle, name_of_folder
from ingest.sources.remote_files import ListedFile, RemoteBundle, RemoteFolder, no_model
from ingest.sources.selection import Selection, check_one_model, home_above, homes_of, is_onnx, is_skipped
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
    files, skipped, lead = [], [], home and f"{home}/"
    for relative, error in offered_in(root, home, selection, avoid):
        if error:
            raise unreadable(root / relative, error)
        if is_skipped(relative):
            skipped.append(relative.removeprefix(lead))
        else:
            files.append(_checked_path(relative.removeprefix(lead)))
    return replace(local_bundle(root / home, files, root), stamps=stamps, skipped=tuple(skipped))


def local_bundle(folder: Path, files: Sequence[str], within: Path) -> Source:
    """These files of a folder as one model. Its parts' data files are taken in any case."""
    paths = {file: folder / file for file in files}
    return Source(paths, tuple(filter(is_onnx, files)), str(folder), str(within))


def _local(given: str, selection: Selection, avoid: Path, whole: bool) -> Iterator[Entry]:
    root = Path(given).absolute()
    if not (found := find_bundles(root, selection, avoid, whole=whole)):
        yield no_onnx_file(given, selection)
    for home, error in found:
        source, name = os.path.join(given, home) if home else given, name_of_bundle(root, home)
        try:
            if error:
                raise unreadable(source, error)
            bundle = bundle_at(root, home, selection, avoid)
            if not whole:
                check_one_model(bundle.files.keys())
            yield Entry(source, name, bundle, bundle.size_of(bundle.files), left_out=left_out_of(bundle))
        except IngestError as refusal:
            yield Entry(source, name, refusal)
    if homes := {home for home, error in found if not error}:
        selection.left_out.found(files_around(root, homes, selection, avoid, without=homes))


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
    selection.note_beside_models(folder.source, [member.path for member in by_home.pop(None, ())])
    for home, own in by_home.items():
        yield _remote_entry(folder, home or "", own, selection, whole)


def _remote_entry(
    folder: RemoteFolder, home: str, members: list[ListedFile], selection: Selection, whole: bool
) -> Entry:
    source, origin = (f"{url}/{home}".rstrip("/") for url in (folder.source, folder.origin))
    is_hub, lead = scheme_of(source) == "hf", home and f"{home}/"
    name = name_of_folder(f"{folder.name}/{home}".rstrip("/") if is_hub or not home else home)
    listed = {member.path.removeprefix(lead): member for member in members}
    try:
        files = tuple(_checked_path(path) for path, member in listed.items() if selection.takes(member.path))
        if not whole:
            check_one_model(files)
    except IngestError as error:
        return Entry(source, name, error)
    skipped = filter(is_skipped, selection.offered(member.path for member in members))
    return Entry(
        source,
        name,
        RemoteBundle(origin, files, listed),
        sum(listed[file].size or 0 for file in files),
        left_out=tuple(f"{folder.source}/{path}" for path in skipped),
    )


def _checked_path(path: str) -> str:
    if not is_plain_path(path):
        raise IngestError(
            Code.INVALID_NAME, f"the file {path!r} has no plain UTF-8 path: rename or exclude it"
        )
    return path
