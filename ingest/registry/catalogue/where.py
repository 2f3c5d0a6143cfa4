"""Applies a caller's condition in SQL, to a copy of the rows in memory that is then thrown away."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager

from ingest.errors import Code, IngestError, printable

_STEPS_BETWEEN_SIGNALS = 100_000


class Where:
    """Conditions on the table `models`, whose columns have the given SQL types. Making one checks them."""

    def __init__(self, conditions: Iterable[str], types: Mapping[str, str]) -> None:
        self._types = types
        # A line break ends a comment.
        enclosed = (f"({condition.strip().removesuffix(';')}\n)" for condition in conditions)
        self._query = f"SELECT rowid FROM models WHERE {' AND '.join(enclosed)}"
        read: set[str | None] = set()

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
            database.execute(f"CREATE TABLE models ({', '.join(map(' '.join, self._types.items()))})")
            database.set_progress_handler(lambda: 0, _STEPS_BETWEEN_SIGNALS)  # so that Ctrl-C gets through
            try:
                yield database
            except (sqlite3.Error, ValueError) as error:
                if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_INTERRUPT:
                    raise KeyboardInterrupt from None
                problem = f"the condition is no valid SQL expression ({printable(str(error))})"
                advice = f"Text goes in single quotes, and the columns are {', '.join(self._types)}"
                raise IngestError(Code.INVALID_OPTION, f"{problem}. {advice}") from None
