"""The routes that show a registry to a person, and so go on past what is damaged."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, TypeVar

from fastapi import APIRouter, Depends, Query, Request, Response

from ingest import Code, IngestError, Labels, Manifest, Registry
from ingest.options import ANY_DIALECT, Dialect, checked_opset
from ingest.registry.catalogue.related import Relative
from workers.service import reader_tasks, search
from workers.service.context import Running, Shared
from workers.service.description import gives, streams
from workers.service.messages import reply
from workers.service.model_routes import VERSION, Opened, Pinned
from workers.service.roles import needs
from workers.service.schema import (
    DerivedVersion,
    Family,
    Matches,
    ModelHistory,
    Problem,
    Row,
    SortKey,
)

_T = TypeVar("_T")

router = APIRouter(tags=["models"])

_CSV = "text/csv"


async def _search_request(
    q: Annotated[
        str, Query(max_length=256, description="Words, name@3, @alias, op:Conv, tag:key=value")
    ] = "",
    opset: Annotated[str | None, Query(description="Only models that would export at this opset.")] = None,
    standard: Annotated[bool, Query(description="Only those that would with ONNX's own operators.")] = False,
    sort: SortKey = "name",
    descending: bool = False,
) -> search.SearchRequest:
    return search.SearchRequest(q, Dialect(checked_opset(opset), standard), sort, descending)


_SearchRequest = Annotated[search.SearchRequest, Depends(_search_request)]


async def _run_search(
    task: Callable[[], _T], wanted: search.SearchRequest, request: Request, shared: Shared
) -> _T:
    """A search for models that fit decodes their graphs, which only a reader process may do."""
    if wanted.dialect == ANY_DIALECT:
        return await shared.registry.run(task)
    return await shared.readers.ask_about_zoo(task, request)


@router.get("/v1/search", **gives(Matches))
@needs("read")
async def search_models(
    request: Request,
    shared: Running,
    wanted: _SearchRequest,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Response:
    """The models that have a version to match all of `q`."""
    task = partial(search.page_of, shared.registry.blocking, wanted, offset, limit)
    return reply(await _run_search(task, wanted, request, shared))


@router.get("/v1/search.csv", **streams(_CSV))
@needs("read")
async def search_models_as_csv(request: Request, shared: Running, wanted: _SearchRequest) -> Response:
    """All that the search finds, with the columns of `list --csv` but `stored_bytes`.

    The header `Error-Count` has the number of the search's `errors`, each of which may mean a missing row.
    """
    task = partial(search.csv_of, shared.registry.blocking, wanted)
    content, errors = await _run_search(task, wanted, request, shared)
    headers = {"Content-Disposition": 'attachment; filename="models.csv"', "Error-Count": str(errors)}
    return Response(content, headers=headers, media_type=_CSV)


@router.get(f"{VERSION}/-/related", **gives(list[Relative]))
@needs("read")
async def get_related(version: Pinned, request: Request, shared: Running) -> Response:
    """The copies, variants and fine-tunes of the version, and the other versions with its graph."""
    return reply(await shared.readers.ask_about_zoo(partial(reader_tasks.related, version), request))


@router.get(f"{VERSION}/-/variants", **gives(Family))
@needs("read")
async def get_variants(model: Opened, shared: Running) -> Response:
    """The version's parent, that parent's variants, and its own."""
    return reply(await shared.registry.run(_family, shared.registry.blocking, model.manifest))


def _family(registry: Registry, manifest: Manifest) -> Family:
    def derived_from(digest: str) -> list[DerivedVersion]:
        records = catalogue.records([entry for entry in entries if entry.summary.parent_digest == digest])
        found = (record.manifest for _, record in records)
        return [
            DerivedVersion(each.ref, each.logical_bytes, variant)
            for each in found
            if (variant := each.provenance.variant)
        ]

    catalogue = registry.catalogue(None, lambda error: None)
    entries = catalogue.every_version()
    if (own := manifest.provenance.variant) is None:
        return Family(None, [], derived_from(manifest.digest))
    parents = [entry.summary for entry in entries if entry.summary.digest == own.parent.digest]
    refs = [f"{parent.name}@{parent.version}" for parent in parents]
    parent = own.parent.ref if own.parent.ref in refs else next(iter(refs), None)
    return Family(parent, derived_from(own.parent.digest), derived_from(manifest.digest))


@router.get(f"{VERSION}/-/history", **gives(ModelHistory))
@needs("read")
async def get_history(ref: str, shared: Running) -> Response:
    """The model's versions, oldest first, and its aliases. What is damaged is named in `errors`."""
    return reply(await shared.registry.run(_history, shared.registry.blocking, ref.partition("@")[0]))


def _history(registry: Registry, name: str) -> ModelHistory:
    history, errors = registry.repository.history(name), list[IngestError]()

    def read(number: int) -> tuple[int, Manifest | IngestError | None]:
        try:
            return number, history.manifest(number)
        except IngestError as error:
            return number, error

    registry.check()
    if not (found := {number: each for number, each in history.storage.map(read, history.numbers()) if each}):
        raise IngestError(Code.UNKNOWN_MODEL, f"there is no model {name}")
    try:
        labels = history.labels()
    except IngestError as error:
        labels, errors = Labels(), [error]
    errors += [each for each in found.values() if isinstance(each, IngestError)]
    rows = [Row.of(each, labels) for each in found.values() if isinstance(each, Manifest)]
    problems = [Problem.of(error).hiding(registry.url) for error in errors]
    return ModelHistory(list(found), rows, dict(sorted(labels.aliases.items())), problems)
