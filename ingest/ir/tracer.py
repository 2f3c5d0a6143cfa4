"""Where a call of an operator or of a graph goes while a Python function is traced."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Protocol


class Calls(Protocol):
    """What operators and graphs need of `ingest.tracing`."""

    scopes: list[Any]
    """The main graph's builder, and then that of each body whose function is running."""

    def apply(self, op: Any, inputs: Sequence[Any], named: Mapping[str, Any], outputs: int | None) -> Any: ...

    def inline(self, graph: Any, inputs: Sequence[Any], named: Mapping[str, Any]) -> Any: ...


TRACER: ContextVar[Calls] = ContextVar("tracer")


def active_tracer(called: str) -> Calls:
    if (tracer := TRACER.get(None)) is None:
        raise TypeError(f"{called} can be called only while ingest.trace or ingest.rewrite runs the function")
    return tracer
