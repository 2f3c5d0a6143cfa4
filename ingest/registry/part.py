"""One ONNX file of a version. Its heavy parts, and the packages that they need, load on first use."""

from __future__ import annotations

import os
import posixpath
from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from ingest.errors import Code, IngestError
from ingest.heap import postpone_full_collection
from ingest.net.urls import check_local
from ingest.options import Dialect, Opset, ServingLayout
from ingest.registry.async_form import AsyncForm, blocking_form
from ingest.registry.contents import Contents
from ingest.registry.format.manifest import Description, PartManifest
from ingest.storage.parallel import cached_property

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from onnxruntime import SessionOptions
    from zarr import Group

    from ingest.check import Report, Side
    from ingest.cost import Cost
    from ingest.export.dialects import Operators
    from ingest.ir import Graph, TensorData
    from ingest.registry.original import OriginalFile
    from ingest.registry.session import Session

_LARGE_GRAPH_BYTES = 1 << 21
_BYTES_AN_OBJECT = 8  # decoding makes an object for every 15 to 25 bytes of JSON, so this leaves a margin


class Part:
    """An IR with its weights."""

    def __init__(self, contents: Contents, path: str | None) -> None:
        self._contents = contents
        self._path = path

    @property
    def path(self) -> str:
        """Where the ONNX file lies among the version's files."""
        if self._path is None:
            manifest = self._contents.record.manifest
            problem = (
                f"{manifest.ref} has {len(manifest.parts)} parts: choose one of {', '.join(manifest.parts)}"
            )
            raise IngestError(Code.INVALID_OPTION, problem)
        return self._path

    @property
    def description(self) -> Description:
        """What the manifest says of this IR."""
        manifest = self._contents.record.manifest
        return manifest.parts[self.path] if manifest.is_bundle else manifest

    def graph_json(self) -> bytes:
        """The IR in its JSON form."""
        return self._contents.document(self.description.graph_digest)

    @cached_property
    def graph(self) -> Graph:
        """The IR. Its large constants stay in the store until they are read."""
        from ingest.ir.decode import decode
        from ingest.ops.catalog import make_operator

        if len(text := self.graph_json()) > _LARGE_GRAPH_BYTES:
            postpone_full_collection(len(text) // _BYTES_AN_OBJECT)
        return decode(text, make_operator, self._contents.tensor)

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
        from ingest.tensor_store.group import open_group

        return open_group(self.tensors)

    def fetching(self, *, pinned: bool = False) -> AbstractContextManager[None]:
        """For a block that reads all weights: those of a remote registry come down side by side."""
        return self._contents.fetching((weight.digest for weight in self.description.weights), pinned=pinned)

    def session(self, /, sess_options: SessionOptions | None = None, **arguments: Any) -> Session:
        """An `onnxruntime.InferenceSession` with these arguments, which takes its weights from the store."""
        from ingest.registry.session import open_session

        with self.fetching(pinned=True):
            return open_session(
                self._contents.store.path, self.graph, self.tensors.values(), sess_options, **arguments
            )

    def check(
        self,
        inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        *,
        sizes: Mapping[str, int] | None = None,
        tolerance: float = 1e-3,
        seed: int = 0,
        opset: Opset = None,
        standard: bool = False,
        operators: Operators | None = None,
        against: Part | AsyncForm[Part] | None = None,
    ) -> Report:
        """Run an export in onnxruntime, on `inputs` or generated ones.

        It is compared with the original, or with the export of the model or part `against`.
        """
        from ingest.check import check_model, check_pair
        from ingest.export.dialects import checked_dialect

        dialect = checked_dialect(opset, standard, operators)
        if against is None:
            return check_model(self, inputs, sizes=sizes, tolerance=tolerance, seed=seed, dialect=dialect)
        sides = self._as_side(), blocking_form(against)._counterpart(self.path)._as_side()
        return check_pair(*sides, inputs, sizes=sizes, tolerance=tolerance, seed=seed, dialect=dialect)

    def _counterpart(self, path: str) -> Part:
        """What to compare another version's part at `path` with."""
        return self

    def _as_side(self) -> Side:
        from ingest.check import Side

        manifest = self._contents.record.manifest
        variant = manifest.provenance.variant
        names = variant.first_names.get(self.path if manifest.is_bundle else "", {}) if variant else {}
        return Side(self, manifest.ref, names, is_cut=bool(variant and variant.is_cut))

    @cached_property
    def parameters(self) -> int:
        """How many the weights hold, as `cost` counts them."""
        if (counted := self.description.parameters) is not None:
            return counted
        from ingest.cost import count_parameters

        return count_parameters(self.graph)

    @property
    def non_standard_operators(self) -> list[str]:
        """Those that ONNX does not define, and that only an export with `standard` is sure to be without."""
        from ingest.export.dialects import non_standard

        return non_standard(self.description.operators)

    def cost(self, dims: Mapping[str, int] | None = None) -> Cost:
        """Parameters, weight bytes, multiply-accumulates and peak memory, with these sizes of input dims."""
        from ingest.cost import cost_of

        return cost_of(self.graph, dims)

    def original_files(self) -> list[OriginalFile]:
        """The source's ONNX file and then its data files, each with its `location` as seen from that file."""
        from ingest.registry.original import files_of

        if not (files := files_of(self._contents)):
            ref = self._contents.record.manifest.ref
            raise IngestError(
                Code.NO_ORIGINAL, f"{ref} has no source files, since an old release made it from a Graph"
            )
        if not isinstance(self.description, PartManifest):
            return list(files.values())
        own = [files[path] for path in (self.path, *self.description.data_files)]
        for file in own:
            file.location = posixpath.relpath(f"/{file.path}", posixpath.dirname(f"/{self.path}"))
        return own

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        original: bool = False,
        single_file: bool = False,
        opset: Opset = None,
        standard: bool = False,
        operators: Operators | None = None,
        layout: ServingLayout | None = None,
    ) -> None:
        """Write the IR as ONNX, or with `original` the source's files.

        With `standard` it has only ONNX's own operators, and with `operators` only those. For a `layout` or
        a bundle, `path` is a folder.
        """
        dialect = export_dialect(original, single_file, opset, standard, operators, layout)
        self._write(path, dialect, single_file=single_file, layout=layout)

    def _write(
        self,
        path: str | os.PathLike[str],
        dialect: Dialect | None,
        *,
        single_file: bool = False,
        layout: ServingLayout | None = None,
    ) -> None:
        """`export` in a dialect that is checked already. None stands for the original."""
        if layout is not None:
            from ingest.registry.deployment import write_layout

            manifest = self._contents.record.manifest
            write_layout(layout, self, manifest, path, dialect, single_file=single_file)
        elif dialect is None:
            from ingest.registry.original import write_original

            write_original(self.original_files(), replaceable(path))
        else:
            from ingest.export import write_onnx

            target = replaceable(path)
            with self.fetching():
                write_onnx(self.graph, target, single_file=single_file, dialect=dialect)

    def __repr__(self) -> str:
        return f"<part {self._path!r} of {self._contents.record.manifest.ref!r}>"


def export_dialect(
    original: bool,
    single_file: bool,
    opset: Opset,
    standard: bool,
    operators: Operators | None,
    layout: ServingLayout | None,
) -> Dialect | None:
    """Checks the arguments of an export. None for the original, which lacks what only the IR can give."""
    if layout not in (None, *(known := get_args(ServingLayout))):
        raise IngestError(Code.INVALID_OPTION, f"the layout must be {' or '.join(known)}, not {layout!r}")
    if layout == "numpy" and (
        original or single_file or opset is not None or standard or operators is not None
    ):
        options = "--original, --single-file, --opset, --standard or --operators"
        raise IngestError(Code.INVALID_OPTION, f"a NumPy module is no ONNX file, so it takes no {options}")
    if not original:
        from ingest.export.dialects import checked_dialect

        return checked_dialect(opset, standard, operators)
    if single_file:
        raise IngestError(Code.INVALID_OPTION, "the original keeps its own files, so it cannot be made one")
    if opset not in (None, "source"):
        raise IngestError(Code.INVALID_OPTION, "the original keeps its own opset")
    if standard or operators is not None:
        raise IngestError(Code.INVALID_OPTION, "the original keeps its own operators")
    return None


def replaceable(path: str | os.PathLike[str]) -> Path:
    """An export is renamed into place, which would destroy a device, a pipe or a link such as /dev/stdout."""
    check_local(given := os.fspath(path), "an export")
    is_special = os.path.islink(given) or (os.path.exists(given) and not os.path.isfile(given))
    if is_special or not os.path.basename(given):
        problem = f"cannot export to {given!r}: name a regular file, not a folder, a link or a device"
        raise IngestError(Code.INVALID_OPTION, problem)
    return Path(given)
