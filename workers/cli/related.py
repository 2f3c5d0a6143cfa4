"""`onnx-ingest related`."""

import click

from ingest import IngestError
from workers.cli.common import command, status_after
from workers.cli.output import note, say_json, say_table
from workers.config import Settings


@command()
@click.argument("ref")
def related(settings: Settings, as_json: bool, ref: str) -> int:
    """Find a version's copies, variants and fine-tunes, and the models with its graph."""
    errors: list[IngestError] = []
    rows = settings.open_registry().related(ref, on_error=errors.append)
    if as_json:
        for row in rows:
            say_json(row)
    elif rows:
        cells = ([row["name"], row["version"], row["relation"], f"{row['share']:.0%}"] for row in rows)
        say_table([["NAME", "VERSION", "RELATION", "SHARE"], *cells], right=(1, 3))
    else:
        note(f"no other version is related to {ref}")
    return status_after(errors)
