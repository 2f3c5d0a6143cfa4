"""How bytes pass from one layer to the next. Importing this loads no NumPy."""

from typing import TypeAlias

Buffer: TypeAlias = bytes | memoryview

WINDOW_BYTES = 16 << 20
"""The most of a tensor or a file that is held or mapped at a time."""
