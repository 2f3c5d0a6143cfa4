"""The functions that run in reader processes. They encode their own JSON, which is slow for long lists."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import msgspec

from ingest import Code, IngestError, Model, Part, Registry
from ingest.buffers import STREAM_BYTES, regrouped
from ingest.ir import TensorData
from ingest.options import Dialect
from ingest.registry.format.manifest import MODEL_PATH
from ingest.tensor_store.stored_data import StoredData
from workers.service.downloads import Download, Label, as_tar, of_bytes
from workers.service.schema import Form, Sharer, Sharing, Tensor

_SHARERS_LISTED = 20

_chunks: Iterator[bytes] = iter(())


class Pinned(NamedTuple):
    """A version by its number and digest, so that a moved alias does not change what is read."""

    registry: Registry
    ref: str
    digest: str
    part: str | None = None


@lru_cache(1)  # a client tends to ask for one tensor after the other
def _open(version: Pinned) -> Model:
    return version.registry.open(version.ref)


def _part(version: Pinned) -> Part:
    return _open(version._replace(part=None)).part(version.part)


def begin_download(task: Callable[[], Download]) -> Label:
    global _chunks
    download = task()
    _chunks = regrouped(download.chunks, STREAM_BYTES)
    return download.label


def next_chunk() -> bytes:
    return next(_chunks, b"")


def ir(version: Pinned) -> Download:
    text = _part(version).graph_json()
    return Download(Label(len(text), ".json", "application/json"), [text])


def export(version: Pinned, form: Form, asked: Dialect) -> Download:
    from ingest.export import linked_onnx, stream_onnx
    from ingest.export.dialects import checked_dialect
    from ingest.registry.exports import exported_files

    dialect = checked_dialect(asked.opset, asked.standard, asked.operators)
    if form in ("auto", "tar") and version.part is None and (model := _open(version)).manifest.is_bundle:
        made = exported_files(model.parts, model.files, dialect=dialect)
        return as_tar({path: Download(Label(size), chunks) for path, (size, chunks) in made.items()})
    graph = _part(version).graph
    if form in ("auto", "file"):
        try:
            size, chunks = stream_onnx(graph, dialect=dialect)
            return Download(Label(size), chunks)
        except IngestError as error:
            if form == "file" or error.code is not Code.LIMIT_EXCEEDED:
                raise
    weights: dict[str, TensorData] = {}

    def locate(data: TensorData) -> tuple[str, int]:
        weights[location := f"weights/{data.base.key}"] = data
        return location, 0

    content = linked_onnx(graph, locate, dialect=dialect)
    if form == "graph":
        return of_bytes(content)
    files = {location: Download(Label(data.nbytes), data.chunks()) for location, data in weights.items()}
    return as_tar({MODEL_PATH: of_bytes(content), **files})


def numpy_module(version: Pinned) -> Download:
    from ingest.codegen.numpy_module import module_files

    files = module_files(_part(version).graph)
    return as_tar({name: Download(Label(file.size), file.chunks()) for name, file in files.items()})


def _described(name: str, data: TensorData, part: str | None = None) -> Tensor:
    return Tensor(name, str(data.dtype), data.shape, data.nbytes, part)


def tensors(version: Pinned) -> bytes:
    model = _open(version._replace(part=None))
    parts = model.parts.values() if version.part is None else [model.part(version.part)]
    paths = {part: part.path if model.manifest.is_bundle else None for part in parts}
    return msgspec.json.encode(
        [_described(*item, paths[part]) for part in parts for item in part.tensors.items()]
    )


def tensor(version: Pinned, name: str) -> tuple[Tensor, StoredData | bytes]:
    """A tensor's description, with its place in the store, or with its bytes if it is kept in the graph."""
    if (data := _part(version).tensors.get(name)) is None:
        raise IngestError(Code.NOT_FOUND, f"{version.ref} has no tensor {name!r}")
    return _described(name, data), data if isinstance(data, StoredData) else data.tobytes()


def weight(version: Pinned, digest: str) -> StoredData:
    """A tensor of any part, by the digest under which it is stored."""
    for part in _open(version._replace(part=None)).parts.values():
        if any(each.digest == digest for each in part.description.weights):
            for data in part.tensors.values():
                if isinstance(data, StoredData) and data.address == digest:
                    return data
    raise IngestError(Code.NOT_FOUND, f"{version.ref} has no weight with the digest {digest!r}")


def diff(first: Pinned, second: Pinned) -> bytes:
    return msgspec.json.encode(first.registry.diff(first.ref, second.ref, part=second.part))


def cost(version: Pinned, sizes: dict[str, int]) -> bytes:
    return msgspec.json.encode(_part(version).cost(sizes).as_json())


def related(version: Pinned) -> bytes:
    return msgspec.json.encode(version.registry.related(version.ref, on_error=lambda error: None))


def sharing(version: Pinned) -> bytes:
    sizes = {weight.digest: weight.nbytes for weight in _open(version).manifest_of(version.part).weights}
    users: Counter[str] = Counter()
    sharers = []
    if sizes:
        for other in version.registry.list(all_versions=True, on_error=lambda error: None):
            if other.ref != version.ref and (common := sizes.keys() & other.arrays):
                users.update(common)
                sharers.append(Sharer(other.ref, len(common), sum(sizes[digest] for digest in common)))
    largest = heapq.nlargest(_SHARERS_LISTED, sharers, key=lambda sharer: sharer.nbytes)
    return msgspec.json.encode(Sharing(sum(sizes[digest] for digest in users), len(sharers), largest, users))
