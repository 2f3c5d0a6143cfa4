"""Refuses a new input type that would make the work of an earlier pass wrong.

A pass holds for the inputs that the graph accepted when it ran. A Size that it folded to 2 for `[1, 2]` is
wrong for `[batch, 2]`, and the node is gone.
"""

from __future__ import annotations

from ingest.ir import Dim, Expr, Graph, Type, dims
from ingest.phases.copier import invalid_graph
from ingest.phases.declared_types import contradicts
from ingest.phases.passes import PASSES

_REMEDY = (
    'parse the model with Options(simplify=False, disable=("no-op", "attention")), and change that graph'
)


def check_input_changes(graph: Graph) -> None:
    """Once such a pass has run, an input's type may only get more exact, as when a dim gets a size."""
    ran = [name for name, spec in PASSES.items() if spec.relies_on_types and graph.passes.get(name)]
    if not ran or not any(map(graph.has_new_input, graph.inputs)):
        return
    sizes: dict[Dim, object] = {}
    for value in graph.inputs:
        if not _is_within(value.type, before := graph.former_input_type(value.name), sizes):
            raise invalid_graph(
                f"the input {value.name!r} was {before} and is now {value.type}, but passes may have relied "
                f"on the old types ({', '.join(ran)}): {_REMEDY}"
            )


def _is_within(now: Type | None, before: Type | None, sizes: dict[Dim, object]) -> bool:
    """Whether `before` accepts all that `now` does. `sizes` collects what each old named dim has become."""
    if before is None:
        return True
    if now is None or contradicts(before, now):
        return False
    old, new = [*before.dims()], [*now.dims()]
    if len(new) < len(old):
        return False
    for dim, given in zip(old, new, strict=False):
        size: object = dims.symbol(given) if isinstance(given, str) else given
        if size is None:  # a dim without a name equals no other
            size = object()
        if size != (sizes.setdefault(dim, size) if isinstance(dim, Expr) else dim):
            return False
    return True
