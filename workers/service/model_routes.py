"""The routes that read and label the registry."""

import glob
from functools import partial
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response
from starlette.convertors import PathConvertor, register_url_convertor

from ingest import AsyncModel, Change, Code, IngestError, Labels, LogEntry, Registry
from ingest.registry.catalogue.rows import Filters, Table, wanted_tags
from workers.config import parse_dims
from workers.service import reader_tasks
from workers.service.context import Running
from workers.service.description import gives
from workers.service.guard import Admitted
from workers.service.messages import invalid, json_body, reply
from workers.service.roles import needs
from workers.service.schema import (
    ConditionalTag,
    ModelPage,
    Problem,
    Removal,
    Row,
    Sharing,
    Tensor,
    Ticket,
    Version,
)


class _AnyText(PathConvertor):
    regex = "(?s:.*)"  # `path` stops at a line break


register_url_convertor("any_text", _AnyText())

VERSION = "/v1/models/{ref:any_text}"


router = APIRouter(tags=["models"])

_TagChanges = dict[str, str | ConditionalTag | None]
_Expected = Annotated[
    int | None, Query(ge=0, description="Only if the alias is at this version, or with 0 does not exist.")
]
_Search = Annotated[str | None, Query(max_length=256)]


async def _open(ref: str, shared: Running) -> AsyncModel:
    return await shared.registry.open(ref)


Opened = Annotated[AsyncModel, Depends(_open)]


PartPath = Annotated[str | None, Query(description="One ONNX file of a bundle.")]


async def _pin(model: Opened, shared: Running, part: PartPath = None) -> reader_tasks.Pinned:
    return reader_tasks.Pinned(shared.registry.blocking, model.manifest.ref, model.manifest.digest, part)


Pinned = Annotated[reader_tasks.Pinned, Depends(_pin)]


def _containing(text: str) -> str:
    """The pattern for names that hold `text` in either case."""
    either = (
        f"[{c}{c.swapcase()}]" if c.isalpha() and len(c.swapcase()) == 1 else glob.escape(c) for c in text
    )
    return f"*{''.join(either)}*"


@router.get("/v1/models", **gives(ModelPage))
@needs("read")
async def list_models(
    shared: Running,
    search: _Search = None,
    pattern: _Search = None,
    tag: Annotated[tuple[str, ...], Query(description="KEY or KEY=VALUE")] = (),
    operator: Annotated[tuple[str, ...], Query()] = (),
    after: Annotated[str, Query(description="The `next` of the page before.")] = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Response:
    """The latest version of each model, by name. `search` is a part of the name, `pattern` shell-style."""
    if search and pattern:
        raise invalid("give `search` or `pattern`, not both")
    registry, filters = shared.registry, Filters.checked(wanted_tags(tag), operator)
    pattern = _containing(search) if search else pattern or None
    return reply(await registry.run(_page, registry.blocking, pattern, filters, after, limit))


def _page(registry: Registry, pattern: str | None, filters: Filters, after: str, limit: int) -> ModelPage:
    errors: list[IngestError] = []
    catalogue = registry.catalogue(pattern, errors.append)
    found = Table(catalogue).matching(filters)
    if after:  # the first page has had them
        errors.clear()
    later = [entry for entry in found if entry.summary.name > after]
    following = later[limit - 1].summary.name if len(later) > limit else None
    labels = catalogue.labels(entry.model for entry in later[:limit])
    rows = [
        Row.of(record.manifest, labels[entry.model] or Labels())
        for entry, record in catalogue.records(later[:limit])
    ]
    problems = [Problem.of(error).hiding(registry.url) for error in errors[:limit]]
    return ModelPage(rows, following, len(found), problems)


@router.get(f"{VERSION}/-/versions", **gives(list[Row]))
@needs("read")
async def list_versions(model: Opened, shared: Running) -> Response:
    """Every version of the model, oldest first."""
    labels = await shared.registry.labels(model.name)
    return reply([Row.of(manifest, labels) for manifest in await shared.registry.versions(model.name)])


@router.get(f"{VERSION}/-/tensors", **gives(list[Tensor]))
@needs("read")
async def list_tensors(version: Pinned, shared: Running) -> Response:
    """Every constant and input default."""
    return reply(await shared.readers.ask(partial(reader_tasks.tensors, version)))


@router.get(f"{VERSION}/-/sharing", **gives(Sharing))
@needs("read")
async def get_sharing(version: Pinned, shared: Running) -> Response:
    """The versions that have the same weights. `users` counts them by a weight's digest."""
    return reply(await shared.readers.ask(partial(reader_tasks.sharing, version)))


@router.get(f"{VERSION}/-/diff", **gives(list[Change]))
@needs("read")
async def get_diff(version: Pinned, base: str, shared: Running) -> Response:
    """What changed from the version `base` to this one."""
    first = await _pin(await shared.registry.open(base), shared)
    return reply(await shared.readers.ask(partial(reader_tasks.diff, first, version)))


@router.get(f"{VERSION}/-/cost", **gives(dict[str, Any]))
@needs("read")
async def get_cost(
    version: Pinned,
    shared: Running,
    dim: Annotated[tuple[str, ...], Query(description="NAME=SIZE")] = (),
) -> Response:
    """`parameters`, `weight_bytes`, `macs`, `peak_bytes` and `uncounted` and the rest of `cost --json`."""
    return reply(await shared.readers.ask(partial(reader_tasks.cost, version, parse_dims(dim, "dim"))))


@router.post(f"{VERSION}/-/ticket", **gives(Ticket))
@needs("read")
async def make_ticket(ref: str, request: Request, caller: Admitted) -> Response:
    """With `?ticket=`, a browser can download this version for five minutes, without the token."""
    return reply(Ticket(request.app.state.guard.ticket(ref, caller)))


@router.get(f"{VERSION}/-/log", **gives(list[LogEntry]))
@needs("read")
async def get_log(
    ref: str,
    shared: Running,
    skip_damage: Annotated[bool, Query(description="Omit what is damaged.")] = False,
) -> Response:
    """Who changed the model and when, oldest first. It outlasts the versions."""
    return reply(await shared.registry.log(ref, on_error=(lambda error: None) if skip_damage else None))


@router.put(f"{VERSION}/-/aliases/{{alias}}", **gives(dict[str, int]))
@needs("write")
async def set_alias(
    model: Opened, alias: str, request: Request, shared: Running, caller: Admitted, expect: _Expected = None
) -> Response:
    """Point an alias at this version. Gives all of the model's aliases."""
    change = partial(
        shared.registry.alias,
        model.manifest.ref,
        alias,
        expect=expect,
        actor=caller.name,
        policy=shared.settings.policy,
    )
    await shared.changes.make(model.name, request, change)
    return reply(await shared.registry.aliases(model.name))


@router.delete(f"{VERSION}/-/aliases/{{alias}}", **gives(dict[str, int]))
@needs("write")
async def delete_alias(
    model: Opened, alias: str, request: Request, shared: Running, caller: Admitted, expect: _Expected = None
) -> Response:
    """Delete an alias of the model. Gives those that are left."""
    change = partial(shared.registry.unalias, model.name, alias, expect=expect, actor=caller.name)
    await shared.changes.make(model.name, request, change)
    return reply(await shared.registry.aliases(model.name))


@router.patch(f"{VERSION}/-/tags", **gives(dict[str, str], takes=_TagChanges))
@needs("write")
async def change_tags(ref: str, request: Request, shared: Running, caller: Admitted) -> Response:
    """Set tags, and delete those given as null. Gives all that the version now has."""
    body = await json_body(request, _TagChanges)
    tags = {key: each.value if isinstance(each, ConditionalTag) else each for key, each in body.items()}
    expect = {key: each.expect for key, each in body.items() if isinstance(each, ConditionalTag)}
    change = partial(shared.registry.tag, ref, tags, expect=expect, actor=caller.name)
    return reply(await shared.changes.make(ref, request, change))


async def _refuse_resource(ref: str, request: Request) -> None:
    """A resource that no route has taken would pass for a part of the name."""
    _, mark, resource = ref.rpartition("/-/")
    if mark and "@" not in resource:
        raise IngestError(
            Code.NOT_FOUND, f"there is no route {request.method} /-/{resource}: see /openapi.json"
        )


@router.get(VERSION, **gives(Version), dependencies=[Depends(_refuse_resource)])
@needs("read")
async def get_version(model: Opened, shared: Running, part: PartPath = None) -> Response:
    """A version's manifest. `ref` is `name`, `name@3`, `name@alias` or `name@blake3:HEX`."""
    fields = msgspec.structs.asdict(model.manifest_of(part))
    labels = await shared.registry.labels(model.name)
    aliases, tags = labels.aliases_of(model.version), labels.tags.get(model.version, {})
    return reply(Version(**fields, aliases=aliases, tags=tags))


@router.delete(VERSION, **gives(Removal), dependencies=[Depends(_refuse_resource)])
@needs("admin")
async def delete_version(
    ref: str,
    request: Request,
    shared: Running,
    caller: Admitted,
    all_versions: bool = False,
    force: bool = False,
    alias: Annotated[tuple[str, ...], Query(description="An alias that may go with the version.")] = (),
) -> Response:
    """Remove a version for good. Each of its aliases must be named in `alias`, unless `force` is set."""
    change = partial(
        shared.registry.remove, ref, all_versions=all_versions, force=force or alias, actor=caller.name
    )
    return reply(Removal(await shared.changes.make(ref, request, change)))
