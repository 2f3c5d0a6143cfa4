"""Lets a web framework that knows nothing of msgspec answer with the library's results."""

from collections.abc import Iterator
from typing import Any

import msgspec


class Plain:
    """For a Struct: `dict(it)` is its JSON form, which is what FastAPI and pydantic then send."""

    __slots__ = ()

    def as_json(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.as_json().items())

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> dict[str, Any]:
        return {"type": "any", "serialization": {"type": "function-plain", "function": dict}}
