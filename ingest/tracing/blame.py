"""Errors that point at the user's line."""

import inspect
import linecache
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ingest.errors import Code, IngestError

_LIBRARIES = ("ingest", "numpy")


def blame(problem: object, code: Code = Code.INVALID_NODE) -> IngestError:
    frame = inspect.currentframe()
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    if frame is None:
        return IngestError(code, str(problem))
    file, line = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(file, line, frame.f_globals).strip()
    return IngestError(code, f"{file}:{line}: {problem}\n    {source}".rstrip())


def misfit(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> str | None:
    """Why `function` cannot take these arguments, if it cannot."""
    try:
        with suppress(ValueError):  # it has no signature
            inspect.signature(function).bind(*arguments, **named)
    except TypeError as error:
        return str(error)
    return None
