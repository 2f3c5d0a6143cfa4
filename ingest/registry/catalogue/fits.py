"""Which models would export in a dialect. It takes the graphs through the export's steps, without weights."""

from functools import partial
from typing import TypedDict

from ingest.errors import Code, IngestError
from ingest.export.fitting import verdict_on
from ingest.ir import DType, Graph
from ingest.ir.decode import decode
from ingest.ir.placeholders import Placeholder
from ingest.ops.catalog import make_operator
from ingest.options import Dialect
from ingest.registry.catalogue.catalogue import Catalogue, attempt
from ingest.registry.contents import Contents
from ingest.registry.model import Model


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
        if isinstance(outcome, IngestError) and outcome.code is Code.INVALID_OPTION:
            raise outcome
        if row := catalogue.reported(outcome):
            rows.append(row)
    return rows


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
