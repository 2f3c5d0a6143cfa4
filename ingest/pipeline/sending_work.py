"""What a worker does for a model that goes to a service: it finds the files, under the usual rules."""

import posixpath
from pathlib import Path
from typing import cast

from ingest.pipeline.bundle_work import open_files
from ingest.pipeline.orders import Order, Share
from ingest.pipeline.work import StampedFiles
from ingest.processes.conversation import Conversation
from ingest.registry.manifest import own_path
from ingest.sources.inputs import Bundle
from ingest.sources.scans import locations_of
from ingest.sources.selection import is_onnx
from ingest.wire.locations import data_locations
from ingest.wire.model import scan
from ingest.wire.sources import FileSource


def files_to_send(order: Order, talk: Conversation) -> dict[str, FileSource]:
    """By their paths in the upload. A lone model's own file is first."""
    talk.on_phase("scan")
    where = order.input
    if isinstance(where.form, Bundle):
        return _of_bundle(order, where.form)
    if where.form == "graph":
        return {path.name: FileSource(path) for path in Path(where.path).iterdir()}
    model = FileSource(Path(where.path))
    if where.form == "lone-file":
        model.folders = ()
    finder = StampedFiles(model, order.options.data_roots, where.stamps)
    locations = data_locations(scan(model, order.options.limits).payloads)
    return {own_path(locations): model} | {at: cast(FileSource, finder.open(at)) for at in locations}


def _of_bundle(order: Order, bundle: Bundle) -> dict[str, FileSource]:
    parts = tuple(filter(is_onnx, bundle.files))
    others = tuple(path for path in bundle.files if not is_onnx(path))
    files, roots = open_files(order, bundle, Share(parts, others, 0), mapped=False)
    for part in parts:
        finder = StampedFiles(files[part], roots, bundle.stamps)
        for location in locations_of(f"{bundle.folder}/{part}", order.options.limits):
            path = posixpath.normpath(posixpath.join(posixpath.dirname(part), location))
            files.setdefault(path, cast(FileSource, finder.open(location)))
    return files
