"""Inlines a model's local functions, in place, before any other phase sees its nodes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, MutableMapping
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

from ingest.errors import Code, IngestError
from ingest.ir.names import Names
from ingest.ops import catalog
from ingest.options import Limits
from ingest.phases.context import Inlined, Origin, Section, plain_domain
from ingest.phases.ordering import given_names, graphs_in, subgraphs_of
from ingest.wire.proto import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, text

_Key: TypeAlias = tuple[str, str, str]
_Attributes: TypeAlias = dict[str, tuple[AttributeProto, "_Instance"]]
"""Those of a call by name, each with the instance in whose text it stands."""
_COUNTED = "the number of nodes after inlining"
_WEIGHED = "the size of the graph after inlining"


def inline_functions(
    model: ModelProto, opsets: dict[str, int], limits: Limits
) -> tuple[Section, list[Origin]]:
    """The model's graph with every call inlined, and all the origins of its nodes."""
    own = Origin("", opsets)
    if not model.functions:
        return Section(model.graph, own), [own]
    inliner = _Inliner(model, own, limits)
    inliner.check_size(model.graph)
    inlined = inliner.expand(model.graph, inliner.main, 0)
    return Section(model.graph, own, inlined), [own, *inliner.origins.values()]


def _all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs_of(node):
            yield from _all_nodes(graph.node)


def _defined_names(graph: GraphProto) -> list[str]:
    return [*given_names(graph), *(text(name) for node in graph.node for name in node.output if name)]


def _label(key: _Key) -> str:
    domain, name, overload = key
    return ".".join(filter(None, (domain, name))) + (f":{overload}" if overload else "")


class _Inliner:
    """Replaces each call of a model's local functions by the function's nodes."""

    def __init__(self, model: ModelProto, own: Origin, limits: Limits) -> None:
        self.main = _Instance(self, own)
        self.origins: dict[_Key, Origin] = {}
        self._limits = limits
        self._nodes = 0
        self._bytes = 0
        self._functions: dict[_Key, FunctionProto] = {}
        for function in model.functions:
            key = plain_domain(function.domain), text(function.name), text(function.overload)
            if key in self._functions:
                raise IngestError(Code.INVALID_GRAPH, f"the function {_label(key)!r} is defined twice")
            if key[0] or key[2] or catalog.find("", key[1]) is None:  # a standard operator stays itself
                self._functions[key] = function
        graphs = [
            model.graph,
            *(graph for node in _all_nodes(model.graph.node) for graph in subgraphs_of(node)),
        ]
        self._names = Names(name for graph in graphs for name in _defined_names(graph))
        self._calls = Names()

    def callee(self, node: NodeProto) -> _Key | None:
        key = plain_domain(node.domain), text(node.op_type), text(node.overload)
        return key if key in self._functions else None

    def check_size(self, graph: GraphProto) -> None:
        """Refuse recursion and exponential growth by counting, before a node is copied."""
        top = [self.callee(node) for node in _all_nodes(graph.node)]
        calls: dict[_Key, list[_Key | None]] = {}
        pending = [*filter(None, top)]
        while pending:
            if (key := pending.pop()) not in calls:
                calls[key] = [self.callee(node) for node in _all_nodes(self._functions[key].node)]
                pending += filter(None, calls[key])
        sizes: dict[_Key | None, int] = {None: 0}
        lengths: dict[_Key | None, int] = {None: 0}
        try:
            for key in TopologicalSorter(
                {key: [*filter(None, inner)] for key, inner in calls.items()}
            ).static_order():
                sizes[key] = sum(1 + sizes[inner] for inner in calls[key])
                self._limits.check("nodes", sizes[key], _COUNTED)
                lengths[key] = self._functions[key].ByteSize() + sum(lengths[inner] for inner in calls[key])
        except CycleError as error:
            cycle = " calls ".join(map(_label, reversed(error.args[1])))
            raise IngestError(Code.RECURSIVE_FUNCTION, f"a function calls itself: {cycle}") from None
        self._limits.check("nodes", sum(1 + sizes[key] for key in top), _COUNTED)
        self.weigh(graph.ByteSize() + sum(lengths[key] for key in top))

    def weigh(self, size: int) -> None:
        """Count bytes that the graph is about to gain."""
        self._bytes += size
        self._limits.check("graph_bytes", self._bytes, _WEIGHED)

    def expand(self, graph: GraphProto, within: _Instance, depth: int) -> list[Inlined]:
        """Replace the calls in a graph that stands in the text of `within`."""
        self._limits.check("depth", depth, "the nesting of subgraphs after inlining")
        expanded, inlined = [], []
        pending = [(node, within) for node in graph.node][::-1]
        while pending:
            node, instance = pending.pop()
            self._nodes += 1  # a graph that is passed as an attribute may be used many times
            self._limits.check("nodes", self._nodes, _COUNTED)
            attributes = instance.bind_attributes(node)
            if key := self.callee(node):
                given = {attribute.name: (attribute, writer) for attribute, writer in attributes}
                pending += self._instantiate(key, node, given, graph)[::-1]
                continue
            inner = [
                self.expand(subgraph, writer, depth + 1)
                for attribute, writer in attributes
                for subgraph in graphs_in(attribute)
            ]
            expanded.append(node)
            inlined.append(Inlined(instance.origin, inner))
        del graph.node[:]
        graph.node.extend(expanded)
        return inlined

    def _origin(self, key: _Key) -> Origin:
        if key not in self.origins:
            imports = {
                plain_domain(entry.domain): entry.version for entry in self._functions[key].opset_import
            }
            self.origins[key] = Origin(_label(key), self.main.origin.opsets | imports)
        return self.origins[key]

    def _instantiate(
        self, key: _Key, call: NodeProto, attributes: _Attributes, graph: GraphProto
    ) -> list[tuple[NodeProto, _Instance]]:
        function = self._functions[key]
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise IngestError(Code.INVALID_NODE, f"a call of {_label(key)!r} has too many inputs or outputs")
        body = GraphProto(node=function.node, value_info=function.value_info)
        actual = [*map(text, call.input), *[""] * len(function.input)]
        names = {"": ""} | dict(zip(map(text, function.input), actual, strict=False))
        copies = []
        for formal, output in zip(map(text, function.output), map(text, call.output), strict=False):
            if output and formal in names:
                copies.append(NodeProto(op_type="Identity", input=[names[formal]], output=[output]))
            elif output:
                names[formal] = output
        instance = _Instance(self, self._origin(key), self._calls.claim(text(call.name) or key[1]))
        instance.attributes = {a.name: (a, instance) for a in function.attribute_proto} | attributes
        instance.rewrite(body, self.fresh_names(instance.prefix, body) | names)
        graph.value_info.extend(body.value_info)
        for node in body.node if call.metadata_props else ():
            own = {entry.key for entry in node.metadata_props}
            node.metadata_props.extend(entry for entry in call.metadata_props if entry.key not in own)
        return [(node, instance) for node in body.node] + [(node, self.main) for node in copies]

    def fresh_names(self, prefix: str, graph: GraphProto) -> dict[str, str]:
        return {name: self._names.claim(f"{prefix}/{name}") for name in _defined_names(graph)}


class _Instance:
    """One call of a function, or the model's own graph."""

    def __init__(self, inliner: _Inliner, origin: Origin, prefix: str = "") -> None:
        self.origin = origin
        self.prefix = prefix
        self.attributes: _Attributes = {}
        self._inliner = inliner

    def rewrite(self, graph: GraphProto, names: MutableMapping[str, str]) -> None:
        """Give a copy of the function's body, or a graph within it, this call's names."""
        sparse = [tensor.values for tensor in graph.sparse_initializer]
        for entries in (graph.input, graph.output, graph.initializer, sparse):
            for entry in entries:
                entry.name = self._renamed(entry.name, names)
        for hint in graph.value_info:
            hint.name = names.get(text(hint.name), "")
        for node in graph.node:
            node.input[:] = [self._renamed(name, names) for name in node.input]
            node.output[:] = [self._renamed(name, names) for name in node.output]
            if not self._inliner.callee(node):
                node.name = f"{self.prefix}/{text(node.name)}" if node.name else ""
            for subgraph in subgraphs_of(node):
                self.rewrite(subgraph, ChainMap(self._inliner.fresh_names(self.prefix, subgraph), names))

    def _renamed(self, name: str, names: MutableMapping[str, str]) -> str:
        if (renamed := names.get(text(name))) is None:
            problem = f"the function {self.origin.function!r} reads {text(name)!r}, which nothing defines"
            raise IngestError(Code.INVALID_GRAPH, problem)
        return renamed

    def bind_attributes(self, node: NodeProto) -> list[tuple[AttributeProto, _Instance]]:
        """Put this call's attributes where the node refers to them. Gives each with who wrote it."""
        bound = []
        for index in reversed(range(len(node.attribute))):
            attribute = node.attribute[index]
            if not attribute.ref_attr_name or self is self._inliner.main:
                bound.append((attribute, self))
            elif attribute.ref_attr_name in self.attributes:
                name, (given, writer) = text(attribute.name), self.attributes[attribute.ref_attr_name]
                self._inliner.weigh(given.ByteSize())
                attribute.CopyFrom(given)
                attribute.name = name
                bound.append((attribute, writer))
            else:
                del node.attribute[index]
        return bound[::-1]
