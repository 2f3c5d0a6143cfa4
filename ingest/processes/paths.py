"""Where a worker looks for modules."""

import os
import sys
from pathlib import Path


def import_path() -> tuple[str, ...]:
    """The caller's import path, made to hold wherever its working directory goes."""
    return (*(os.path.abspath(entry) for entry in sys.path), str(Path(__file__).parents[2]))
