"""Which models would export in a dialect. It takes the graphs through the export's steps, without weights."""

import threading
from functools import partial
from typing import TypedDict, TypeVar

from ingest.errors import Code, IngestError
from ingest.export.fitting import verdict_on, would_export
from ingest.ir import DType, Graph
from ingest.ir.decode import decode
from ingest.ir.placeholders import Placeholder
from ingest.ops.catalog import make_operator, registered
from ingest.options import Dialect
from ingest.registry.catalogue.cache import Slot
from ingest.registry.catalogue.catalogue import Catalogue, ListedVersion, attempt
from ingest.registry.contents import Contents
from ingest.registry.model import Model

_T = TypeVar("_T")


class Fit(TypedDict):
    """Whether a version would export as asked."""

    name: str
    version: int
    fits: bool
    missing: list[str]
    """The operators that keep it out."""
    lowest_opset: int | None
    """The lowest at which it would export with the same choice of operators. None if there is none."""


def fits(catalogue: Catalogue, dialect: Dialect) -> list[Fit]:
    """For each model's latest version. A bundle fits if all its parts do."""
    versions = (catalogue.contents(*version) for version in catalogue.records(catalogue.latest()))
    rows = []
    # Only the downloads run side by side: the rest needs the interpreter, and memory for each graph.
    for found in catalogue.repository.storage.map(partial(attempt, _with_documents), versions):
        outcome = found if isinstance(found, IngestError) else attempt(partial(_fit, dialect), found)
        if row := _reported(catalogue, outcome):
            rows.append(row)
    return rows


def those_that_fit(
    catalogue: Catalogue, entries: list[ListedVersion], dialect: Dialect
) -> list[ListedVersion]:
    """The versions among `entries` that would export. Each answer is cached in the catalogue."""

    def work_out(entry: ListedVersion) -> bool:
        version, documents = _with_documents(catalogue.opened(entry))
        with one_at_a_time:
            return would_export([_graph(version, text) for text in documents], dialect)

    def slot(entry: ListedVersion) -> Slot:
        """No answer is kept if it depends on a user's operator, whose code may change."""
        has_own = any(entry.summary.has_operator(cls.__name__) for cls in registered())
        return entry.slot._replace(tag=None) if has_own else entry.slot

    one_at_a_time, operators = threading.Lock(), dialect.operators and sorted(dialect.operators)
    kind = f"fits {dialect.opset} {dialect.standard} {operators}"
    found = catalogue.known(kind, bool, [*map(slot, entries)], entries, work_out)
    return [entry for entry, outcome in zip(entries, found, strict=True) if _reported(catalogue, outcome)]


def _reported(catalogue: Catalogue, outcome: _T | IngestError) -> _T | None:
    """Like `Catalogue.reported`, but raises for an invalid dialect, which is not one model's error."""
    if isinstance(outcome, IngestError) and outcome.code is Code.INVALID_OPTION:
        raise outcome
    return catalogue.reported(outcome)


def _with_documents(version: Contents) -> tuple[Contents, list[bytes]]:
    return version, [part.graph_json() for part in Model(version).parts.values()]


def _fit(dialect: Dialect, read: tuple[Contents, list[bytes]]) -> Fit:
    version, documents = read
    manifest = version.record.manifest
    verdict = verdict_on([_graph(version, text) for text in documents], dialect)
    return Fit(
        name=manifest.name,
        version=manifest.version,
        fits=verdict.fits,
        missing=verdict.missing,
        lowest_opset=verdict.lowest_opset,
    )


def _graph(version: Contents, document: bytes) -> Graph:
    def placeholder(digest: str, dtype: DType, shape: tuple[int, ...]) -> Placeholder:
        return Placeholder(digest, dtype, shape, partial(version.tensor, digest, dtype, shape))

    return decode(document, make_operator, placeholder)
