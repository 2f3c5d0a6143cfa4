"""`onnx-ingest export`."""

from pathlib import Path
from typing import get_args

import click

from ingest import Model
from ingest.options import ServingLayout, checked_opset
from ingest.registry.contents import Contents
from ingest.registry.refs import outlasting_removal
from workers.cli.common import command, dialect_flags, part_flag
from workers.cli.output import note, say, say_json
from workers.config import Settings


@command()
@click.argument("ref")
@click.argument("out", metavar="OUT")
@part_flag
@click.option("--original", is_flag=True, help="The source's files, byte for byte.")
@dialect_flags
@click.option("--single-file", is_flag=True, help="Keep large weights in the ONNX file too.")
@click.option(
    "--layout",
    type=click.Choice(get_args(ServingLayout)),
    help="Write a folder for this model server, or a NumPy module.",
)
def export(
    settings: Settings,
    as_json: bool,
    ref: str,
    out: str,
    part: str | None,
    original: bool,
    single_file: bool,
    opset: str | None,
    standard: bool,
    operators: Path | None,
    layout: ServingLayout | None,
) -> None:
    """Write a version's IR as ONNX, or its source files. For a bundle or a layout, OUT is a new folder."""
    if out == "-":
        raise click.UsageError("an export may be several files, so it cannot go to standard output")
    has_opset = not original and layout != "numpy"
    chosen = checked_opset(settings.export_opset if opset is None and has_opset else opset)

    def write(version: Contents) -> tuple[Model, list[str]]:
        model = Model(version)
        exported = model if part is None else model.part(part)
        exported.export(
            out,
            original=original,
            single_file=single_file,
            opset=chosen,
            standard=standard,
            operators=operators,
            layout=layout,
        )
        is_for_an_opset = chosen is not None and not (original or standard or operators)
        return model, exported.non_standard_operators if is_for_an_opset else []

    model, left = outlasting_removal(settings.open_registry().repository, ref, write)
    if as_json:
        row = {"name": model.name, "version": model.version, "path": out}
        say_json(row | {"non_standard": left} if left else row)
    else:
        say(f"exported {model.manifest.ref} to {out}")
        if left:
            note(f"it keeps operators that are not ONNX's own, unless you pass --standard: {', '.join(left)}")
