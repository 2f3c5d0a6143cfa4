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
from ingest.phases.context import Origin, plain_domain
from ingest.phases.ordering import given_names, subgraphs_of
from ingest.wire.proto import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, text

_Key: TypeAlias = tuple[str, str, str]
_COUNTED = "the number of nodes after inlining"
_WEIGHED = "the size of the graph after inlining"


def inline_functions(model: ModelProto, opsets: dict[str, int], limits: Limits) -> list[Origin]:
    """Inline every call. The result is `Context.origins`."""
    if not model.functions:
        return [Origin("", opsets)]
    inliner = _Inliner(model, opsets, limits)
    inliner.check_size(model.graph)
    for node in _all_nodes(model.graph.node):
        if not inliner.callee(node):
            node.overload = ""
    inliner.expand(model.graph, 0)
    return inliner.origins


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
    def __init__(self, model: ModelProto, opsets: dict[str, int], limits: Limits) -> None:
        self.origins = [Origin("", opsets)]
        self._limits = limits
        self._nodes = 0
        self._bytes = 0
        self._functions: dict[_Key, FunctionProto] = {}
        self._origin_numbers: dict[_Key, str] = {}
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

    def expand(self, graph: GraphProto, depth: int) -> None:
        self._limits.check("depth", depth, "the nesting of subgraphs after inlining")
        expanded = []
        pending = list(graph.node)[::-1]
        while pending:
            node = pending.pop()
            self._nodes += 1  # a graph that is passed as an attribute may be used many times
            self._limits.check("nodes", self._nodes, _COUNTED)
            if key := self.callee(node):
                pending += self._instantiate(key, node, graph)[::-1]
                continue
            for subgraph in subgraphs_of(node):
                self.expand(subgraph, depth + 1)
            expanded.append(node)
        del graph.node[:]
        graph.node.extend(expanded)

    def _origin(self, key: _Key) -> str:
        if key not in self._origin_numbers:
            imports = {
                plain_domain(entry.domain): entry.version for entry in self._functions[key].opset_import
            }
            self._origin_numbers[key] = str(len(self.origins))
            self.origins.append(Origin(_label(key), self.origins[0].opsets | imports))
        return self._origin_numbers[key]

    def _instantiate(self, key: _Key, call: NodeProto, graph: GraphProto) -> list[NodeProto]:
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
        attributes = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
        instance = _Instance(
            self, key, self._calls.claim(text(call.name) or key[1]), attributes, self._origin(key)
        )
        instance.rewrite(body, self.fresh_names(instance.prefix, body) | names)
        graph.value_info.extend(body.value_info)
        for node in body.node if call.metadata_props else ():
            own = {entry.key for entry in node.metadata_props}
            node.metadata_props.extend(entry for entry in call.metadata_props if entry.key not in own)
        return [*body.node, *copies]

    def fresh_names(self, prefix: str, graph: GraphProto) -> dict[str, str]:
        return {name: self._names.claim(f"{prefix}/{name}") for name in _defined_names(graph)}


class _Instance:
    """One call of a function."""

    def __init__(
        self, inliner: _Inliner, key: _Key, prefix: str, attributes: dict[str, AttributeProto], origin: str
    ) -> None:
        self.prefix = prefix
        self._inliner = inliner
        self._key = key
        self._attributes = attributes
        self._origin = origin

    def rewrite(self, graph: GraphProto, names: MutableMapping[str, str]) -> None:
        """Give a copy of the function's body, or a graph within it, this call's names and attributes."""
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
                node.overload = self._origin
                node.name = f"{self.prefix}/{text(node.name)}" if node.name else ""
            for subgraph in subgraphs_of(node):
                self.rewrite(subgraph, ChainMap(self._inliner.fresh_names(self.prefix, subgraph), names))
            self._bind_attributes(node)

    def _renamed(self, name: str, names: MutableMapping[str, str]) -> str:
        if (renamed := names.get(text(name))) is None:
            problem = f"the function {_label(self._key)!r} reads {text(name)!r}, which nothing defines"
            raise IngestError(Code.INVALID_GRAPH, problem)
        return renamed

    def _bind_attributes(self, node: NodeProto) -> None:
        for index in reversed(range(len(node.attribute))):
            attribute = node.attribute[index]
            if attribute.ref_attr_name in self._attributes and attribute.ref_attr_name:
                name = text(attribute.name)
                self._inliner.weigh(self._attributes[attribute.ref_attr_name].ByteSize())
                attribute.CopyFrom(self._attributes[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[index]
