"""Applies a caller's condition in SQL, to a copy of the rows in memory that is then thrown away."""

import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime

from ingest.errors import Code, IngestError, printable

MOMENT = "TEXT COLLATE MOMENT"
"""The type of a time, which compares with any form of ISO 8601."""

_STEPS_BETWEEN_SIGNALS = 100_000
_MISREAD = re.compile(r"""'[^']*'|"(?P<name>[^"`]*)"|\b(?P<date>\d{4}-\d\d-\d\d)\b""")


class Where:
    """Conditions on the table `models`, whose columns have the given SQL types. Making one checks them."""

    def __init__(self, conditions: Iterable[str], types: Mapping[str, str]) -> None:
        self._types = types
        text = " AND ".join(map(_enclosed, conditions))
        self._query = f"SELECT rowid FROM models WHERE {text}"
        read: set[str | None] = {*re.findall(r"\w+", text.lower())}  # SQLite does not report those of USING

        def note(action: int, table: str | None, column: str | None, *_: object) -> int:
            if action == sqlite3.SQLITE_READ and table == "models":
                read.add(column)
            return sqlite3.SQLITE_OK

        with self._database() as database:
            database.set_authorizer(note)
            database.execute(self._query)
        self.columns = [column for column in types if column in read]
        """Those that they read."""

    def matching(self, rows: Iterable[Sequence[object]]) -> set[int]:
        """The indices of the rows for which all hold. Each has the values of `columns`."""
        names, places = ", ".join(["rowid", *self.columns]), ", ?" * len(self.columns)
        with self._database() as database:
            numbered = ((index, *row) for index, row in enumerate(rows))
            database.executemany(f"INSERT INTO models ({names}) VALUES (?{places})", numbered)
            return {row[0] for row in database.execute(self._query)}

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(":memory:")) as database:
            database.create_collation("MOMENT", _compare_moments)
            database.execute(f"CREATE TABLE models ({', '.join(map(' '.join, self._types.items()))})")
            database.set_progress_handler(lambda: 0, _STEPS_BETWEEN_SIGNALS)  # so that Ctrl-C gets through
            try:
                yield database
            except (sqlite3.Error, ValueError) as error:
                if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_INTERRUPT:
                    raise KeyboardInterrupt from None
                problem = f"the condition is no valid SQL expression ({printable(str(error))})"
                advice = (
                    f"Write 1e8 for 100M, and text in single quotes. The columns are {', '.join(self._types)}"
                )
                raise IngestError(Code.INVALID_OPTION, f"{problem}. {advice}") from None


def _enclosed(condition: str) -> str:
    """SQLite would take a misspelt name in double quotes for text, and a bare date for a subtraction."""

    def meant(found: re.Match[str]) -> str:
        if found["name"] is not None:
            return f"`{found['name']}`"
        return f"'{found['date']}'" if found["date"] else found[0]

    return f"({_MISREAD.sub(meant, condition.strip().removesuffix(';'))}\n)"  # the break ends a comment


def _compare_moments(first: str, second: str) -> int:
    first, second = _in_utc(first), _in_utc(second)
    return (first > second) - (first < second)


def _in_utc(text: str) -> str:
    """A time with no zone is in UTC. The start of a date, such as a month, stays as it is."""
    try:
        moment = datetime.fromisoformat(text)
        return str(moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment)
    except (ValueError, OverflowError):
        return text
