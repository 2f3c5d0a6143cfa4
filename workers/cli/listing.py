"""`onnx-ingest list`."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from ingest import IngestError
from workers.cli.common import command, status_after
from workers.cli.output import note, plural, say_csv, say_json, say_table, size
from workers.config import Settings
from workers.spreadsheet import as_text

_SHORT_DIGEST = 12
_USUAL = "name version parameters dtype opset nodes logical_bytes stored_bytes time digest"
_HEADINGS = {"logical_bytes": "SIZE", "stored_bytes": "STORED", "weight_bytes": "WEIGHTS", "time": "ADDED"}
_NUMBERS: dict[str, Callable[[int], str]] = {
    **dict.fromkeys(("version", "opset"), str),
    **dict.fromkeys(("nodes", "parameters"), "{:,}".format),
    **dict.fromkeys(("logical_bytes", "stored_bytes", "weight_bytes"), size),
}
_SHORTENED: dict[str, Callable[[Any], str]] = {
    "digest": lambda digest: digest[:_SHORT_DIGEST],
    "time": lambda moment: time.strftime("%Y-%m-%d %H:%M", time.localtime(moment.timestamp())),
}
_Row = dict[str, Any]


@command("list")
@click.argument("pattern", required=False)
@click.option("--tag", "tags", multiple=True, metavar="KEY[=VALUE]", help="Only versions with this tag.")
@click.option(
    "--operator", "operators", multiple=True, metavar="OP", help="Only versions whose source or IR has it."
)
@click.option("--where", multiple=True, metavar="SQL", help="Only rows for which this holds, as in SQLite.")
@click.option("--all-versions", is_flag=True, help="A row for every version.")
@click.option("--columns", multiple=True, metavar="A,B", help="Only these fields of --json, in this order.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV for a spreadsheet.")
def list_models(
    settings: Settings,
    as_json: bool,
    pattern: str | None,
    tags: tuple[str, ...],
    operators: tuple[str, ...],
    where: tuple[str, ...],
    all_versions: bool,
    columns: tuple[str, ...],
    as_csv: bool,
) -> int:
    """List the models, each at its latest version."""
    from ingest.registry.catalogue.rows import checked_columns, wanted_tags

    if as_json and as_csv:
        raise click.UsageError("give --json or --csv, not both")
    errors: list[IngestError] = []
    names = checked_columns(columns or (None if as_json or as_csv else _USUAL))
    rows = settings.open_registry().rows(
        pattern,
        columns=names,
        tags=wanted_tags(tags),
        operators=operators,
        where=where,
        all_versions=all_versions,
        on_error=errors.append,
    )
    if as_json:
        for row in rows:
            say_json(row)
    elif as_csv:
        say_csv(names, rows)
    elif rows:
        _say_table(names, rows, "version" if all_versions else "model")
    else:
        note("no model matches" if pattern or tags or operators or where else "no models")
    return status_after(errors)


def _say_table(names: list[str], rows: list[_Row], noun: str) -> None:
    cells = zip(*(_in_table(name, [row[name] for row in rows]) for name in names), strict=True)
    numeric = {index for index, name in enumerate(names) if name in _NUMBERS}
    say_table([[_HEADINGS.get(name, name.upper()) for name in names], *cells], right=numeric)
    if {"logical_bytes", "stored_bytes"} <= {*names}:
        logical, stored = (sum(row[name] for row in rows) for name in ("logical_bytes", "stored_bytes"))
        note(f"{plural(len(rows), noun)} of {size(logical)}, stored in {size(stored)}")


def _in_table(column: str, values: list[Any]) -> list[str]:
    shown = _NUMBERS.get(column) or _SHORTENED.get(column) or partial(as_text, column)
    return ["-" if value is None else shown(value) or "-" for value in values]
