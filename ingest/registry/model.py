"""One published version."""

from __future__ import annotations

import os
import posixpath
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from ingest.errors import Code, IngestError
from ingest.options import Dialect, Opset, Options, ServingLayout
from ingest.registry.async_form import AsyncForm, blocking_form
from ingest.registry.contents import Contents
from ingest.registry.format.manifest import MODEL_PATH, Description, Manifest, PartManifest
from ingest.registry.part import Part
from ingest.storage.outputs import write_folder
from ingest.storage.parallel import cached_property

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from contextlib import AbstractContextManager

    from ingest.check import Report
    from ingest.export.dialects import Operators
    from ingest.ir import Graph
    from ingest.registry.original import OriginalFile


class Model(Part):
    """A version of a model, as `Registry.open` gives it. If it has one part, it answers for that itself."""

    def __init__(self, contents: Contents) -> None:
        self.manifest = contents.record.manifest
        own, *others = self.manifest.parts or [file.path for file in self.manifest.files[:1]] or [MODEL_PATH]
        super().__init__(contents, None if others else own)

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def version(self) -> int:
        return self.manifest.version

    @property
    def aliases(self) -> list[str]:
        return self._contents.history.labels().aliases_of(self.version)

    @property
    def tags(self) -> dict[str, str]:
        return self._contents.history.labels().tags.get(self.version, {})

    @property
    def options(self) -> Options:
        """The options with which the version was made."""
        try:
            return msgspec.convert(self.manifest.provenance.options, Options)
        except msgspec.ValidationError as error:
            message = f"{self.manifest.ref} was made with options that this release lacks: {error}"
            raise IngestError(Code.INVALID_OPTION, message) from None

    @cached_property
    def parts(self) -> dict[str, Part]:
        """Each ONNX file by its path. A lone model's is `model.onnx`."""
        return {path: Part(self._contents, path) for path in self.manifest.parts or [self.path]}

    def part(self, path: str | None = None) -> Part:
        """The part at `path`, or with None the only one."""
        if (found := self.parts.get(self.path if path is None else posixpath.normpath(path))) is None:
            problem = f"{self.manifest.ref} has no part {path!r}: choose one of {', '.join(self.parts)}"
            raise IngestError(Code.NOT_FOUND, problem)
        return found

    def manifest_of(self, part: str | None) -> Manifest:
        """The manifest, or with `part` as it would be if the bundle had only that one and its data files."""
        if part is None or not isinstance(own := self.part(part).description, PartManifest):
            return self.manifest
        part = self.part(part).path
        origin = {"producer": own.producer, "ir_version": own.ir_version, "opsets": own.opsets}
        return msgspec.structs.replace(
            self.manifest,
            **{field: getattr(own, field) for field in Description.__struct_fields__},
            provenance=msgspec.structs.replace(self.manifest.provenance, **origin),
            files=[file for file in self.manifest.files if file.path in (part, *own.data_files)],
            parts={part: own},
        )

    @cached_property
    def files(self) -> dict[str, OriginalFile]:
        """Every source file by its path, to be read without writing it out. A lone model's own is first."""
        from ingest.registry.original import files_of

        return files_of(self._contents)

    @cached_property
    def graph(self) -> Graph:
        """The IR of the only part, and the same object, so that an export or a check sees an edit of it."""
        return self.part().graph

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
        on_error: Callable[[IngestError], None] | None = None,
    ) -> Report:
        """Check each part, though `inputs` fit only one. `on_error` hears of those that cannot be checked."""
        from ingest.export.dialects import operator_names

        against = against and blocking_form(against)
        names = None if operators is None else operator_names(operators)  # once: it may be an iterator
        check = partial(
            Part.check,
            tolerance=tolerance,
            seed=seed,
            opset=opset,
            standard=standard,
            operators=names,
            against=against,
        )
        if len(self.parts) == 1 or inputs:
            return check(self.part(), inputs, sizes=sizes)
        from ingest.check.parts import check_parts, with_unpaired

        others = against.parts if isinstance(against, Model) else self.parts
        graphs = {path: part.graph for path, part in self.parts.items() if path in others}
        report = check_parts(
            graphs, lambda path, own: check(self.parts[path], sizes=own), sizes or {}, on_error
        )
        models = (self, against) if isinstance(against, Model) else ()
        return with_unpaired(
            report, {path: one.manifest.ref for one in models for path in one.parts if path not in graphs}
        )

    def _counterpart(self, path: str) -> Part:
        return self.part(path if len(self.parts) > 1 else None)

    @cached_property
    def parameters(self) -> int:
        """The parameters of all parts, with a tensor that they share counted once."""
        if self.manifest.parameters is not None:
            return self.manifest.parameters
        from ingest.cost import count_parameters

        return count_parameters(*(part.graph for part in self.parts.values()))

    @property
    def non_standard_operators(self) -> list[str]:
        return sorted({name for part in self.parts.values() for name in part.non_standard_operators})

    def fetching(self, *, pinned: bool = False) -> AbstractContextManager[None]:
        return self._contents.fetching((weight.digest for weight in self.manifest.weights), pinned=pinned)

    def _write(
        self,
        path: str | os.PathLike[str],
        dialect: Dialect | None,
        *,
        single_file: bool = False,
        layout: ServingLayout | None = None,
    ) -> None:
        if layout is not None or not self.manifest.is_bundle:
            self.part()._write(path, dialect, single_file=single_file, layout=layout)
        elif dialect is None:
            write_folder(path, {name: file.chunks() for name, file in self.files.items()})
        else:
            from ingest.registry.exports import exported_files

            with self.fetching():
                files = exported_files(self.parts, self.files, single_file=single_file, dialect=dialect)
                write_folder(path, {name: file.chunks for name, file in files.items()})

    def __repr__(self) -> str:
        return f"<model {self.manifest.ref!r}>"
