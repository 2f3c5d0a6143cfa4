"""How to put a version's source files together again. docs/formats.md specifies it."""

import msgspec

MODEL_FILE = ""
"""The location of a lone model's own file. In a bundle, each file's location is its path."""


class Segment(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The next `length` bytes of a file: `literal`, or part of a stored array, or else zeros."""

    length: int
    literal: bytes | None = None
    array: str | None = None
    offset: int = 0
    """Where they start within the array's bytes."""


class FileRecipe(msgspec.Struct, frozen=True):
    location: str
    size: int
    segments: list[Segment]


class Recipe(msgspec.Struct, frozen=True):
    files: list[FileRecipe]
    """Of a lone model: its own file, then its data files by location."""
