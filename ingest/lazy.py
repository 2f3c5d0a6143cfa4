"""Lets a module load its names on first use, so that a program pays only for the parts it touches."""

from importlib import import_module
from typing import Any


def load(module: str, homes: dict[str, str], name: str) -> Any:
    """For `module`'s `__getattr__`. A name's home is the module that defines it, or the one that it is."""
    if name not in homes:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home = import_module(homes[name])
    return home if home.__name__.endswith(f".{name}") else getattr(home, name)
