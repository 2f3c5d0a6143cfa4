"""An opset as the target of a lowering, and which opset an export gets."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ingest import ops
from ingest.errors import Code, IngestError, printable
from ingest.export import schemas
from ingest.export.lowering import Form, Obstacle, Target, lower, named_outputs
from ingest.export.quirks import (
    fails_from_opset_17,
    fails_from_opset_21,
    is_in_gap,
    needs_scalars,
    source_is_in_gap,
    without_shape,
)
from ingest.export.written_axes import restore_axes
from ingest.ir import OMITTED, Attribute, Graph, Node, Value
from ingest.ir.graph import Spelling
from ingest.ops.base import Inexpressible
from ingest.options import LOWEST_CHOSEN_OPSET, Opset, checked_opset
from ingest.phases.builder import Builder
from ingest.phases.context import NEWEST_OPSETS

_LOWEST_DEFAULT = 21
_LOWEST_SOURCE = 7


def at_opset(graph: Graph, opset: Opset) -> tuple[Graph, dict[str, int]]:
    """`graph` with each node opaque and as ONNX spells it, and the opset of each domain that it uses."""
    source = graph.info.opsets.get("")
    newest = max(NEWEST_OPSETS[""], source or 0)
    opset = checked_opset(opset, newest)
    is_raised = opset is None and source and _LOWEST_SOURCE <= source < _LOWEST_DEFAULT
    if is_raised and (fails_from_opset_21(graph) or fails_from_opset_17(graph)):
        opset = "source"
    if isinstance(opset, int):
        targets = [_OpsetTarget(graph, opset)]
    elif opset == "source" and source:
        targets = [_OpsetTarget(graph, source, trusts_source=True)]
    else:
        versions = range(max(_LOWEST_DEFAULT, source or 0), newest + 1)
        targets = [_OpsetTarget(graph, version, writes_out=False) for version in versions]
        targets.append(_OpsetTarget(graph, versions[0], trusts_source=True))
    problem = f"opset {source} cannot be written, since it is below {_LOWEST_SOURCE}"
    for target in (target for target in targets if target.opsets[""] >= _LOWEST_SOURCE):
        lowered, obstacles = lower(graph, target)
        if not obstacles:
            return lowered, dict(sorted(target.used.items()))
        problem = f"opset {target.opsets['']} cannot hold {_listed(obstacles)}"
    # An operator has only rarely lost a dtype, so the lower opsets are tried last.
    others = sorted(range(LOWEST_CHOSEN_OPSET, newest + 1), key=lambda other: other <= targets[0].opsets[""])
    lowest = next((version for version in others if not lower(graph, _OpsetTarget(graph, version))[1]), None)
    advice = f"The lowest opset that would do is {lowest}" if lowest else "No opset would do"
    raise IngestError(Code.UNSUPPORTED, printable(f"{problem}. {advice}"))


def _listed(obstacles: list[Obstacle]) -> str:
    alike = defaultdict(list)
    for obstacle in obstacles:
        alike[obstacle.operator, obstacle.reason].append(obstacle.node)
    return "; ".join(
        f"{operator} ({nodes[0]!r}{f' and {len(nodes) - 1} more' if nodes[1:] else ''}): {reason}"
        for (operator, reason), nodes in sorted(alike.items())
    )


class _OpsetTarget(Target):
    """One opset of the default domain as the target of a lowering.

    With `trusts_source`, what the source wrote is written again even if ONNX's schemas refuse it.
    """

    def __init__(
        self, graph: Graph, opset: int, *, trusts_source: bool = False, writes_out: bool = True
    ) -> None:
        self.opsets = {**graph.info.opsets, "": opset}
        self.used = {"": opset}
        """The lowest opset, from the source's on, that allows all nodes of each domain."""
        self.writes_out = writes_out
        self._source = graph.info.opsets.get("", _LOWEST_DEFAULT)
        self._trusts_source = trusts_source
        self._graph = graph

    @cached_property
    def _minds_gaps(self) -> bool:
        return not source_is_in_gap(self._graph, self._source)

    def draft(self, node: Node, emit: Builder) -> ops.Draft:
        draft = super().draft(node, emit)
        draft.opset, draft.source_opset = self.opsets.get(node.op.domain, self.opsets[""]), self._source
        if node.notes and self.writes_out and self.opsets[""] == self._source:
            draft.absorbed = tuple(absorbed.op_type for absorbed in node.notes.absorbed)
        restore_axes(node, draft)
        return draft

    def express(self, node: Node, emit: Builder, in_faulty_branch: bool) -> Form | Sequence[Value]:
        op, wanted = node.op, named_outputs(node)
        if op.is_opaque or not isinstance(op, ops.Op):
            domain, name = op.identity
            if not domain and schemas.is_standard("", name) and self.opsets[""] < self._source:
                raise Inexpressible("its form is not known")
            self.used.setdefault(domain, self.opsets.get(domain, 1))
            return Form(op, node.inputs, wanted)
        form = self._as_written(node, wanted)
        if form is None or (self._refusal(form, node) and not self._trusts_source):
            draft = self.draft(node, emit)
            if (replacement := op.lower(draft)) is not None:
                return replacement
            form = _spelled(op, draft)
            if reason := self._refusal(form, node):
                raise Inexpressible(reason)
        self._import_domain(form, node)
        if in_faulty_branch and all(value.type is None for value in node.outputs):
            form.inputs = [without_shape(value, emit, self.opsets[""]) for value in form.inputs]
        return form

    def _as_written(self, node: Node, wanted: list[bool]) -> Form | None:
        spelling: Spelling | None = node.spelling
        if spelling is None or spelling.opset != self.opsets.get(node.op.domain) or needs_scalars(node):
            return None
        attributes = spelling.attributes
        if spelling.shared:
            attributes += tuple(a for a in node.op.attributes() if a.name in spelling.shared)
        inputs = node.inputs
        if spelling.inputs is not None:
            inputs = [node.inputs[entry] if isinstance(entry, int) else entry for entry in spelling.inputs]
        return Form(
            ops.Opaque(op_domain=node.op.domain, name=spelling.op_type, values=attributes), inputs, wanted
        )

    def _refusal(self, form: Form, node: Node) -> str:
        """Why the opset does not allow `form`. Empty if it does, or if another domain's opset can rise."""
        domain, name = form.op.identity
        if not schemas.is_standard(domain, name):
            return "the opset lacks it" if name != node.op.op_type else ""
        if domain or (opset := self.opsets[""]) > schemas.newest(""):
            return ""
        signature = _signature(form, node)
        reason = schemas.refusal(signature, opset)
        if not reason and is_in_gap(node, opset) and self._minds_gaps:
            return "onnxruntime could not load it there"
        # A node that no opset allows is the source's own doing, and a runtime may well take it.
        is_hopeless = reason and self._trusts_source and schemas.lowest_opset(signature, 1) is None
        return "" if is_hopeless else reason

    def _import_domain(self, form: Form, node: Node) -> None:
        """Add the node's domain to `used`, at an opset that allows `form`."""
        domain, name = form.op.identity
        opset = self.used.setdefault(domain, self.opsets.get(domain, 1))
        if domain and schemas.is_standard(domain, name):
            self.used[domain] = schemas.lowest_opset(_signature(form, node), opset) or opset


def _signature(form: Form, node: Node) -> schemas.Signature:
    inputs, outputs = (
        tuple([None if value is OMITTED else schemas.type_name(value.type) for value in values])
        for values in (form.inputs, node.outputs)
    )
    attributes = frozenset(attribute.name for attribute in form.op.attributes())
    return schemas.Signature(*form.op.identity, attributes, inputs, outputs)


def _spelled(op: ops.Op, draft: ops.Draft) -> Form:
    name, inputs = draft.op_type or op.op_type, draft.inputs
    least = schemas.least_inputs(op.domain, name, draft.opset)
    while inputs and inputs[-1] is OMITTED:
        inputs.pop()
    kinds = {attribute.name: attribute.kind for attribute in op.attributes()}
    attributes = tuple(Attribute(k, kinds.get(k) or _kind_of(v), v) for k, v in draft.attributes.items())
    spelled = ops.Opaque(op_domain=op.domain, name=name, values=attributes)
    return Form(spelled, inputs + [OMITTED] * (least - len(inputs)), draft.wanted)


def _kind_of(value: Any) -> str:
    """The kind of an attribute that only an older form has."""
    if isinstance(value, tuple):
        return f"{_kind_of(value[0] if value else 0)}s"
    if isinstance(value, Graph):
        return "graph"
    return "float" if isinstance(value, float) else "string" if isinstance(value, str) else "int"
