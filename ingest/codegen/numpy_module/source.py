"""The kernels' source, for a module that must not import this package."""

import ast
import inspect
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from ingest.codegen.numpy_module.kernels import (
    common,
    control,
    draws,
    elementwise,
    interface,
    layers,
    movement,
    reduction,
    signal,
    windows,
)

_MODULES = (common, interface, elementwise, movement, reduction, layers, windows, signal, control, draws)

IMPORTS = """\
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy import inf, nan
"""


class _Definition(NamedTuple):
    text: str
    mentions: set[str]


@cache
def _definitions() -> dict[str, _Definition]:
    """Each function, class and constant of the kernels' files, after those that defining it needs."""
    found = {}
    for module in _MODULES:
        lines = inspect.getsource(module).splitlines(keepends=True)
        for statement in ast.parse("".join(lines)).body:
            match statement:
                case (
                    ast.FunctionDef(name=name)
                    | ast.ClassDef(name=name)
                    | ast.Assign(targets=[ast.Name(id=name)])
                    | ast.AnnAssign(target=ast.Name(id=name))
                ):
                    mentions = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
                    text = "".join(lines[statement.lineno - 1 : statement.end_lineno])
                    found[name] = _Definition(text, mentions)
    return found


def global_names() -> set[str]:
    """The names that the imports and the kernels may take in a module."""
    aliases = (node for node in ast.walk(ast.parse(IMPORTS)) if isinstance(node, ast.alias))
    return {alias.asname or alias.name for alias in aliases} | _definitions().keys()


def kernel_sources(names: Iterable[str]) -> list[str]:
    """The definitions of these kernels and of all that they use."""
    definitions, needed = _definitions(), set(names)
    while (
        more := {used for name in needed for used in definitions[name].mentions if used in definitions}
        - needed
    ):
        needed |= more
    return [definition.text for name, definition in definitions.items() if name in needed]
