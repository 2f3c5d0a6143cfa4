"""Which files a local model has. That takes a scan, which is work for a worker process."""

import os
from contextlib import suppress
from pathlib import Path

from ingest.errors import IngestError
from ingest.options import Limits
from ingest.wire.files import LocalFile


def data_files_of(models: list[str], limits: Limits) -> list[str]:
    """Each place where a data file may lie that one of these ONNX files names."""
    from ingest.job.files import locations_in  # it loads NumPy, which only the worker needs

    places = []
    for model in models:
        with suppress(IngestError):  # ingesting the model reports why
            folders = Path(model).parent, Path(os.path.realpath(model)).parent
            places += [
                str(folder / at) for at in locations_in(LocalFile(Path(model)), limits) for folder in folders
            ]
    return places
