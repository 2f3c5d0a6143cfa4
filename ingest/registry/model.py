"""One published version. Its heavy parts, and the packages that they need, load on first use."""

from __future__ import annotations

import os
from collections import Counter
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ingest.errors import Code, IngestError
from ingest.options import Options
from ingest.registry.history import GRAPH, RECIPE, History
from ingest.registry.manifest import Manifest
from ingest.registry.recipe import Recipe
from ingest.storage.places import check_local
from ingest.store.arrays import Store

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from onnxruntime import SessionOptions
    from zarr import Group

    from ingest.check import Report
    from ingest.ir import Graph, TensorData
    from ingest.registry.original import OriginalFile
    from ingest.registry.session import Session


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

    @property
    def options(self) -> Options:
        """The options with which the version was made."""
        try:
            return msgspec.convert(self.manifest.provenance.options, Options)
        except msgspec.ValidationError as error:
            message = f"{self.manifest.ref} was made with options that this release lacks: {error}"
            raise IngestError(Code.INVALID_OPTION, message) from None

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

    @cached_property
    def tensors(self) -> dict[str, TensorData]:
        """Every constant and input default by name. Where subgraphs repeat a name, it gets `#2` and so on."""
        graphs = [self.graph, *(graph for node in self.graph.walk() for graph in node.op.subgraphs())]
        tensors: dict[str, TensorData] = {}
        repeats: Counter[str] = Counter()
        for value in (value for graph in graphs for value in (*graph.inputs, *graph.constants)):
            if (data := value.data or value.default) is not None:
                name = value.name
                while name in tensors:
                    repeats[value.name] += 1
                    name = f"{value.name}#{repeats[value.name] + 1}"
                tensors[name] = data
        return tensors

    def zarr(self) -> Group:
        """`tensors` as a read-only zarr group. It lists a `/` in a name as `%2F`, and finds it both ways."""
        from ingest.store.group import open_group

        return open_group(self.tensors)

    def session(self, sess_options: SessionOptions | None = None, **arguments: Any) -> Session:
        """An `onnxruntime.InferenceSession` with these arguments, which takes its weights from the store."""
        from ingest.registry.session import open_session

        return open_session(self._store, self.graph, self.manifest.arrays, sess_options, **arguments)

    def check(
        self,
        inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        *,
        sizes: Mapping[str, int] | None = None,
        tolerance: float = 1e-3,
        seed: int = 0,
    ) -> Report:
        """Compare the original with the IR's export in onnxruntime, on `inputs` or on generated ones."""
        from ingest.check import check_model

        return check_model(self, inputs, sizes=sizes, tolerance=tolerance, seed=seed)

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
        target = _replaceable(path)
        if original:
            from ingest.registry.original import write_original

            write_original(self.original_files(), target)
        else:
            from ingest.export import write_onnx

            write_onnx(self.graph, target, single_file=single_file)

    def __repr__(self) -> str:
        return f"<model {self.manifest.ref!r}>"


def _replaceable(path: str | os.PathLike[str]) -> Path:
    """An export is renamed into place, which would destroy a device, a pipe or a link such as /dev/stdout."""
    check_local(given := os.fspath(path), "an export")
    is_special = os.path.islink(given) or (os.path.exists(given) and not os.path.isfile(given))
    if is_special or not os.path.basename(given):
        problem = f"cannot export to {given!r}: name a regular file, not a folder, a link or a device"
        raise IngestError(Code.INVALID_OPTION, problem)
    return Path(given)
