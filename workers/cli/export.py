"""`onnx-ingest export`."""

from typing import Any

import click

from ingest import Model
from ingest.registry.contents import Contents
from ingest.registry.refs import outlasting_removal
from workers.cli.common import command, export_flags
from workers.cli.output import note, say, say_json
from workers.config import Settings
from workers.exports import Export, row_of


@command()
@click.argument("ref")
@click.argument("out", metavar="OUT")
@export_flags
def export(settings: Settings, as_json: bool, ref: str, out: str, **flags: Any) -> None:
    """Write a version's IR as ONNX, or its source files. For a bundle or a layout, OUT is a new folder."""
    if out == "-":
        raise click.UsageError("an export may be several files, so it cannot go to standard output")
    asked = Export.checked(settings, **flags)

    def write(version: Contents) -> Model:
        asked.write(model := Model(version), out)
        return model

    model = outlasting_removal(settings.open_registry().repository, ref, write)
    is_for_an_opset = asked.dialect and asked.dialect.opset is not None and not asked.dialect.limits_operators
    left = asked.subject(model).non_standard_operators if is_for_an_opset else []
    if as_json:
        row = row_of(model.manifest, out)
        say_json(row | {"non_standard": left} if left else row)
    else:
        say(f"exported {model.manifest.ref} to {out}")
        if left:
            note(f"it keeps operators that are not ONNX's own, unless you pass --standard: {', '.join(left)}")
