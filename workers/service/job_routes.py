"""The routes that plan, start, follow and cancel jobs."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any

import anyio
import msgspec
from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent

from ingest import Code, IngestError
from ingest.buffers import STREAM_BYTES
from ingest.derivation import SAMPLE_BYTES, DeriveRequest
from ingest.errors import printable
from ingest.options import checked_seconds
from ingest.registry.format.labels import NewLabels
from ingest.registry.format.names import check_name
from workers.service import uploads
from workers.service.context import Running
from workers.service.description import gives
from workers.service.downloads import BYTES, TAR
from workers.service.guard import Admitted
from workers.service.messages import decoded, invalid, json_body, read_body, reply
from workers.service.model_routes import VERSION
from workers.service.roles import needs
from workers.service.schema import (
    ChosenFiles,
    Groups,
    Job,
    JobPage,
    JobRequest,
    PlannedUpload,
    Problem,
    Status,
    UploadCheck,
)
from workers.service.upload_body import check_size
from workers.service.upload_groups import group_files

router = APIRouter(tags=["jobs"])

_BINARY = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"files": {"type": "array", "items": _BINARY}}}
_BODIES = {BYTES: _BINARY, TAR: _BINARY, uploads.GZIP: _BINARY, uploads.MULTIPART: _FORM}
_UPLOAD = {"required": True, "content": {kind: {"schema": schema} for kind, schema in _BODIES.items()}}
_EVENTS = "text/event-stream"
_LAST_EVENT = "finished"
_REPEAT_SECONDS = 15  # a proxy ends a silent connection
_PLAN_BYTES = 16 << 20  # some 100,000 files
_DERIVE_BYTES = SAMPLE_BYTES * 3 // 2  # they come in base64
_PlanRequest = Annotated[list[PlannedUpload], msgspec.Meta(max_length=10_000)] | ChosenFiles
_Wait = Annotated[bool, Query(description="Answer with the job's events, until it has ended.")]


def _check_addressable(name: str) -> None:
    check_name(name)
    if "\N{REPLACEMENT CHARACTER}" in name:  # which the server puts for any such bytes in a URL
        raise IngestError(Code.INVALID_NAME, f"the name {name!r} is not UTF-8")
    if "/-/" in f"{name}/":
        raise IngestError(
            Code.INVALID_NAME, f"the name {name!r} cannot hold `/-/`, which ends a name in a URL"
        )


def _key_and_value(tag: str) -> tuple[str, str]:
    key, equals, value = tag.partition("=")
    if not equals:
        raise invalid(f"the tag {tag!r} is not KEY=VALUE")
    return key, value


def _repeat_seconds(request: Request) -> float | None:
    """After how much silence the caller wants a job's state again, so as not to run into its timeout."""
    asked = request.headers.get("Repeat-Seconds")
    with suppress(IngestError):  # a bad value is ignored, since the job has been accepted by now
        return min(checked_seconds(asked, "Repeat-Seconds"), _REPEAT_SECONDS)
    return None


def _accepted(job: Job, request: Request, shared: Running, wait: bool) -> Response:
    headers = {"Location": f"{request.scope.get('root_path', '')}/v1/jobs/{job.id}"}
    if not wait:
        return reply(job, 202, headers)
    states = shared.board.follow(job.id, _repeat_seconds(request) or _REPEAT_SECONDS)
    events = (b"data: %s\n\n" % msgspec.json.encode(state) async for state in states)
    return StreamingResponse(events, 202, {**headers, "X-Accel-Buffering": "no"}, _EVENTS)


def _gives_job(**more: Any) -> dict[str, Any]:
    described = gives(Job, 202, **more)
    described["responses"][202]["content"][_EVENTS] = {}
    return described


@router.put(VERSION, **_gives_job(), openapi_extra={"requestBody": _UPLOAD})
@needs("write")
async def upload_model(
    ref: str,
    request: Request,
    shared: Running,
    caller: Admitted,
    file: Annotated[str | None, Query(description="The model's file, among several.")] = None,
    bundle: Annotated[bool, Query(description="Keep all the files, as one version.")] = False,
    file_list: Annotated[
        str | None, Query(alias="list", description="The member that lists the other files, as JSON.")
    ] = None,
    alias: Annotated[tuple[str, ...], Query(description="An alias for the version.")] = (),
    tag: Annotated[tuple[str, ...], Query(description="A tag for the version, as KEY=VALUE.")] = (),
    source: Annotated[str | None, Query(max_length=4096, description="Recorded as the source.")] = None,
    mark: Annotated[str | None, Query(max_length=64, description="Becomes the job's `mark`.")] = None,
    wait: _Wait = False,
) -> Response:
    """Upload a model under the name `ref`: one file, or with its data files a tar or a form."""
    _check_addressable(ref)
    labels = NewLabels.checked(alias, dict(map(_key_and_value, tag)), caller.name)
    settings = shared.settings.service
    check_size(int(request.headers.get("content-length", 0)), settings.upload_bytes)
    if request.headers.get("content-encoding", "identity") not in ("identity", "gzip"):
        raise invalid("an upload can have no Content-Encoding but gzip")
    if bundle and file is not None:
        raise invalid("a bundle keeps all its files: give `bundle` or `file`, not both")
    body = request.stream()

    async def pull() -> bytes:
        chunks: list[bytes] = []
        size = 0
        while size < STREAM_BYTES:
            with shared.board.while_open(), anyio.move_on_after(settings.stall_seconds) as wait:
                chunk = await anext(body, b"")
            if wait.cancelled_caught:
                raise invalid(f"nothing came for {settings.stall_seconds:g} s (service.stall_seconds)")
            if not chunk:
                break
            chunks.append(chunk)
            check_size(size := size + len(chunk), settings.upload_bytes)
        return b"".join(chunks)

    job = await shared.jobs.upload(
        ref,
        pull,
        uploads.UploadRequest(request.headers.get("content-type", ""), file, bundle, file_list),
        labels,
        source=source and printable(source),
        mark=mark,
    )
    return _accepted(job, request, shared, wait)


@router.post("/v1/plan", **gives(list[UploadCheck] | Groups, takes=_PlanRequest))
@needs("write")
async def plan_uploads(request: Request, shared: Running) -> Response:
    """Group chosen files into uploads, or check a list of uploads against the registry. Nothing changes."""

    def check(upload: PlannedUpload) -> UploadCheck:
        try:
            _check_addressable(upload.name)
            if upload.name in (".", ".."):
                problem = f"a browser takes the name {upload.name!r} for a step in a path: choose another"
                raise IngestError(Code.INVALID_NAME, problem)
            check_size(upload.nbytes, shared.settings.service.upload_bytes)
        except IngestError as error:
            return UploadCheck(error=Problem.of(error))
        history = shared.registry.repository.history(upload.name)
        return UploadCheck(next(filter(history.is_live, reversed(history.numbers())), None))

    def answer(body: bytearray) -> Response:
        asked = decoded(body, _PlanRequest)
        return reply(group_files(asked) if isinstance(asked, ChosenFiles) else [*map(check, asked)])

    return await shared.registry.run(answer, await read_body(request, _PLAN_BYTES))


@router.post("/v1/jobs", **_gives_job(takes=JobRequest))
@needs("write")
async def create_job(request: Request, shared: Running, caller: Admitted, wait: _Wait = False) -> Response:
    """Ingest a file on the server, or a URL, where the configuration allows it."""
    wanted = await json_body(request, JobRequest)
    if wanted.name is not None:
        _check_addressable(wanted.name)
    labels = NewLabels.checked(wanted.aliases, wanted.tags, caller.name)
    job = await shared.jobs.submit(wanted.source, wanted.name, labels, bundle=wanted.bundle)
    return _accepted(job, request, shared, wait)


@router.post(f"{VERSION}/-/derive", **_gives_job(takes=DeriveRequest))
@needs("write")
async def derive_variant(
    ref: str, request: Request, shared: Running, caller: Admitted, wait: _Wait = False
) -> Response:
    """Derive a variant of the version `ref`, and publish it as `name`."""
    wanted = await anyio.to_thread.run_sync(decoded, await read_body(request, _DERIVE_BYTES), DeriveRequest)
    _check_addressable(wanted.name)
    labels = NewLabels.checked(wanted.aliases, wanted.tags, caller.name)
    return _accepted(await shared.jobs.derive(ref, wanted, labels), request, shared, wait)


@router.get("/v1/jobs", **gives(JobPage))
@needs("read")
async def list_jobs(
    shared: Running,
    status: Status | None = None,
    after: Annotated[str, Query(description="The `next` of the page before.")] = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Response:
    """The jobs, newest first."""
    newest = (job for _, job in sorted(shared.board.jobs.items(), reverse=True))
    jobs = [job for job in newest if status in (None, job.status) and (not after or job.id < after)]
    return reply(JobPage(jobs[:limit], jobs[limit - 1].id if len(jobs) > limit else None))


def _event(job: Job, identity: str | None = None) -> ServerSentEvent:
    return ServerSentEvent(raw_data=msgspec.json.encode(job).decode(), id=identity)


async def _find(job: str, shared: Running) -> Job:
    return shared.board.get(job)


_Found = Annotated[Job, Depends(_find)]


@router.get("/v1/jobs/events", response_class=EventSourceResponse)
@needs("read")
async def follow_jobs(shared: Running) -> AsyncIterator[ServerSentEvent]:
    """Every job, and again whenever it changes, as server-sent events without end."""
    async for job in shared.board.follow():
        yield _event(job)


@router.get("/v1/jobs/{job}", **gives(Job))
@needs("read")
async def get_job(found: _Found) -> Response:
    return reply(found)


async def _stop_after_last_event(
    found: _Found, last_event_id: Annotated[str | None, Header()] = None
) -> None:
    """An EventSource reconnects whenever a stream ends, until it is answered with 204."""
    if found.finished and last_event_id == _LAST_EVENT:
        raise HTTPException(204)


@router.get(
    "/v1/jobs/{job}/events",
    response_class=EventSourceResponse,
    dependencies=[Depends(_stop_after_last_event)],
    responses={204: {"description": "The caller has had the job's last event."}},
)
@needs("read")
async def follow_job(
    found: _Found, shared: Running, repeat_seconds: Annotated[float | None, Depends(_repeat_seconds)]
) -> AsyncIterator[ServerSentEvent]:
    """The job as server-sent events, whenever it changes and until it has ended."""
    async for job in shared.board.follow(found.id, repeat_seconds):
        yield _event(job, _LAST_EVENT if job.finished else None)


@router.delete("/v1/jobs", status_code=204)
@needs("write")
async def cancel_upload(
    mark: Annotated[str, Query(max_length=64)], shared: Running, caller: Admitted
) -> None:
    """Cancel the caller's upload with this mark, also if it has yet to arrive, as from a buffering proxy."""
    await shared.jobs.cancel_marked(caller.name, mark)


@router.delete("/v1/jobs/{job}", **gives(Job))
@needs("write")
async def cancel_job(job: str, shared: Running) -> Response:
    """Cancel a job and give its last state. One that has ended stays as it is."""
    return reply(await shared.jobs.cancel(job))
