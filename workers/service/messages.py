"""Requests and responses: JSON bodies, and errors as statuses."""

from typing import Any, TypeVar, cast

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ingest import Code, IngestError
from workers.logs import log
from workers.service.schema import Failure, Problem

_T = TypeVar("_T")

_JSON_BYTES = 1 << 16
_RETRY = {"Retry-After": "5"}
_STATUSES = {
    Code.UNAUTHORIZED: 401,
    Code.FORBIDDEN: 403,
    Code.URL_REFUSED: 403,
    Code.INVALID_URL: 400,
    Code.NOT_FOUND: 404,
    Code.UNKNOWN_MODEL: 404,
    Code.UNKNOWN_JOB: 404,
    Code.NO_ORIGINAL: 404,
    Code.ALIASED: 409,
    Code.ALIAS_MOVED: 409,
    Code.TAG_CHANGED: 409,
    Code.LIMIT_EXCEEDED: 413,
    Code.QUEUE_FULL: 429,
    Code.UNAVAILABLE: 503,
    Code.DISK_FULL: 507,
    **dict.fromkeys([Code.INVALID_REQUEST, Code.INVALID_NAME, Code.INVALID_OPTION, Code.UNSUPPORTED], 400),
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


def reply(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """`value` may be bytes that are JSON already."""
    body = value if isinstance(value, bytes) else msgspec.json.encode(value)
    return Response(body, status, headers, "application/json")


def invalid(problem: str) -> IngestError:
    return IngestError(Code.INVALID_REQUEST, problem)


async def read_body(request: Request, limit: int = _JSON_BYTES) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise IngestError(Code.LIMIT_EXCEEDED, f"a JSON body may have {limit} bytes")
    return body


def decoded(body: bytearray, kind: Any) -> Any:
    try:
        return msgspec.json.decode(body, type=kind)
    except (ValueError, RecursionError) as error:
        raise invalid(f"invalid body: {error}") from None


async def json_body(request: Request, kind: type[_T]) -> _T:
    return cast(_T, decoded(await read_body(request), kind))


async def _failure(request: Request, error: Exception) -> Response:
    """Answers an error. It is async so that it works even when every thread is busy."""
    if isinstance(error, HTTPException):
        if error.status_code in (204, 304):
            return Response(None, error.status_code, error.headers)
        code = Code.NOT_FOUND if error.status_code == 404 else Code.INVALID_REQUEST
        return reply(Failure(Problem(code, error.detail)), error.status_code, dict(error.headers or {}))
    if isinstance(error, RequestValidationError):
        error = invalid("; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors()))
    elif isinstance(error, ClientDisconnect):
        error = invalid("the request broke off")
    elif not isinstance(error, IngestError):  # the server logs its traceback
        error = IngestError(Code.INTERNAL, f"unexpected {type(error).__name__}")
    if (status := _STATUSES.get(error.code, 500)) == 500:
        log.error(error.message, code=str(error.code))
    problem, shared = Problem.of(error), request.app.state.shared
    return reply(
        Failure(problem.hiding(shared.registry.url) if shared else problem), status, _HEADERS.get(status)
    )


def answer_errors(app: FastAPI) -> None:
    for kind in (IngestError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _failure)
