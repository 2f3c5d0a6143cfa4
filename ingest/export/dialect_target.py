"""A dialect of ONNX at one opset as the target of a lowering: how each node is spelled there."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from ingest import ops
from ingest.expansions.quantization import dequantize_at_run_time
from ingest.export import schemas
from ingest.export.barriers import is_filter
from ingest.export.quirks import (
    can_widen,
    is_in_gap,
    is_less_stable,
    needs_scalars,
    source_is_in_gap,
    widen,
    without_shape,
)
from ingest.export.target import Form, Target, named_outputs
from ingest.export.written_axes import restore_axes
from ingest.ir import OMITTED, Attribute, Graph, Node, Value
from ingest.ir.graph import Spelling
from ingest.ir.operator import Operator
from ingest.ir.summary import qualified_name
from ingest.ops.base import Inexpressible
from ingest.options import Dialect
from ingest.phases.builder import Builder
from ingest.tracing.replacements import Rewrite

LOWEST_DEFAULT = 21
"""The first opset that an export with no chosen one tries."""


def exclusion(dialect: Dialect, op: Operator) -> str:
    """Why the dialect does not have the operator at any opset. Empty if it may."""
    if dialect.operators is not None and qualified_name(op) not in dialect.operators:
        return "not in the list of operators"
    if dialect.standard and not schemas.is_standard(op.identity[0], op.op_type):
        return "not one of ONNX's own operators"
    return ""


class DialectTarget(Target):
    """A dialect's operators at one opset of the default domain, as the target of a lowering.

    With `trusts_source`, what the source wrote is written again even if ONNX's schemas refuse it. With
    `may_rise`, an operator that only a later opset has is an obstacle, so that the caller tries that opset.
    """

    def __init__(
        self,
        graph: Graph,
        dialect: Dialect,
        opset: int,
        *,
        trusts_source: bool = False,
        may_rise: bool = False,
    ) -> None:
        self.opsets = {**graph.info.opsets, "": opset}
        self.used = {"": opset}
        """The lowest opset, from the source's on, that allows all nodes of each domain."""
        self._may_rise = may_rise
        self._exclusion = partial(exclusion, dialect)
        self._source = graph.info.opsets.get("", LOWEST_DEFAULT)
        self._trusts_source = trusts_source
        self._graph = graph

    @cached_property
    def _minds_gaps(self) -> bool:
        return not source_is_in_gap(self._graph, self._source)

    @cached_property
    def _quantizes(self) -> bool:
        kinds = ("QuantizeLinear", "DynamicQuantizeLinear")
        return any(node.op.op_type in kinds for node in self._graph.walk())

    def preferred_expansions(self, node: Node) -> Sequence[Rewrite]:
        """Keep a convolution's quantised filter from becoming a constant, if the model quantises values.

        For a constant filter onnxruntime picks a kernel that sums in another order. The last bits then
        differ from the source's, and a later QuantizeLinear can round them to another code.
        """
        is_listed = isinstance(node.op, ops.DequantizeLinear) and not self._exclusion(node.op)
        applies = is_listed and self._quantizes and is_filter(node.outputs[0])
        return [dequantize_at_run_time] if applies else []

    def for_steps(self) -> Target:
        strict = copy.copy(self)  # which shares `used`
        strict._trusts_source = False
        return strict

    def writes_out(self, node: Node) -> bool:
        is_beyond_any_opset = bool(self._exclusion(node.op)) or is_less_stable(node, self._graph)
        return not self._may_rise or is_beyond_any_opset

    def draft(self, node: Node, emit: Builder) -> ops.Draft:
        draft = super().draft(node, emit)
        draft.opset, draft.source_opset = self.opsets.get(node.op.domain, self.opsets[""]), self._source
        if node.notes and not self._may_rise and self.opsets[""] == self._source:
            draft.absorbed = tuple(absorbed.op_type for absorbed in node.notes.absorbed)
        restore_axes(node, draft)
        return draft

    def express(self, node: Node, emit: Builder, in_faulty_branch: bool) -> Form | Sequence[Value]:
        if is_less_stable(node, self._graph):
            raise Inexpressible("onnxruntime could give NaN for it")
        try:
            return self._express(node, emit, in_faulty_branch)
        except Inexpressible:
            # The steps of an expansion would have no kernel, or would round each on its own.
            if can_widen(node) and self._minds_gaps:
                return widen(node, emit)
            raise

    def _express(self, node: Node, emit: Builder, in_faulty_branch: bool) -> Form | Sequence[Value]:
        op, wanted = node.op, named_outputs(node)
        form = self._as_written(node, wanted)
        if form is None or self._exclusion(form.op):
            form = None
            if not getattr(op, "ir_only", False) and (reason := self._exclusion(op)):
                raise Inexpressible(reason)
        if op.is_opaque or not isinstance(op, ops.Op):
            domain, name = op.identity
            if not domain and schemas.is_standard("", name) and self.opsets[""] < self._source:
                raise Inexpressible("its form is not known")
            self.used.setdefault(domain, self.opsets.get(domain, 1))
            return Form(op, node.inputs, wanted)
        if form is None or (self._refusal(form, node) and not self._trusts_source):
            draft = self.draft(node, emit)
            if (replacement := op.lower(draft)) is not None:
                return replacement
            form = _spelled(op, draft)
            if reason := self._exclusion(form.op) or self._refusal(form, node):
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
        if reason and self._trusts_source:
            newest_form = _signature(Form(node.op, node.inputs, form.wanted), node)
            if all(schemas.lowest_opset(one, 1) is None for one in (signature, newest_form)):
                return ""
        return reason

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
    return schemas.Signature(form.op.identity[0], form.op.op_type, attributes, inputs, outputs)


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
