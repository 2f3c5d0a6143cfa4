"""Repairs a registry from a mirror of it. Only what is damaged or lost is written."""

from collections.abc import Iterator

from ingest.errors import Code, IngestError, tolerating
from ingest.registry.catalog import Catalog, WritableCatalog
from ingest.registry.format.history_writer import WritableHistory
from ingest.registry.format.records import Record, Tombstone
from ingest.registry.upkeep.replicas import MirrorStep, bring_tombstone, bring_version, is_mirror_of
from ingest.registry.upkeep.verify import verify


def restore(catalog: WritableCatalog, backup: Catalog) -> Iterator[MirrorStep]:
    backup.check()
    if not is_mirror_of(backup, catalog):
        raise IngestError(Code.DIVERGED, f"{backup.storage.url} is no mirror of {catalog.storage.url}")
    catalog.prepare()
    for history in catalog.histories():
        try:
            history.labels()
        except IngestError as error:
            yield _labels(catalog.history(history.name), backup, error)
    problems = {ref: problem for problem in verify(catalog).problems for ref in problem.versions}
    for ref, problem in problems.items():
        name, _, number = ref.partition("@")
        step = _version(catalog, backup, name, int(number))
        yield step or _failed(name, int(number), backup, IngestError(Code(problem.code), problem.message))


def _failed(name: str, number: int | None, backup: Catalog, error: IngestError) -> MirrorStep:
    problem = f"{backup.storage.url} cannot repair this: {error.message}"
    return MirrorStep(name, number, "failed", error=IngestError(error.code, problem))


def _labels(history: WritableHistory, backup: Catalog, error: IngestError) -> MirrorStep:
    saved = backup.history(history.name)
    with tolerating(Code.DAMAGED):
        if error.code is Code.DAMAGED and saved.stored().has_labels:
            history.replace_broken_labels(saved.labels())
            return MirrorStep(history.name, None, "labelled")
    return _failed(history.name, None, backup, error)


def _version(catalog: WritableCatalog, backup: Catalog, name: str, number: int) -> MirrorStep | None:
    """None if the backup has nothing that repairs the version."""
    own = saved = None
    with tolerating(Code.DAMAGED):
        own = catalog.history(name).head(number)
    with tolerating(Code.DAMAGED):
        saved = backup.history(name).head(number)
    if own is None and isinstance(saved, Tombstone):
        bring_tombstone(backup.history(name), catalog, number)
        return MirrorStep(name, number, "removed")
    return bring_version(backup, catalog, name, number) if isinstance(saved, Record) else None
