"""One published version. Its heavy parts, and the packages that they need, load on first use."""

from __future__ import annotations

import os
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ingest.errors import Code, IngestError
from ingest.registry.history import GRAPH, RECIPE, History
from ingest.registry.manifest import Manifest
from ingest.registry.recipe import Recipe
from ingest.store.arrays import Store

if TYPE_CHECKING:
    from ingest.ir import Graph
    from ingest.registry.original import OriginalFile


class Model:
    """A version of a model, as `Registry.open` gives it."""

    def __init__(self, store: Store, history: History, manifest: Manifest) -> None:
        self._store = store
        self._history = history
        self.manifest = manifest

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def version(self) -> int:
        return self.manifest.version

    @property
    def aliases(self) -> list[str]:
        return self._history.labels().aliases_of(self.version)

    @property
    def tags(self) -> dict[str, str]:
        return self._history.labels().tags.get(self.version, {})

    def graph_json(self) -> bytes:
        """The IR in its JSON form."""
        return self._history.read(self.version, GRAPH, self.manifest.graph_digest)

    @cached_property
    def graph(self) -> Graph:
        """The IR. Its large constants stay in the store until they are read."""
        from ingest.ir.decode import decode
        from ingest.ops.catalog import make_operator
        from ingest.store.reading import StoredData

        return decode(self.graph_json(), make_operator, partial(StoredData, self._store))

    def original_files(self) -> list[OriginalFile]:
        """The source's model file and then its data files, to be read without writing them out."""
        from ingest.registry.original import OriginalFile

        if (digest := self.manifest.recipe_digest) is None:
            raise IngestError(Code.NO_ORIGINAL, f"{self.manifest.ref} was added as a graph, not from files")
        recipe = msgspec.json.decode(self._history.read(self.version, RECIPE, digest), type=Recipe)
        return [OriginalFile(self._store, file) for file in recipe.files]

    def export(
        self, path: str | os.PathLike[str], *, original: bool = False, single_file: bool = False
    ) -> None:
        """Write the IR as ONNX, or with `original` the source's files, byte for byte."""
        if original and single_file:
            raise IngestError(
                Code.INVALID_OPTION, "the original keeps its own files, so it cannot be made one"
            )
        if original:
            from ingest.registry.original import write_original

            write_original(self.original_files(), Path(path))
        else:
            from ingest.export import write_onnx

            write_onnx(self.graph, Path(path), single_file=single_file)

    def __repr__(self) -> str:
        return f"<model {self.manifest.ref!r}>"
