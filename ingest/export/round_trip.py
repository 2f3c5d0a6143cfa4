"""Chooses the opsets at which a graph is exported if the export is to be parsed again, as the same graph."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from ingest import ops
from ingest.errors import Code, IngestError, tolerating
from ingest.export import schemas
from ingest.export.opsets import in_dialect
from ingest.export.target import named_outputs
from ingest.ir import OMITTED, Graph, ModelInfo, Node
from ingest.ir.operator import values_by_name
from ingest.ir.summary import qualified_name
from ingest.ops import catalog
from ingest.ops.base import Inexpressible
from ingest.options import LOWEST_CHOSEN_OPSET, Dialect, Limits, Opset
from ingest.phases.builder import Builder, stand_in
from ingest.phases.edits import checked

_HIGHEST_CUSTOM_OPSET = 100

_T = TypeVar("_T")


def opsets_to_try(graph: Graph, highest: int | None) -> list[Opset]:
    """The source's opset unless it lacks an operator, then a policy's `highest`, and then the default."""
    source = graph.info.opsets.get("", 0)
    choices: list[Opset] = ["source", None] if source and _keeps_operators(graph, source) else [None]
    if highest is not None and max(source, LOWEST_CHOSEN_OPSET) <= highest < schemas.newest(""):
        choices.insert(len(choices) - 1, highest)
    return choices


def _keeps_operators(graph: Graph, source: int) -> bool:
    """Whether an export at the source's opset still has each operator, if perhaps in an older form."""
    typed = {node.op for node in graph.walk() if node.spelling is None and isinstance(node.op, ops.Op)}
    own = [op for op in typed if not op.identity[0] and not isinstance(op, ops.CoalescedAttention)]
    if any(schemas.is_newer(op.op_type, source) for op in own):
        return False
    newer_forms = {
        op.op_type
        for op in own
        if schemas.lacks_attribute(op.op_type, values_by_name(op.attributes()), source)
    }
    if newer_forms:
        with tolerating(Code.UNSUPPORTED):
            newer_forms -= {node.op.op_type for node in in_dialect(graph, Dialect("source")).graph.walk()}
    return not newer_forms


def at_first_opset(opsets: Sequence[Opset], write: Callable[[Opset], _T]) -> _T:
    """What `write` gives at the first of these opsets that holds its graph."""
    for opset in opsets[:-1]:
        with tolerating(Code.UNSUPPORTED):
            return write(opset)
    return write(opsets[-1])


def for_export(graph: Graph, limits: Limits | None = None) -> Graph:
    """A checked copy of a graph that a program may have made or changed."""
    copy = checked(graph, limits)
    copy.info = _with_custom_opsets(copy)
    return copy


def _with_custom_opsets(graph: Graph) -> ModelInfo:
    """The graph's info, with an opset for each domain of a user's operators at which they stay as they are.

    A parser upgrades what it reads, so a node that is written in a form too new for its opset would change.
    """
    registered, nodes = set(catalog.registered()), defaultdict[str, list[Node]](list)
    for node in graph.walk():
        if type(node.op) in registered and node.spelling is None and not node.op.subgraphs():
            nodes[node.op.domain].append(node)
    opsets = dict(graph.info.opsets)
    for domain, own in nodes.items():
        tried = [opsets[domain]] if domain in opsets else range(1, _HIGHEST_CUSTOM_OPSET + 1)
        found = next((opset for opset in tried if all(_is_read_back(node, opset) for node in own)), None)
        if found is None:
            name = next(qualified_name(node.op) for node in own if not _is_read_back(node, tried[-1]))
            problem = (
                f"{name} would change if it were written at opset {tried[-1]} of its domain and read again"
            )
            raise IngestError(
                Code.UNSUPPORTED, f"{problem}: give its class a `lower` that reverses its `upgrade`"
            )
        opsets[domain] = found
    return replace(graph.info, opsets=opsets)


def _is_read_back(node: Node, opset: int) -> bool:
    op = node.op
    inputs = [value if value is OMITTED else stand_in(value, value.name) for value in node.inputs]
    assert isinstance(op, ops.Op)
    attributes = values_by_name(op.attributes())
    draft = ops.Draft(opset, attributes, inputs, named_outputs(node), Builder())
    try:
        if op.lower(draft) is not None:  # it is written as other operators
            return True
        return op.upgrade(draft) is None and catalog.configure(type(op), draft.attributes) == op
    except (Inexpressible, ops.InvalidNode, KeyError):
        return False
