"""What the flags of `export` and `follow` ask for."""

import posixpath
from pathlib import Path
from typing import Self

import msgspec

from ingest import Manifest, Model, Part
from ingest.options import ANY_DIALECT, Dialect, ServingLayout, checked_opset
from ingest.registry.part import export_dialect
from ingest.version import VERSION
from workers.config import Settings


class Export(msgspec.Struct, frozen=True):
    """One way to export any version."""

    part: str | None
    dialect: Dialect | None
    """None for the original."""
    single_file: bool
    layout: ServingLayout | None

    @classmethod
    def checked(
        cls,
        settings: Settings,
        part: str | None,
        original: bool,
        single_file: bool,
        opset: str | None,
        standard: bool,
        operators: Path | None,
        layout: ServingLayout | None,
    ) -> Self:
        has_opset = not original and layout != "numpy"
        chosen = checked_opset(settings.export_opset if opset is None and has_opset else opset)
        dialect = export_dialect(original, single_file, chosen, standard, operators, layout)
        return cls(part, dialect, single_file, layout)

    def subject(self, model: Model) -> Part:
        return model if self.part is None else model.part(self.part)

    def write(self, model: Model, out: str | Path) -> None:
        dialect = self.dialect or ANY_DIALECT
        self.subject(model).export(
            out,
            original=self.dialect is None,
            single_file=self.single_file,
            opset=dialect.opset,
            standard=dialect.standard,
            operators=dialect.operators,
            layout=self.layout,
        )

    def write_into(self, model: Model, folder: Path) -> None:
        """Fill an empty folder, also with an export that is a file."""
        is_folder = self.layout or (model.manifest.is_bundle and self.part is None)
        self.write(model, folder if is_folder else folder / posixpath.basename(self.subject(model).path))

    def key(self, manifest: Manifest) -> str:
        """Equal for two exports that write the same files."""
        release = None if self.dialect is None and self.layout is None else VERSION
        return msgspec.json.encode([manifest.ref, manifest.digest, self, release], order="sorted").decode()


def row_of(manifest: Manifest, path: str) -> dict[str, object]:
    """What `--json` prints of an export."""
    return {"name": manifest.name, "version": manifest.version, "digest": manifest.digest, "path": path}
