"""The OpenAPI description. FastAPI knows no msgspec types, so their schemas are collected here."""

from typing import Any

import msgspec
from fastapi import Request, Response

from workers.service.roles import STATED

_schemas: dict[str, Any] = {}


def json_content(kind: Any) -> dict[str, Any]:
    [schema], named = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
    _schemas.update(named)
    return {"content": {"application/json": {"schema": schema}}}


def gives(kind: Any, status: int = 200, *, takes: Any = None) -> dict[str, Any]:
    """The arguments of a route that answers with `kind`, and perhaps has a JSON body."""
    described = {"status_code": status, "responses": {status: json_content(kind)}}
    if takes is not None:
        described["openapi_extra"] = {"requestBody": {"required": True, **json_content(takes)}}
    return described


def streams(*media_types: str, or_gives: Any = None) -> dict[str, Any]:
    """The arguments of a route that streams one of these types, or else answers with `or_gives` as JSON."""
    content = json_content(or_gives)["content"] if or_gives else {}
    content |= {kind: {} for kind in media_types}
    return {"response_class": Response, "responses": {200: {"content": content}}}


def describe(request: Request) -> dict[str, Any]:
    described = request.app.openapi()
    roles = {endpoint.__name__: need for endpoint, need in STATED.items()}
    for operation in (operation for path in described["paths"].values() for operation in path.values()):
        operation["x-role"] = roles.get(operation["operationId"])
    servers = [{"url": request.scope.get("root_path") or "/"}]
    return {**described, "servers": servers, "components": {**described["components"], "schemas": _schemas}}
