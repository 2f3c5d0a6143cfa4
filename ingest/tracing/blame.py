"""Errors that point at the user's line."""

from __future__ import annotations

import inspect
import linecache
from collections.abc import Callable, Iterable
from contextlib import suppress
from traceback import walk_tb
from types import FrameType
from typing import Any, NamedTuple

from ingest.errors import Code, IngestError

_LIBRARIES = ("ingest.", "numpy.")


class Line(NamedTuple):
    """A line of the user's code."""

    file: str
    number: int


class TraceError(IngestError):
    """A mistake in a traced function. Its message starts with the line, and ends with that line's text."""

    def __init__(self, code: Code, problem: str, line: Line | None) -> None:
        quoted = f"\n    {linecache.getline(*line).strip()}".rstrip() if line else ""
        super().__init__(code, f"{line.file}:{line.number}: {problem}{quoted}" if line else problem)
        self.problem = problem
        self.line = line

    def __reduce__(self) -> tuple[Any, ...]:
        return TraceError, (self.code, self.problem, self.line)


def blame(problem: object, code: Code = Code.INVALID_NODE) -> IngestError:
    return TraceError(code, str(problem), current_line())


def current_line() -> Line | None:
    """Where the user's code called ours."""
    frame = inspect.currentframe()
    while frame is not None and _is_library(frame):
        frame = frame.f_back
    return None if frame is None else Line(frame.f_code.co_filename, frame.f_lineno)


def raising_line(error: BaseException) -> Line | None:
    """The last of the user's lines that ran before `error` was raised."""
    frames: Iterable[tuple[FrameType, int]] = reversed([*walk_tb(error.__traceback__)])
    lines = (Line(frame.f_code.co_filename, number) for frame, number in frames if not _is_library(frame))
    return next(lines, None)


def first_line(function: Callable[..., Any]) -> Line | None:
    """Where a function, a partial one or a callable object is defined."""
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code and Line(code.co_filename, code.co_firstlineno)


def _is_library(frame: FrameType) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES)


def misfit(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> str | None:
    """Why `function` cannot take these arguments, if it cannot."""
    try:
        with suppress(ValueError):  # it has no signature
            inspect.signature(function).bind(*arguments, **named)
    except TypeError as error:
        return str(error)
    return None
