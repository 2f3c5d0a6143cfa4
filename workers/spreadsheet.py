"""The catalogue's rows as text, and as CSV in which no text from a model can act as a formula."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, TextIO

from ingest.errors import printable

_NO_TEXT_TO_A_SPREADSHEET = re.compile(
    r"""\s*[-=+@]                                       # a formula
    | (?![1-9][0-9]{0,10}$) [0-9.$(][-+0-9.,:/%e) ]*$  # a number or a date, unless it would look the same
    | (jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec) [-/ ] [0-9]+$
    | (true|false)$""",
    re.VERBOSE | re.IGNORECASE,
)


def write_csv(file: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Write a table for a spreadsheet, which takes it for UTF-8 only after a byte order mark."""
    file.write("\N{BYTE ORDER MARK}")
    # Where a spreadsheet splits at semicolons, one in a cell without quotes could start a formula.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    writer.writerows([_cell(column, row[column]) for column in columns] for row in rows)


def as_text(column: str, value: Any) -> str:
    """A value of any column, with commas between the items of a list or a mapping."""
    if column in ("inputs", "outputs"):
        value = [": ".join(filter(None, (port["part"], port["name"], port["type"]))) for port in value]
    elif isinstance(value, dict):
        value = [f"{key}={each}" for key, each in value.items()]
    return ", ".join(value) if isinstance(value, list) else str(value)


def _cell(column: str, value: Any) -> object:
    """An apostrophe marks text that would be taken for a formula, or be changed as a number or a date."""
    if isinstance(value, datetime):  # a spreadsheet knows no time zones
        return value.astimezone(UTC).replace(tzinfo=None, microsecond=0)
    if value is None or isinstance(value, int):
        return value
    text = "\n".join(map(printable, as_text(column, value).split("\n")))
    return f"'{text}" if _NO_TEXT_TO_A_SPREADSHEET.match(text) else text
