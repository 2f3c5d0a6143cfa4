"""What a caller may do. Each route says what it `needs`."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeVar

from workers.config import Role

_Endpoint = TypeVar("_Endpoint", bound=Callable[..., Any])

Need: TypeAlias = Role | Literal["nothing"]

_RANKS = {"nothing": 0, "read": 1, "write": 2, "admin": 3}

STATED: dict[Callable[..., Any], Need] = {}


def needs(need: Need) -> Callable[[_Endpoint], _Endpoint]:
    def note(endpoint: _Endpoint) -> _Endpoint:
        STATED[endpoint] = need
        return endpoint

    return note


def need_of(endpoint: Callable[..., Any]) -> Need:
    """A route that forgot to say is closed to all but an admin."""
    return STATED.get(endpoint, "admin")


def suffices(role: Role, need: Need) -> bool:
    return _RANKS[role] >= _RANKS[need]
