"""Groups the files that a user chose into uploads, by the rules of `onnx-ingest add`. It reads no file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from ingest import Code, IngestError
from ingest.sources.naming import Listing, name_in_folder, name_of_bundle, name_of_key
from ingest.sources.selection import Selection, home_above, homes_of, is_one_model, is_onnx
from workers.service.data_files import DataFileMatcher
from workers.service.schema import ChosenFile, ChosenFiles, Groups, LeftOutFile, Mode, UploadGroup

_Files = dict[int, ChosenFile]
"""Some of a request's files, by their index in it."""

_ANY = Selection()
_ARCHIVES = (".tar", ".tar.gz", ".tgz")
_UNCLEAR = "its folder may be one model or several: take it whole, or choose each model by itself"
_ROOT = Path("/")
_MOST_PATH_CHARACTERS = 64 << 20
"""Each location is joined to its model's folder, so the work could be far larger than the request."""


def group_files(chosen: ChosenFiles) -> Groups:
    """Every file ends up in an upload, or among those that are left out."""
    files, mode = chosen.files, chosen.mode
    if sum(len(file.path) * len(file.locations) for file in files) > _MOST_PATH_CHARACTERS:
        raise IngestError(Code.LIMIT_EXCEEDED, "the models name too many data files: choose fewer at a time")
    readable = {index: file for index, file in enumerate(files) if not file.unreadable}
    by_step = groupby(sorted(readable.items(), key=lambda item: item[1].step), lambda item: item[1].step)
    steps = [dict(items) for _, items in by_step]
    found = [each for step in steps for each in _uploads(step, mode)]
    unclear = {index for upload, _ in found if _is_unclear(upload, mode) for index in upload.members.values()}
    found = [(upload, models) for upload, models in found if not _is_unclear(upload, mode)]
    data_files = DataFileMatcher(readable, [index for _, models in found for index in models.values()])
    for upload, models in found:
        for path, index in models.items():
            data_files.add_to(upload, path, index)
        upload.nbytes = sum(files[index].nbytes for index in upload.members.values())
    taken = {index for upload, _ in found for index in upload.members.values()}
    left = [
        LeftOutFile(
            index, _UNCLEAR if index in unclear else _reason(file, mode, index in data_files.contested)
        )
        for index, file in enumerate(files)
        if index not in taken
    ]
    return Groups([upload for upload, _ in found], left, _modes(steps, mode, bool(unclear)))


def _is_unclear(upload: UploadGroup, mode: Mode) -> bool:
    return mode == "bundles" and not is_one_model(upload.members.keys())


def _is_hidden(file: ChosenFile) -> bool:
    """Whether the file is hidden or temporary. As in `add`, the chosen folder's own name does not count."""
    return not _ANY.takes(file.path.split("/", 1)[-1])


def _is_archive(file: ChosenFile) -> bool:
    return file.path.lower().endswith(_ARCHIVES)


def _without_gz(path: str) -> str:
    return path[:-3] if path.lower().endswith(".gz") else path


def _is_model(file: ChosenFile) -> bool:
    """As in `add`, a file that was chosen by itself may be hidden or temporary."""
    is_wanted = "/" not in file.path or not _is_hidden(file)
    return is_wanted and (file.is_model or is_onnx(_without_gz(file.path)) or _is_archive(file))


def _is_part(file: ChosenFile) -> bool:
    return is_onnx(file.path) and not _is_hidden(file)


def _homes(files: Iterable[ChosenFile], mode: Mode) -> set[str]:
    """The folders that become bundles. An ONNX file in no folder makes the whole step one, which is ""."""
    below: dict[str, list[str]] = defaultdict(list)
    for file in filter(_is_part, files):
        folder, slash, rest = file.path.partition("/")
        if not slash:
            return {""}
        below[folder].append(rest)
    if mode == "whole":
        return set(below)
    return {f"{folder}/{home}".rstrip("/") for folder, paths in below.items() for home in homes_of(paths)}


def _uploads(step: _Files, mode: Mode) -> Iterator[tuple[UploadGroup, dict[str, int]]]:
    """The uploads of one step without their data files, each with those of its members that are models."""
    listing = Listing(file.path for file in step.values() if "/" in file.path)
    homes = set() if mode == "models" else _homes(step.values(), mode)
    by_home: dict[str | None, _Files] = defaultdict(dict)
    for index, file in step.items():
        home = home_above(file.path, homes)
        # In a bundle of the whole step, a chosen folder's name is part of the path, and so does count.
        is_skipped = not _ANY.takes(file.path) if home == "" else _is_hidden(file)
        by_home[None if is_skipped else home][index] = file
    for home, files in by_home.items():
        if home is not None:
            bundle = _bundle(home, files, listing)
            yield bundle, {path: index for path, index in bundle.members.items() if is_onnx(path)}
    for index, file in by_home[None].items():
        if _is_model(file):
            upload = _single(index, file, mode, listing)
            yield upload, {} if upload.archive else dict(upload.members)


def _bundle(home: str, files: _Files, listing: Listing) -> UploadGroup:
    first = next(filter(_is_part, files.values()))
    name = name_of_bundle(_ROOT, home, listing) if home else name_of_key(first.path)
    bundle = UploadGroup(name, home or first.path, first.step, bundle=True)
    for index, file in files.items():
        path = file.path.removeprefix(home and f"{home}/")
        if bundle.members.setdefault(path, index) != index:
            bundle.ambiguous.append(path)
    return bundle


def _single(index: int, file: ChosenFile, mode: Mode, listing: Listing) -> UploadGroup:
    path, archive = _without_gz(file.path), _is_archive(file)
    name = name_in_folder(_ROOT, path, listing) if "/" in path and is_onnx(path) else name_of_key(path)
    members = {file.path.rpartition("/")[2]: index}
    return UploadGroup(name, file.path, file.step, archive and mode != "models", archive, index, members)


def _reason(file: ChosenFile, mode: Mode, is_contested: bool) -> str:
    if file.unreadable:
        return "the browser cannot read it"
    if is_contested:
        return "it is not clear which model it belongs to"
    if _is_hidden(file):
        return "hidden or temporary"
    return "no ONNX model, and no model names it" if mode == "models" else "in no model's folder"


def _modes(steps: list[_Files], asked: Mode, has_unclear: bool) -> list[Mode]:
    """The modes that make a difference for these files, and the one that was asked for."""
    files = [file for step in steps for file in step.values()]
    differs: dict[Mode, bool] = {
        "models": True,
        "bundles": any(map(_is_archive, files)) or (len(files) > 1 and any(map(_is_part, files))),
        "whole": has_unclear
        or any(_homes(step.values(), "whole") != _homes(step.values(), "bundles") for step in steps),
    }
    return [mode for mode in differs if differs[mode] or mode == asked]
