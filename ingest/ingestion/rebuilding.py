"""Runs the phases again on a version's source, which is read out of the registry itself."""

import posixpath

from ingest.errors import Code, IngestError
from ingest.ingestion.job import prepare_version, publish_prepared, stage
from ingest.options import Options, Policy
from ingest.registry.manifest import Outcome
from ingest.registry.model import Model
from ingest.registry.original import OriginalFile
from ingest.registry.recipe import OWN_LOCATION
from ingest.registry.registry import Registry
from ingest.wire.external import DataFiles
from ingest.wire.sources import Source


class _OriginalDataFiles(DataFiles):
    """Looks among the version's files, and never on disk."""

    def __init__(self, model: Source, folder: str, files: dict[str, OriginalFile]) -> None:
        super().__init__(model)
        self._folder, self._files = folder, files

    def find(self, location: str) -> Source:
        path = posixpath.normpath(posixpath.join(self._folder, location))
        if (file := self._files.get(posixpath.join(self._folder, location), self._files.get(path))) is None:
            raise IngestError(Code.DATA_MISSING, f"the version has no data file {location!r}")
        return file


def rebuild(registry: Registry, model: Model, options: Options, *, compress: bool, policy: Policy) -> Outcome:
    def data_files(path: str, source: Source) -> DataFiles:
        return _OriginalDataFiles(source, posixpath.dirname(path), model.files)

    main, *_ = files = list(model.files.values()) or model.original_files()  # which refuses a graph
    for file in files:  # damage must not be published as a new source
        for _chunk in file.chunks():
            pass
    if is_bundle := model.manifest.is_bundle:
        models = {path: model.files[path] for path in model.parts}
        others = {path: file for path, file in model.files.items() if path not in models}
    else:
        models, others = {OWN_LOCATION: main}, {}
    with registry.staging() as staging:
        staged = stage(
            registry,
            model.name,
            options,
            job=staging.job,
            models=models,
            files=others,
            compress=compress,
            data_files=data_files,
            policy=policy,
        )
        prepared = prepare_version(
            registry,
            model.name,
            [staged],
            options,
            is_bundle=is_bundle,
            origin=model.manifest.provenance.source,
            job=staging.job,
            rebuilt_from=model.version,
            policy=policy,
        )
        return publish_prepared(registry, *prepared)
