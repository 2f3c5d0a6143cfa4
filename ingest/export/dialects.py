"""Checks the dialect that a caller asks for, with its list of operators as people type it."""

import os
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import TypeAlias

import onnx

from ingest.errors import Code, IngestError
from ingest.export.schemas import is_standard
from ingest.ops import Op, catalog
from ingest.options import Dialect, Opset

Operators: TypeAlias = os.PathLike[str] | Iterable[str | type[Op]]
"""A file of operators' names, or names and classes. A string may hold several names, as a file does."""

_MOST_CHARACTERS = 1 << 20
_MOST_SHOWN = 10
_COMMENT = re.compile(r"(#|//).*")
_SEPARATORS = re.compile(r"""[\s,;"'\[\]]+""")
_BULLETS = ("", "-", "*")
_DEFAULT_DOMAIN = re.compile(r"^(ai\.)?onnx\.(?=\w+$)", re.IGNORECASE)
_AS_CLOSE_AS_A_TYPO = 0.93


def checked_dialect(opset: Opset, standard: bool, operators: Operators | None) -> Dialect:
    return Dialect(opset, standard, None if operators is None else operator_names(operators))


def operator_names(given: Operators) -> frozenset[str]:
    """The operators under their own names, each with any domain and a dot in front."""
    where = os.fspath(given) if isinstance(given, os.PathLike) else "the list of operators"
    entries = (
        [_read(given)] if isinstance(given, os.PathLike) else [given] if isinstance(given, str) else given
    )
    known = _known_names()
    found = {typed: _resolved(typed, known) for entry in entries for typed in _typed_names(entry)}
    if unknown := [typed for typed, name in found.items() if name is None]:
        problems = [f"{typed[:80]!r} is no operator{_hint(typed, known)}" for typed in unknown[:_MOST_SHOWN]]
        more = [f"and {len(unknown) - _MOST_SHOWN} more"] * (len(unknown) > _MOST_SHOWN)
        raise IngestError(Code.INVALID_OPTION, f"in {where}, {'; '.join(problems + more)}")
    if not found:
        raise IngestError(Code.INVALID_OPTION, f"{where} names no operator")
    return frozenset(filter(None, found.values()))


def non_standard(operators: Iterable[str]) -> list[str]:
    """Those of an IR's operators that an export writes, and that ONNX does not define."""
    written = set(operators) - {cls.__name__ for cls in catalog.built_in() if cls.ir_only}
    return sorted(name for name in written if not is_standard(*name.rpartition(".")[::2]))


def _read(path: os.PathLike[str]) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except OSError as error:
        problem = error.strerror
    except UnicodeError:
        problem = "it is not UTF-8 text"
    else:
        if len(text) <= _MOST_CHARACTERS:
            return text
        problem = "it is over 1 MiB"
    raise IngestError(Code.INVALID_OPTION, f"cannot read operators from {os.fspath(path)}: {problem}")


def _typed_names(entry: str | type[Op]) -> Iterator[str]:
    if isinstance(entry, str):
        words = _SEPARATORS.split(_COMMENT.sub("", entry))
        yield from (re.sub(":+", ".", word) for word in words if word not in _BULLETS)
    else:
        stated: object = entry.op_type  # a property, except in a special kind such as Conv2d
        yield _qualified(entry.domain, stated if isinstance(stated, str) else entry.__name__)


def _qualified(domain: str, name: str) -> str:
    return f"{domain}.{name}" if domain else name


def _known_names() -> dict[str, str]:
    """The operators by their names in lower case. The domain may be left out, and then ONNX's come first."""
    classes = (*catalog.built_in(), *catalog.registered())
    pairs = {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()}
    pairs |= {(c.domain, c.__name__) for c in classes if not c.ir_only and not isinstance(c.op_type, str)}
    return {
        key.lower(): _qualified(domain, name)
        for domain, name in sorted(pairs, reverse=True)
        for key in (name, _qualified(domain, name))
    }


def _resolved(typed: str, known: dict[str, str]) -> str | None:
    """Outside ONNX's own domains an operator may be one that has no class, unless it looks like a typo."""
    key = _DEFAULT_DOMAIN.sub("", typed).lower()
    if key in known:
        return known[key]
    is_foreign = "." in key.strip(".") and not key.startswith("ai.onnx.")
    no_shorter = [name for name in known if len(name) >= len(key)]  # many real names extend a known one
    return typed if is_foreign and not get_close_matches(key, no_shorter, 1, _AS_CLOSE_AS_A_TYPO) else None


def _hint(typed: str, known: dict[str, str]) -> str:
    nearest = dict.fromkeys(known[key] for key in get_close_matches(typed[:80].lower(), known, 3, 0))
    return f" (the nearest are {', '.join(nearest)})"
