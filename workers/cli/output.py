"""All that the commands print goes through here, so that no text from a model can drive a terminal."""

import json
import sys
from collections.abc import Container, Iterable, Sequence
from typing import Any

import msgspec
from rich.cells import cell_len
from rich.filesize import decimal

from ingest import IngestError
from ingest.errors import printable
from workers.logs import log, logs_are_json


def say(line: str = "") -> None:
    """Print a line of the result."""
    print(printable(line))


def note(line: str) -> None:
    """Print a line that is no part of the result."""
    if logs_are_json():
        log.info(line)
    else:
        print(printable(line), file=sys.stderr, flush=True)


def report_error(error: IngestError) -> None:
    if logs_are_json():
        log.error(error.message, code=str(error.code))
    else:
        note(f"error: {error.message} [{error.code}]")


def json_line(row: Any) -> str:
    # Pure ASCII: that covers control characters, and file names that are not UTF-8.
    return json.dumps(row, default=msgspec.to_builtins)


def say_json(row: Any) -> None:
    print(json_line(row))


def say_table(rows: Iterable[Sequence[object]], *, right: Container[int] = (), indent: str = "") -> None:
    """Print aligned columns. `right` has the indices of those that hold numbers."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = (gaps[i] + cell if i in right else cell + gaps[i] for i, cell in enumerate(row))
        print(indent + "  ".join(padded).rstrip())


def size(count: float) -> str:
    return decimal(int(count))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
