"""All that the commands print goes through here, so that no text from a model can drive a terminal."""

import io
import json
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import msgspec
from rich.cells import cell_len
from rich.filesize import decimal

from ingest import IngestError
from ingest.errors import printable
from workers.logs import log, logs_are_json
from workers.spreadsheet import write_csv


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
    columns = (_aligned(cells, index in right) for index, cells in enumerate(zip(*rows, strict=True)))
    sys.stdout.write("".join([f"{indent}{'  '.join(row).rstrip()}\n" for row in zip(*columns, strict=True)]))


def _aligned(column: Sequence[object], to_right: bool) -> list[str]:
    cells = [*map(printable, map(str, column))]
    lengths = [*map(len if "".join(cells).isascii() else cell_len, cells)]
    pad, width = str.rjust if to_right else str.ljust, max(lengths)
    return [pad(cell, len(cell) + width - length) for cell, length in zip(cells, lengths, strict=True)]


def say_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Print the catalogue's rows in UTF-8, whatever the terminal's encoding is."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    write_csv(sys.stdout, columns, rows)


def size(count: float) -> str:
    return decimal(int(count))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
