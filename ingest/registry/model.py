"""One published version."""

from __future__ import annotations

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from ingest.errors import Code, IngestError
from ingest.options import Options
from ingest.registry.contents import Contents
from ingest.registry.manifest import MODEL_PATH
from ingest.registry.part import Part, replaceable

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from ingest.check import Report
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
        """That part, or with None the only one."""
        if (found := self.parts.get(self.path if path is None else path)) is None:
            problem = f"{self.manifest.ref} has no part {path!r}: choose one of {', '.join(self.parts)}"
            raise IngestError(Code.NOT_FOUND, problem)
        return found

    @cached_property
    def files(self) -> dict[str, OriginalFile]:
        """Every source file by its path, to be read without writing it out. A lone model's own is first."""
        from ingest.registry.original import files_of

        return files_of(self._contents)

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
        if not self.files:
            raise IngestError(Code.NO_ORIGINAL, f"{self.manifest.ref} was added as a graph, not from files")
        return list(self.files.values())

    def export(
        self, path: str | os.PathLike[str], *, original: bool = False, single_file: bool = False
    ) -> None:
        """Write the IR as ONNX, or with `original` the source's files, byte for byte."""
        if not original:
            return super().export(path, single_file=single_file)
        if single_file:
            raise IngestError(
                Code.INVALID_OPTION, "the original keeps its own files, so it cannot be made one"
            )
        from ingest.registry.original import write_original

        target = replaceable(path)
        return write_original(self.original_files(), target)

    def __repr__(self) -> str:
        return f"<model {self.manifest.ref!r}>"
