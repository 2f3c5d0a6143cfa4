"""`onnx-ingest export`."""

from typing import get_args

import click

from ingest import Model
from ingest.options import ServingLayout, checked_opset
from ingest.registry.contents import Contents
from ingest.registry.refs import outlasting_removal
from workers.cli.common import command, part_flag
from workers.cli.output import say, say_json
from workers.config import Settings


@command()
@click.argument("ref")
@click.argument("out", metavar="OUT")
@part_flag
@click.option("--original", is_flag=True, help="The source's files, byte for byte.")
@click.option(
    "--opset", metavar="N|source", help="The opset: from 11 up, or the source's, as is best for deployment."
)
@click.option("--single-file", is_flag=True, help="Keep large weights in the ONNX file too.")
@click.option(
    "--layout", type=click.Choice(get_args(ServingLayout)), help="Write a folder for this model server."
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
    layout: ServingLayout | None,
) -> None:
    """Write a version's IR as ONNX, or its source files. For a bundle or a layout, OUT is a new folder."""
    if out == "-":
        raise click.UsageError("an export may be several files, so it cannot go to standard output")
    chosen = checked_opset(settings.export_opset if opset is None and not original else opset)

    def write(version: Contents) -> Model:
        model = Model(version)
        (model if part is None else model.part(part)).export(
            out, original=original, single_file=single_file, opset=chosen, layout=layout
        )
        return model

    model = outlasting_removal(settings.open_registry().catalog, ref, write)
    if as_json:
        say_json({"name": model.name, "version": model.version, "path": out})
    else:
        say(f"exported {model.manifest.ref} to {out}")
