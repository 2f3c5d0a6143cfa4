"""The routes that show a registry to a person, and so go on past what is damaged."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from ingest import Code, IngestError, Labels, Manifest, Registry
from workers.service.context import Running
from workers.service.description import gives
from workers.service.messages import reply
from workers.service.model_routes import VERSION
from workers.service.roles import needs
from workers.service.schema import Matches, ModelHistory, Problem, Row
from workers.service.search import search

router = APIRouter(tags=["models"])


@router.get("/v1/search", **gives(Matches))
@needs("read")
async def search_models(
    shared: Running,
    q: Annotated[
        str, Query(max_length=256, description="Words, name@3, @alias, op:Conv, tag:key=value")
    ] = "",
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Response:
    """The models, by name, that have a version to fit all of `q`."""
    return reply(await shared.registry.run(search, shared.registry.blocking, q, offset, limit))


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
