"""`onnx-ingest cost`."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

import click

from workers.cli.common import command, part_flag
from workers.cli.output import plural, say, say_json, say_table, size
from workers.config import Settings, parse_dims

if TYPE_CHECKING:
    from ingest import Cost
    from ingest.ir import Dim

_LARGEST_OPERATORS = 10
_LONGEST_FORMULA = 160


@command()
@click.argument("ref")
@click.option("--dim", "sizes", multiple=True, metavar="NAME=SIZE", help="Give an input dim a size.")
@part_flag
def cost(settings: Settings, as_json: bool, ref: str, sizes: tuple[str, ...], part: str | None) -> None:
    """Count a version's parameters, multiply-accumulates and activation memory."""
    model = settings.open_registry().open(ref)
    found = model.part(part).cost(parse_dims(sizes, "--dim"))
    if as_json:
        say_json({"name": model.name, "version": model.version, **found.as_json()})
    else:
        say(model.manifest.ref)
        _print(found)


def _print(found: Cost) -> None:
    peak = found.peak_bytes
    at_least = (
        "at least " if found.macs is not None and any(gap.figure == "macs" for gap in found.gaps) else ""
    )
    figures = [
        ("parameters", _figure(found.parameters)),
        ("weights", size(found.weight_bytes)),
        ("multiply-accumulates", at_least + _figure(found.macs)),
        ("peak activations", size(peak) if isinstance(peak, int) else _figure(peak, " bytes")),
    ]
    say_table(figures, indent="  ")
    if rows := [row for row in found.operators if row.macs or row.parameters][:_LARGEST_OPERATORS]:
        cells = [
            (row.operator, _figure(row.parameters), size(row.weight_bytes), _figure(row.macs)) for row in rows
        ]
        say()
        right = (1, 2) if found.open_dims else (1, 2, 3)
        say_table([("OPERATOR", "PARAMETERS", "WEIGHTS", "MULTIPLY-ACCUMULATES"), *cells], right=right)
    if found.gaps:
        say()
        say("uncounted")
        gaps = [(gap.operator, plural(gap.nodes, "node"), gap.figure, gap.reason) for gap in found.gaps]
        say_table(gaps, right=(1,), indent="  ")
    if found.open_dims:
        say()
        say(f"for numbers, give --dim NAME=SIZE for: {', '.join(found.open_dims)}")


def _figure(count: Dim | None, unit: str = "") -> str:
    if count is None:
        return "unknown"
    if isinstance(count, int):
        return f"{count:,}"
    return textwrap.shorten(f"{count}{unit}", _LONGEST_FORMULA, placeholder=" ... (all in --json)")
