"""Writes graphs as NumPy modules, and loads those."""

import runpy
import tempfile
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

from ingest.codegen.numpy_module import MODULE_FILE, module_files


def load(folder):
    return SimpleNamespace(**runpy.run_path(str(Path(folder, MODULE_FILE))))


def module_of(graph):
    """The loaded module, with its `source`. Its weights stay mapped after their file is gone."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in module_files(graph).items():
            with Path(folder, name).open("wb") as file:
                file.writelines(content.chunks())
        module = load(folder)
        module.source = Path(folder, MODULE_FILE).read_text()
        return module


def peak_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
