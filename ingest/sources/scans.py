"""Which files a local model has. That takes a scan, which is work for a worker process."""

from pathlib import Path

from ingest.errors import IngestError
from ingest.options import Limits


def files_of(model: str, limits: Limits) -> list[str]:
    """The model's file, and each place where a data file that it names may lie."""
    # These load NumPy, which the process that only hands this function to a worker can do without.
    from ingest.wire.locations import data_locations
    from ingest.wire.model import scan
    from ingest.wire.sources import FileSource

    try:
        source = FileSource(Path(model))
        locations = data_locations(scan(source, limits).payloads)
    except IngestError:  # ingesting it reports why
        return [model]
    return [model, *(str(folder / location) for location in locations for folder in source.folders)]
