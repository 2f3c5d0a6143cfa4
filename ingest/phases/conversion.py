"""Conversion: sort a section's nodes and upgrade each to its one canonical form.

Nodes go to the builder one by one, so an upgrade sees the inferred types of its inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ingest.errors import Code, IngestError
from ingest.ir import OMITTED, Attribute, SparseData, Value
from ingest.ops import catalog
from ingest.ops.base import Draft, InvalidNode, Op, Opaque
from ingest.ops.bodies import Body
from ingest.ops.constants import Constant, Identity
from ingest.ops.slicing import Split
from ingest.phases.builder import Builder
from ingest.phases.context import NEWEST_OPSETS, Context, Origin, plain_domain
from ingest.phases.declared_types import Hints
from ingest.phases.ordering import SourceNode, SubgraphNames, is_sorted, sort, source_nodes
from ingest.wire.proto import GraphProto, text

BodyMaker: TypeAlias = Callable[["Conversion", GraphProto, SubgraphNames], Body]

_UNVERSIONED = "com.microsoft"  # its operators gain attributes and inputs under one opset number


class Conversion:
    """Converts one section into `builder`, looking names up in `scope` and adding to it."""

    def __init__(
        self,
        section: GraphProto,
        scope: dict[str, Value],
        context: Context,
        builder: Builder,
        make_body: BodyMaker,
    ) -> None:
        self.scope = scope
        self.context = context
        self.builder = builder
        self.hints = Hints(section, context, builder)
        self._section = section
        self._make_body = make_body
        self._node: SourceNode | None = None
        self._configured: dict[tuple[Any, ...], tuple[dict[str, Any], Op]] = {}

    def run(self, *, inlined: bool = False) -> list[Value]:
        """The values of the section's outputs. The names of an `inlined` section may be taken already."""
        builder, scope = self.builder, self.scope
        nodes = source_nodes(self._section)
        builder.limits.check("nodes", len(nodes), "the number of nodes")
        if not is_sorted(nodes, set(scope)):
            nodes = sort(nodes, scope)
            builder.warn(
                Code.UNSORTED_NODES, f"the nodes of graph {text(self._section.name)!r} were not in order"
            )
        if not inlined:
            builder.names.taken.update(scope, [name for node in nodes for name in node.outputs])
        scope[""] = OMITTED
        for node in nodes:
            names = [name and builder.names.claim(name) for name in node.outputs] if inlined else node.outputs
            values = self._guarded(node, names)
            for index, value in enumerate(values):
                if name := node.outputs[index]:
                    scope[name] = value
                    if name in self.hints.declared:
                        self.hints.apply(name, value)
        del scope[""]
        return [self._output(text(entry.name)) for entry in self._section.output]

    def _output(self, name: str) -> Value:
        if name not in self.scope:
            raise IngestError(Code.INVALID_GRAPH, f"nothing defines the output {name!r}")
        self.hints.apply(name, self.scope[name])
        return self.scope[name]

    def describe(self, problem: object) -> str:
        """`problem`, said of the node that is being converted."""
        function = self.builder.function
        return f"{self._node}{f' in function {function!r}' if function else ''}: {problem}"

    def _guarded(self, node: SourceNode, names: list[str]) -> Sequence[Value]:
        self._node = node
        try:
            return self._convert(node, names)
        except InvalidNode as error:
            raise IngestError(Code.INVALID_NODE, self.describe(error)) from None
        except IngestError as error:
            raise IngestError(error.code, self.describe(error.message)) from error.__cause__
        except Exception as error:
            error.add_note(self.describe("raised while converting it"))
            raise

    def _convert(self, node: SourceNode, names: list[str]) -> Sequence[Value]:
        proto, builder, origins = node.proto, self.builder, self.context.origins
        origin = origins[int(proto.overload or 0)] if len(origins) > 1 else origins[0]
        builder.function = origin.function
        domain = proto.domain and plain_domain(proto.domain)
        inputs = [self.scope[name] for name in node.inputs]
        if (cls := catalog.find(domain, proto.op_type)) is None or cls.ir_only:
            return self._place_opaque(node, domain, origin, inputs, names)
        if (
            cls is Identity
            and "identity" in builder.passes
            and len(names) == len(inputs) == 1
            and node.inputs[0]
        ):
            builder.counts["identity"] += 1
            return inputs
        opset = origin.opsets.get(domain) or self._assume_opset(domain, origin)
        try:
            return self._place(node, cls, opset, inputs, names)
        except InvalidNode as error:
            if opset <= NEWEST_OPSETS.get(domain, opset) and domain != _UNVERSIONED:
                raise
            builder.warn(Code.UNKNOWN_FORM, self.describe(f"kept opaque, since {error}"))
            return self._place_opaque(node, domain, origin, [self.scope[name] for name in node.inputs], names)

    def _assume_opset(self, domain: str, origin: Origin) -> int:
        if domain in NEWEST_OPSETS:
            raise IngestError(Code.INVALID_GRAPH, f"the model imports no opset for {domain or 'ai.onnx'}")
        self.builder.warn(Code.MISSING_OPSET, f"the model imports no opset for {domain!r}: taken as 1")
        return 1

    def _attributes(self, node: SourceNode) -> list[Attribute]:
        attributes = []
        subgraph_names = iter(node.subgraph_names or ())
        for proto in node.proto.attribute:
            if proto.ref_attr_name:
                raise InvalidNode(f"its attribute {text(proto.name)!r} is a reference outside any function")
            attribute = self.context.values.attribute(proto)
            if attribute.kind.startswith("graph"):
                sections = attribute.value if attribute.kind == "graphs" else [attribute.value]
                bodies = tuple(self._body(section, next(subgraph_names, None)) for section in sections)
                attribute = Attribute(
                    attribute.name, attribute.kind, bodies if attribute.kind == "graphs" else bodies[0]
                )
            attributes.append(attribute)
        return attributes

    def _body(self, section: GraphProto, names: SubgraphNames | None) -> Body:
        if names is None:
            raise InvalidNode("a graph attribute has no graph")
        for name in sorted(name for name in names.defined if name in self.scope):
            self.builder.warn(
                Code.SHADOWED_NAME, self.describe(f"its subgraph's {name!r} hides an outer value")
            )
        return self._make_body(self, section, names)

    def _finished(self, value: Any) -> Any:
        """An attribute's value, with any subgraph that no rule has built taken at its word."""
        if isinstance(value, tuple) and value and isinstance(value[0], Body):
            return tuple(map(self._finished, value))
        return (
            value.build([*map(self.hints.adopted, value.declared_inputs)])
            if isinstance(value, Body)
            else value
        )

    def _place_opaque(
        self, node: SourceNode, domain: str, origin: Origin, inputs: list[Value], names: list[str]
    ) -> Sequence[Value]:
        if not node.proto.op_type:
            raise InvalidNode("it names no operator")
        if not origin.opsets.get(domain):
            self._assume_opset(domain, origin)
        attributes = tuple(Attribute(a.name, a.kind, self._finished(a.value)) for a in self._attributes(node))
        op = Opaque(op_domain=domain, name=text(node.proto.op_type), values=attributes)
        return self.builder.place(op, inputs, names, text(node.proto.name))

    def _place(
        self, node: SourceNode, cls: type[Op], opset: int, inputs: list[Value], names: list[str]
    ) -> Sequence[Value]:
        builder = self.builder
        key = (
            (cls, *[a.SerializeToString() for a in node.proto.attribute])
            if node.has_attributes and cls is not Constant and not node.subgraph_names
            else None
        )
        known = self._configured.get(key) if key else None
        given = known[0] if known else self._settings(node, cls) if node.has_attributes else {}
        if not all(names) and cls is not Split:  # which counts its outputs, named or not
            names = names[: max((index + 1 for index, name in enumerate(names) if name), default=0)]
        if not names:
            return ()
        draft = Draft(opset, given.copy(), inputs, [*map(bool, names)], builder)
        builder.hint = names[0] or names[-1]
        if (replacement := cls.upgrade(draft)) is not None:
            return self._named(replacement, names, node)
        if known and draft.attributes == given:
            op = known[1]
        elif node.subgraph_names:
            op = catalog.configure(
                cls, {name: self._finished(value) for name, value in draft.attributes.items()}
            )
        else:
            op = catalog.configure(cls, draft.attributes)
            if key and draft.attributes == given:
                self._configured[key] = given, op
        return builder.place(op, draft.inputs, names, text(node.proto.name))

    def _settings(self, node: SourceNode, cls: type[Op]) -> dict[str, Any]:
        settings = {}
        for attribute in self._attributes(node):
            if attribute.name in settings:
                raise InvalidNode(f"it has the attribute {attribute.name!r} twice")
            if attribute.name != "consumed_inputs" and not attribute.name.startswith(
                "__"
            ):  # hints for runtimes
                settings[attribute.name] = attribute.value
        if cls is Constant and isinstance(sparse := settings.get("sparse_value"), SparseData):
            settings["sparse_value"] = self.context.values.dense(next(iter(node.outputs), ""), sparse)
        return settings

    def _named(self, values: Sequence[Value], names: list[str], node: SourceNode) -> Sequence[Value]:
        """Give the node's names to those values of its replacement that were made for it."""
        if len(values) < len(names):
            raise InvalidNode(f"it has {len(names)} outputs, but gives only {len(values)}")
        for name, value in zip(names, values, strict=False):
            if name and value in self.builder.unnamed:
                self.builder.unnamed.remove(value)
                value.name = name
                if value.producer is not None:
                    value.producer.name = text(node.proto.name)
        return values[: len(names)]
