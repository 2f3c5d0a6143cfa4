"""How to put a version's source files together again. docs/formats.md specifies it."""

import msgspec

OWN_LOCATION = ""
"""The location of a lone model's own file. In a bundle, each file's location is its path."""


class Segment(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The next `length` bytes of a file: `literal`, or part of a stored array, or else zeros."""

    length: int
    literal: bytes | None = None
    array: str | None = None
    offset: int = 0
    """Where they start within the array's bytes."""


class FileRecipe(msgspec.Struct, frozen=True):
    """One source file, as the segments that make it up."""

    location: str
    size: int
    segments: list[Segment]


class Recipe(msgspec.Struct, frozen=True):
    """The source files of one version, or of one share of a bundle."""

    files: list[FileRecipe]
    """For a lone model, its own file and then its data files by location."""
