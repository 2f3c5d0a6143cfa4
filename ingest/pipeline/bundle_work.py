"""What workers do for a bundle: one divides it, several stage a share each, and one makes the version."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ingest.errors import Code, IngestError
from ingest.ingestion.job import Staged, prepare_version, stage
from ingest.pipeline.events import Result
from ingest.pipeline.orders import Order, Share, Unpublished
from ingest.pipeline.work import StampedFiles, check_stamp, concluded
from ingest.processes.conversation import Conversation
from ingest.registry.manifest import path_in_bundle
from ingest.sources.inputs import Bundle
from ingest.sources.scans import locations_of
from ingest.sources.selection import is_onnx
from ingest.wire.external import roots_of
from ingest.wire.sources import FileSource
from ingest.wire.stamp import Stamp


def data_paths(order: Order, bundle: Bundle, part: str, talk: Conversation) -> list[str]:
    talk.on_phase("scan")
    locations = locations_of(f"{bundle.folder}/{part}", order.options.limits)
    return [path for location in locations if (path := path_in_bundle(part, location))]


def divide(
    order: Order, bundle: Bundle, named: dict[str, list[str]], lease: str, talk: Conversation
) -> list[Share]:
    """The largest share is first. Parts that name one data file are in one share, which reads it once."""
    order.registry.catalog.storage.leases.clear(lease)
    if len(parts := set(named)) == 1:
        talk.on_phase("scan")
        return [_share(bundle, parts, set(bundle.files))]
    groups: dict[str, set[str]] = {}
    for part, paths in named.items():
        group = {part, *paths}
        group.update(*{id(groups[path]): groups[path] for path in group if path in groups}.values())
        groups |= dict.fromkeys(group, group)
    shares = [_share(bundle, group & parts, group) for group in {id(g): g for g in groups.values()}.values()]
    if others := set(bundle.files) - groups.keys():
        shares.append(_share(bundle, set(), others))
    return sorted(shares, key=lambda share: (-share.size, share.parts))


def _share(bundle: Bundle, parts: set[str], paths: set[str]) -> Share:
    chosen = (paths - parts).intersection(bundle.files)
    return Share(tuple(sorted(parts)), tuple(sorted(chosen)), bundle.size_of(paths))


def open_files(
    order: Order, bundle: Bundle, share: Share, *, mapped: bool
) -> tuple[dict[str, FileSource], list[str]]:
    """A share's files, and the folders in which its data files may lie."""
    named = map(os.path.realpath, (bundle.within, *order.options.data_roots))
    roots = [*map(str, roots_of(Path(bundle.folder))), *named]
    opened = {
        path: FileSource(Path(bundle.folder, path), mapped=mapped) for path in (*share.parts, *share.files)
    }
    for file in opened.values():
        check_stamp(file, bundle.stamps)
    _check_links(bundle, {path: opened[path] for path in share.files}, roots)
    return opened, roots


def stage_share(order: Order, bundle: Bundle, share: Share, lease: str, talk: Conversation) -> Staged:
    opened, roots = open_files(order, bundle, share, mapped=True)
    return stage(
        order.registry,
        order.name,
        order.options,
        job=lease,
        models={path: opened[path] for path in share.parts},
        files={path: opened[path] for path in share.files},
        compress=order.compress,
        helpers=talk,
        on_phase=talk.on_phase,
        on_bytes=talk.on_bytes,
        data_files=lambda path, _: StampedFiles(opened[path], roots, bundle.stamps),
        policy=order.policy,
        bundle_bytes=bundle.size_of(bundle.files),
    )


def _check_links(bundle: Bundle, files: dict[str, FileSource], roots: list[str]) -> None:
    """Refuse links that lead out of `roots`, or a folder from elsewhere could publish any secret."""
    if strays := {
        path: file.real_path for path, file in files.items() if not _is_within(file.real_path, roots)
    }:
        parts = (f"{bundle.folder}/{path}" for path in bundle.files if is_onnx(path))
        beside_parts = {os.path.dirname(os.path.realpath(part)) for part in parts}
        for path, target in strays.items():
            if not _is_within(target, beside_parts):
                remedy = "exclude it, or allow its folder as a data root"
                raise IngestError(
                    Code.DATA_OUTSIDE, f"{path} is a link that leads out of the folder: {remedy}"
                )


def _is_within(path: Path, folders: Iterable[str]) -> bool:
    return any(map(path.is_relative_to, folders))


def conclude(
    order: Order, bundle: Bundle, staged: list[Staged], lease: str, started_ns: int, _: Conversation
) -> Result | Unpublished:
    for path, stamp in (item for share in staged for item in share.stamps.items()):
        with suppress(OSError):  # the shares ended at different times, and the version is of one state
            if Stamp.of(os.stat(path)) == stamp:
                continue
        raise IngestError(Code.SOURCE_CHANGED, f"{path} changed while the bundle was being read")
    prepared = prepare_version(
        order.registry,
        order.name,
        staged,
        order.options,
        is_bundle=True,
        origin=order.origin,
        job=lease,
        actor=order.actor,
        policy=order.policy,
    )
    return concluded(order, *prepared, started_ns)
