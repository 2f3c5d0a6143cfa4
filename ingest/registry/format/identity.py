"""What makes two versions the same: their files and their IRs, not how they were made or where they lie."""

from collections.abc import Iterable, Mapping

import msgspec
from blake3 import blake3

from ingest.registry.format.documents import digest_of
from ingest.registry.format.manifest import File


class _Ir(msgspec.Struct):
    info: msgspec.Raw
    graph: msgspec.Raw


def ir_digest(graph_json: bytes) -> str:
    """The digest of an IR, without its warnings and its counts of passes."""
    model = msgspec.json.decode(graph_json, type=_Ir)
    hasher = blake3()
    for text in (model.info, model.graph):  # not joined, since a tree ensemble's is very long
        hasher.update(memoryview(text)).update(b"\n")
    return hasher.hexdigest()


def version_digest(files: Iterable[File], irs: Mapping[str, str], *, is_bundle: bool) -> str:
    """`irs` has the `ir_digest` of each part, by path."""
    contents = sorted((file.path, file.digest) for file in files)
    return digest_of(msgspec.json.encode([is_bundle, contents, sorted(irs.items())]))
