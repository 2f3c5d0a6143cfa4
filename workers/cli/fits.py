"""`onnx-ingest fits`."""

from collections import Counter
from pathlib import Path

import click

from ingest import IngestError
from ingest.options import checked_opset
from workers.cli.common import command, dialect_flags, status_after
from workers.cli.output import note, plural, say, say_json, say_table
from workers.config import Settings


@command()
@click.argument("pattern", required=False)
@dialect_flags
def fits(
    settings: Settings,
    as_json: bool,
    pattern: str | None,
    opset: str | None,
    standard: bool,
    operators: Path | None,
) -> int:
    """Tell which models would export with these flags, without writing anything."""
    errors: list[IngestError] = []
    rows = settings.open_registry().fits(
        pattern,
        opset=checked_opset(settings.export_opset if opset is None else opset),
        standard=standard,
        operators=operators,
        on_error=errors.append,
    )
    if as_json:
        for row in rows:
            say_json(row)
    elif rows:
        cells = (
            [
                row["name"],
                row["version"],
                "yes" if row["fits"] else "no",
                row["lowest_opset"] or "-",
                ", ".join(row["missing"]),
            ]
            for row in rows
        )
        say_table([["NAME", "VERSION", "FITS", "LOWEST OPSET", "MISSING"], *cells], right=(1, 3))
        say()
    tell = note if as_json or not rows else say
    if rows:
        tell(f"{sum(row['fits'] for row in rows):,} of {plural(len(rows), 'model')} would export")
    else:
        tell("no model matches" if pattern else "no models")
    for operator, count in Counter(sorted(name for row in rows for name in row["missing"])).most_common():
        tell(f"{operator} keeps out {plural(count, 'model')}")
    return status_after(errors)
