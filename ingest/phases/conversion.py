"""Conversion: sort a section's nodes and upgrade each to its one canonical form.

Nodes go to the builder one by one, so an upgrade sees the inferred types of its inputs.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, Protocol

import msgspec

from ingest.errors import Code, IngestError
from ingest.ir import OMITTED, Attribute, Node, SparseData, TensorData, Value
from ingest.ir.graph import Spelling
from ingest.ir.operator import per_class, values_by_name
from ingest.ops import catalog
from ingest.ops.base import Draft, InvalidNode, Op, Opaque
from ingest.ops.bodies import Body, Call, Control, body_of
from ingest.ops.constants import Constant, Identity
from ingest.ops.control import If
from ingest.ops.dropped import DROPPED, Dropped
from ingest.ops.slicing import Split
from ingest.phases.annotations import attach, notes_of, spelling_of
from ingest.phases.builder import Builder
from ingest.phases.conditional_squeezes import ConditionalSqueezes
from ingest.phases.context import NEWEST_OPSETS, Context, Origin, Section
from ingest.phases.declared_types import Hints
from ingest.phases.ordering import SourceNode, SubgraphNames, is_sorted, sort, source_nodes
from ingest.phases.scheduling import Wave, waves
from ingest.wire.proto import AttributeProto, GraphProto, text

_UNVERSIONED = "com.microsoft"  # its operators gain attributes and inputs under one opset number


class BodyMaker(Protocol):
    """What conversion needs of `subgraphs.py`."""

    def body(self, outer: Conversion, section: Section, names: SubgraphNames) -> Body: ...

    def build_together(self, outer: Conversion, calls: Sequence[tuple[Body, Call]]) -> None: ...

    def for_trial(self) -> BodyMaker: ...


class _Written(msgspec.Struct):
    """An operator with its attributes as the source has them. Most nodes repeat an earlier one's."""

    settings: dict[str, Any]
    spelling: Spelling | None
    op: Op | None = None
    """The operator, once a node has shown that its upgrade leaves the attributes alone."""


@per_class
def _last_change(cls: type[Op]) -> float:
    """The opset from which the class has nothing to upgrade."""
    if inspect.getattr_static(cls, "upgrade") is not vars(Op)["upgrade"]:
        return math.inf
    return max((change.since for change in cls.opset_changes), default=0)


def _is_specified(cls: type[Op], domain: str, opset: int) -> bool:
    """Whether the class knows every form that such a node may have."""
    is_versioned = domain != _UNVERSIONED and not issubclass(cls, Dropped)
    return is_versioned and opset <= NEWEST_OPSETS.get(domain, opset)


_form = attrgetter("op_type", "domain", "attribute_keys", "origin")


class Conversion:
    """Converts one section into `builder`, looking names up in `scope` and adding to it."""

    def __init__(
        self, section: Section, scope: dict[str, Value], context: Context, builder: Builder, bodies: BodyMaker
    ) -> None:
        self.scope = scope
        self.context = context
        self.builder = builder
        self.hints = Hints(section.proto, context, builder)
        self._section = section
        self._bodies = bodies
        self._node: SourceNode | None = None
        self._written: dict[Hashable, _Written] = {}
        self._final: dict[Hashable, _Written] = {}
        """By all that a node says beside its names: the operators that take any inputs with no upgrade."""
        self._read_early: dict[int, list[Attribute]] = {}
        """The attributes of the nodes whose bodies were built together, by the node's identity."""
        self._squeezes: ConditionalSqueezes | None = None

    def run(self, *, inlined: bool = False) -> list[Value]:
        """The values of the section's outputs. The names of an `inlined` section may be taken already."""
        builder, scope, section = self.builder, self.scope, self._section.proto
        nodes = source_nodes(self._section)
        parents = [node for node in nodes if node.subgraphs]
        within = sum(names.nodes for node in parents for _, names in node.subgraphs)
        builder.limits.check("nodes", len(nodes) + within, "the number of nodes")
        if not is_sorted(nodes, defined := set(scope)):
            nodes = sort(nodes, scope)
            builder.warn(Code.UNSORTED_NODES, f"the nodes of graph {text(section.name)!r} were not in order")
        if not inlined:
            builder.names.take_over(defined)
        scope[""] = OMITTED
        if parents and "known-branch" in builder.passes:
            self._squeezes = ConditionalSqueezes(nodes, section)
        try:
            self._convert_all(nodes, waves(nodes) if parents else [], inlined)
        except InvalidNode as error:
            raise IngestError(Code.INVALID_NODE, self.describe(error)) from None
        except IngestError as error:
            raise IngestError(error.code, self.describe(error.message)) from error.__cause__
        except Exception as error:
            error.add_note(self.describe("raised while converting it"))
            raise
        del scope[""]
        return [self._output(text(entry.name)) for entry in section.output]

    def _convert_all(self, nodes: list[SourceNode], planned: list[Wave], inlined: bool) -> None:
        """Large subgraphs wait for each other, and the graph still gets its nodes in the source's order."""
        made = self.builder.nodes
        if not planned:
            for node in nodes:
                self._add(node, inlined)
            return
        start, by_source = len(made), dict[int, list[Node]]()

        def add_all(some: list[SourceNode]) -> None:
            for node in some:
                first = len(made)
                self._add(node, inlined)
                by_source[id(node)] = made[first:]

        for small, together in planned:
            add_all(small)
            self._bodies.build_together(self, [pair for node in together for pair in self._calls(node)])
            add_all(together)
        made[start:] = [new for node in nodes for new in by_source[id(node)]]

    def _calls(self, node: SourceNode) -> list[tuple[Body, Call]]:
        """The node's bodies, each with what it will be passed, as far as that is known before the upgrade."""
        self._node, domain = node, node.domain
        self._read_early[id(node)] = self._attributes(node)
        given = values_by_name(self._read_early[id(node)])
        if (cls := catalog.find(domain, node.op_type)) is None:
            return [(body, self._declared_call(body)) for body in given.values() if isinstance(body, Body)]
        if issubclass(cls, Control) and (opset := node.origin.opsets.get(domain)):
            draft = Draft(opset, given, [self.scope[name] for name in node.inputs], [], self.builder)
            with suppress(InvalidNode):  # the upgrade will say so
                return [(body_of(draft, name), call) for name, call in cls.calls(draft).items()]
        return []

    def _add(self, node: SourceNode, inlined: bool) -> None:
        self._node = node
        builder, outputs = self.builder, node.outputs
        first, builder.function = len(builder.nodes), node.origin.function
        names = [name and builder.names.claim(name) for name in outputs] if inlined else outputs
        inputs = [*map(self.scope.__getitem__, node.inputs)]
        written = self._final.get(_form(node))
        values: Sequence[Value]
        if written is not None and written.op is not None and names and "" not in names:
            values = builder.place(written.op, inputs, names, node.name)
            if written.spelling and len(builder.nodes) > first:
                attach(written.spelling, builder.nodes[-1], inputs, values, written.settings, False)
        else:
            values = self._convert(node, inputs, names)
        if node.has_notes:
            notes = notes_of(node.proto)
            for made in builder.nodes[first:]:
                made.notes = made.notes or notes
        for index, value in enumerate(values):
            if name := outputs[index]:
                self.scope[name] = value
                if name in self.hints.declared:
                    self.hints.apply(name, value)

    def _output(self, name: str) -> Value:
        if name not in self.scope:
            raise IngestError(Code.INVALID_GRAPH, f"nothing defines the output {name!r}")
        self.hints.apply(name, self.scope[name])
        return self.scope[name]

    def describe(self, problem: object) -> str:
        """`problem`, said of the node that is being converted."""
        function = self._node and self._node.origin.function
        return f"{self._node}{f' in function {function!r}' if function else ''}: {problem}"

    def _convert(self, node: SourceNode, inputs: list[Value], names: list[str]) -> Sequence[Value]:
        builder, origin, domain, op_type = self.builder, node.origin, node.domain, node.op_type
        cls = catalog.find(domain, op_type) or (None if domain else DROPPED.get(op_type))
        if cls is None or cls.ir_only:
            if not domain:
                builder.warn(Code.UNKNOWN_OPERATOR, self.describe("ONNX has no such operator"))
            return self._place_opaque(node, inputs, names)
        if (
            cls is Identity
            and "identity" in builder.passes
            and len(names) == len(inputs) == 1
            and node.inputs[0]
        ):
            builder.counts["identity"] += 1
            return inputs
        if cls is If and self._squeezes and len(inputs) == 1 and inputs[0].elements not in ((0,), (1,)):
            condition = self._squeezes.condition(node, self.scope, self._cannot_run)
            inputs = inputs if condition is None else [builder.constant(condition)]
        opset = origin.opsets.get(domain) or self._assume_opset(domain, origin)
        try:
            return self._place(node, cls, opset, inputs, names)
        except InvalidNode as error:
            if _is_specified(cls, domain, opset):
                raise
            builder.warn(Code.UNKNOWN_FORM, self.describe(f"kept opaque, since {error}"))
            return self._place_opaque(node, inputs, names)

    def _cannot_run(self, nodes: Sequence[SourceNode], scope: dict[str, Value]) -> bool:
        """Whether inference refuses one of these nodes. They are converted apart, and with no pass."""
        own = self.builder
        # Its own path keeps the trial's unknowns distinct from those that it is given.
        builder = Builder(limits=own.limits, path=f"{own.path}t", taken_symbols=own.taken_symbols)
        context = msgspec.structs.replace(self.context, passes=builder.passes)
        section = Section(GraphProto(), self._section.origin)
        trial = Conversion(section, scope | {"": OMITTED}, context, builder, self._bodies.for_trial())
        try:
            trial._convert_all([*nodes], [], inlined=False)
        except (InvalidNode, IngestError) as error:
            return isinstance(error, InvalidNode)
        return False

    def _assume_opset(self, domain: str, origin: Origin) -> int:
        if not domain:
            raise IngestError(Code.INVALID_GRAPH, "the model imports no opset for ai.onnx")
        opset = NEWEST_OPSETS.get(domain, 1)  # as in onnxruntime
        self.builder.warn(Code.MISSING_OPSET, f"the model imports no opset for {domain!r}: taken as {opset}")
        return opset

    def _attributes(self, node: SourceNode) -> list[Attribute]:
        if node.subgraphs and id(node) in self._read_early:
            return self._read_early.pop(id(node))
        attributes = []
        subgraphs = iter(node.subgraphs)
        for proto in node.proto.attribute[:]:
            if proto.ref_attr_name:
                raise InvalidNode(f"its attribute {text(proto.name)!r} is a reference outside any function")
            attribute = self.context.values.attribute(proto)
            if attribute.kind.startswith("graph"):
                sections = attribute.value if attribute.kind == "graphs" else [attribute.value]
                bodies = tuple(self._body(section, subgraphs) for section in sections)
                attribute = Attribute(
                    attribute.name, attribute.kind, bodies if attribute.kind == "graphs" else bodies[0]
                )
            attributes.append(attribute)
        return attributes

    def _body(self, proto: GraphProto, subgraphs: Iterator[tuple[Section, SubgraphNames]]) -> Body:
        section, names = next((pair for pair in subgraphs if pair[0].proto is proto), (None, None))
        if section is None or names is None:
            raise InvalidNode("a graph attribute has no graph")
        for name in sorted(self.scope.keys() & names.defined):
            self.builder.warn(
                Code.SHADOWED_NAME, self.describe(f"its subgraph's {name!r} hides an outer value")
            )
        return self._bodies.body(self, section, names)

    def _finished(self, value: Any) -> Any:
        """An attribute's value, with any subgraph that no rule has built taken at its word."""
        if isinstance(value, tuple) and value and isinstance(value[0], Body):
            return tuple(map(self._finished, value))
        return value.called(self._declared_call(value)) if isinstance(value, Body) else value

    def _declared_call(self, body: Body) -> Call:
        return Call([*map(self.hints.adopted, body.declared_inputs)])

    def _place_opaque(self, node: SourceNode, inputs: list[Value], names: list[str]) -> Sequence[Value]:
        domain, origin = node.domain, node.origin
        if not node.op_type:
            raise InvalidNode("it names no operator")
        if not origin.opsets.get(domain):
            self._assume_opset(domain, origin)
        attributes = tuple(Attribute(a.name, a.kind, self._finished(a.value)) for a in self._attributes(node))
        op = Opaque(op_domain=domain, name=node.op_type, values=attributes)
        return self.builder.place(op, inputs, names, node.name)

    def _place(
        self, node: SourceNode, cls: type[Op], opset: int, inputs: list[Value], names: list[str]
    ) -> Sequence[Value]:
        if cls is Constant and len(names) == 1 and (data := self._plain_constant(node)) is not None:
            return [Value.constant(names[0], data)]
        builder, written = self.builder, self._as_written(node, cls, opset)
        given = written.settings
        if not all(names) and cls is not Split:  # which counts its outputs, named or not
            names = names[: max((index + 1 for index, name in enumerate(names) if name), default=0)]
        if not names:
            return ()
        builder.hint, first = names[0] or names[-1], len(builder.nodes)
        values: Sequence[Value]
        draft = Draft(opset, given.copy(), inputs.copy(), [*map(bool, names)], builder)
        if (replacement := cls.upgrade(draft)) is not None:
            values = self._named(replacement, names, node)
        else:
            is_unchanged = draft.attributes == given
            op = (is_unchanged and written.op) or catalog.configure(
                cls, {name: self._finished(value) for name, value in draft.attributes.items()}
            )
            if is_unchanged:
                written.op = op
            values = builder.place(op, draft.inputs, names, node.name)
        if written.spelling and draft.repeatable and len(builder.nodes) > first:
            attach(written.spelling, builder.nodes[-1], inputs, values, given, replacement is not None)
        return values

    def _plain_constant(self, node: SourceNode) -> TensorData | None:
        """The tensor of a Constant as nearly all are written. They are a third of an exporter's nodes."""
        attributes = node.proto.attribute[:]
        if len(attributes) != 1 or node.inputs or not node.outputs[0]:
            return None
        [proto] = attributes
        is_plain = proto.name == "value" and proto.type == AttributeProto.TENSOR and not proto.ref_attr_name
        return self.context.values.tensor(proto.t) if is_plain else None

    def _as_written(self, node: SourceNode, cls: type[Op], opset: int) -> _Written:
        if cls is Constant:
            settings = values_by_name(self._settings(node))
            if isinstance(sparse := settings.get("sparse_value"), SparseData):
                settings["sparse_value"] = self.context.values.dense(next(iter(node.outputs), ""), sparse)
            return _Written(settings, None)
        key: Any = cls, opset, node.attribute_keys
        if node.subgraphs or (written := self._written.get(key)) is None:
            attributes = self._settings(node)
            written = _Written(values_by_name(attributes), spelling_of(cls, opset, attributes))
            if not node.subgraphs:
                self._written[key] = written
        is_plain = not node.subgraphs and cls is not Identity and _is_specified(cls, node.domain, opset)
        if is_plain and opset >= _last_change(cls):
            self._final[_form(node)] = written
        return written

    def _settings(self, node: SourceNode) -> list[Attribute]:
        settings: dict[str, Attribute] = {}
        for attribute in self._attributes(node):
            if attribute.name in settings:
                raise InvalidNode(f"it has the attribute {attribute.name!r} twice")
            is_runtime_hint = attribute.name == "consumed_inputs" or attribute.name.startswith("__")
            if not is_runtime_hint:
                settings[attribute.name] = attribute
        return list(settings.values())

    def _named(self, values: Sequence[Value], names: list[str], node: SourceNode) -> Sequence[Value]:
        """Give the node's names to those values of its replacement that were made for it."""
        if len(values) < len(names):
            raise InvalidNode(f"it has {len(names)} outputs, but gives only {len(values)}")
        for name, value in zip(names, values, strict=False):
            if name and value in self.builder.unnamed:
                self.builder.unnamed.remove(value)
                value.name = name
                if value.producer is not None:
                    value.producer.name = node.name
        return values[: len(names)]
