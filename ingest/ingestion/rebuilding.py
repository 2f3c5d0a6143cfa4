"""Runs the phases again on a version's source, which is read out of the registry itself."""

from ingest.errors import Code, IngestError
from ingest.ingestion.job import prepare_model, publish_prepared
from ingest.options import Options
from ingest.registry.manifest import Outcome
from ingest.registry.model import Model
from ingest.registry.original import OriginalFile
from ingest.registry.registry import Registry
from ingest.wire.external import DataFiles
from ingest.wire.sources import Source


class _OriginalDataFiles(DataFiles):
    """Looks in the recipe, and never on disk."""

    def __init__(self, model: OriginalFile, files: list[OriginalFile]) -> None:
        super().__init__(model)
        self.found.update({file.location: file for file in files})

    def find(self, location: str) -> Source:
        raise IngestError(Code.DATA_MISSING, f"the recipe has no data file {location!r}")


def rebuild(registry: Registry, model: Model, options: Options, *, compress: bool) -> Outcome:
    main, *data_files = files = model.original_files()
    for file in files:  # damage must not be published as a new source
        for _ in file.chunks():
            pass
    with registry.staging() as staging:
        prepared = prepare_model(
            registry,
            main,
            model.name,
            options,
            origin=model.manifest.provenance.source,
            job=staging.job,
            compress=compress,
            files=_OriginalDataFiles(main, data_files),
            rebuilt_from=model.version,
        )
        return publish_prepared(registry, *prepared)
