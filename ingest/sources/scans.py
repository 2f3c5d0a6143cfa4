"""Which files a local model has. That takes a scan, which is work for a worker process."""

import os
from pathlib import Path

from ingest.errors import IngestError
from ingest.options import Limits


def data_files_of(models: list[str], limits: Limits) -> list[str]:
    """Each place where a data file may lie that one of these ONNX files names."""
    named = ((Path(model), location) for model in models for location in locations_of(model, limits))
    return [
        str(file.parent / name) for model, name in named for file in (model, Path(os.path.realpath(model)))
    ]


def locations_of(model: str, limits: Limits) -> list[str]:
    """The data files that an ONNX file names. A bad file names none, and ingesting it reports why."""
    # These load NumPy, which the process that only hands this function to a worker can do without.
    from ingest.wire.locations import data_locations
    from ingest.wire.model import scan
    from ingest.wire.sources import FileSource

    try:
        return data_locations(scan(FileSource(Path(model)), limits).payloads)
    except IngestError:
        return []
