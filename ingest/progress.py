"""How far the work on a model has come, as a download or a worker reports it."""

from collections.abc import Callable
from typing import TypeAlias

import msgspec

REPORT_SECONDS = 0.1
"""The least time between two reports of bytes."""


class PhaseBegun(msgspec.Struct, frozen=True):
    phase: str


class BytesDone(msgspec.Struct, frozen=True):
    done: int
    total: int | None
    share: int = 0
    """Several workers may each store a share of a bundle. `done` then counts only this one."""


Progress: TypeAlias = PhaseBegun | BytesDone
OnProgress: TypeAlias = Callable[[Progress], None]
