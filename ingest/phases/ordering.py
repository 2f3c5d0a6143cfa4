"""The names that nodes read and define, and an order in which they can run."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterable, Sequence
from itertools import filterfalse, repeat

import msgspec
from blake3 import blake3

from ingest.errors import Code, IngestError
from ingest.phases.context import Origin, Section, plain_domain
from ingest.wire.proto import AttributeProto, GraphProto, NodeProto, text

_MAY_BE_GRAPH = (AttributeProto.GRAPH, AttributeProto.UNDEFINED)
_MAY_BE_GRAPHS = (AttributeProto.GRAPHS, AttributeProto.UNDEFINED)
_LONGEST_KEY = 1024  # a tree ensemble's attributes have megabytes


class SourceNode(msgspec.Struct, gc=False):
    """A NodeProto with what every node needs read out once.

    It does not hold the proto, since protobuf slows down with each of its objects that is alive.
    """

    siblings: Sequence[NodeProto]
    index: int
    origin: Origin
    op_type: str
    domain: str
    name: str
    inputs: list[str]
    outputs: list[str]
    has_notes: bool
    attribute_keys: tuple[bytes | str, ...] | None = ()
    """Equal for equal attributes. Empty for a Constant and None beside subgraphs, which seldom repeat."""
    subgraphs: Sequence[tuple[Section, SubgraphNames]] = ()

    @property
    def proto(self) -> NodeProto:
        return self.siblings[self.index]

    def reads(self) -> list[str]:
        if not self.subgraphs:
            return self.inputs
        return self.inputs + [name for _, names in self.subgraphs for name in names.free]

    def __str__(self) -> str:
        label = repr(self.name) if self.name else f"with output {next(filter(None, self.outputs), '')!r}"
        return f"{self.op_type} node {label}"


class SubgraphNames(msgspec.Struct):
    """The names of a subgraph and of those within it."""

    free: list[str]
    """Those that an outer graph must define, in the order of their first use."""
    defined: set[str]
    passed: list[str]
    """Its own inputs that its node passes."""
    nodes: int


def graphs_in(attribute: AttributeProto) -> Sequence[GraphProto]:
    if (kind := attribute.type) in _MAY_BE_GRAPH and attribute.HasField("g"):
        return (attribute.g,)
    return attribute.graphs if kind in _MAY_BE_GRAPHS else ()


def subgraphs_of(node: NodeProto) -> list[GraphProto]:
    return [graph for attribute in node.attribute[:] for graph in graphs_in(attribute)]


def given_names(graph: GraphProto) -> list[str]:
    """The inputs and initializers."""
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return [text(entry.name) for group in (graph.input, graph.initializer, sparse) for entry in group]


def passed_names(inputs: list[str], constants: Iterable[str]) -> list[str]:
    """The inputs of a subgraph, but for those that only repeat an initializer, as old IR versions require."""
    repeated = set(inputs).intersection(constants)
    return [name for name in inputs if name not in repeated]


def _texts(names: list[str]) -> list[str]:
    """`text` of each, with no call for each where all are UTF-8."""
    return [*map(text, names)] if bytes in map(type, names) else names


def source_nodes(section: Section) -> list[SourceNode]:
    nodes, protos, inlined = [], section.proto.node, section.inlined
    for index, proto in enumerate(protos):
        op_type, domain, name = proto.op_type, proto.domain, proto.name
        inputs, outputs = proto.input[:], proto.output[:]  # protobuf slices far faster than it iterates
        try:
            "".join([op_type, name, *inputs, *outputs])
        except TypeError:  # a name is not UTF-8
            op_type, name, inputs, outputs = text(op_type), text(name), _texts(inputs), _texts(outputs)
        node = SourceNode(
            protos,
            index,
            inlined[index].origin if inlined else section.origin,
            op_type,
            domain and plain_domain(domain),
            name,
            inputs,
            outputs,
            bool(proto.doc_string or proto.metadata_props),
        )
        if attributes := proto.attribute[:]:
            if graphs := [graph for attribute in attributes for graph in graphs_in(attribute)]:
                within = inlined[index].subgraphs if inlined else repeat(None)
                node.subgraphs = [
                    (Section(graph, section.origin, inner), _subgraph_names(graph))
                    for graph, inner in zip(graphs, within, strict=False)
                ]
                node.attribute_keys = None
            elif op_type != "Constant" or node.domain:
                node.attribute_keys = tuple(map(_key_of, attributes))
        nodes.append(node)
    return nodes


def _key_of(attribute: AttributeProto) -> bytes | str:
    """Equal for equal attributes: the attribute's bytes, or their digest if they are many."""
    content = attribute.SerializeToString()
    return content if len(content) <= _LONGEST_KEY else blake3(content).hexdigest()


def _subgraph_names(graph: GraphProto) -> SubgraphNames:
    """Keeps no node: a large subgraph waits for this before it can go to another process."""
    read: list[str] = []
    made: list[str] = []
    within = []
    for proto in graph.node:
        read += proto.input[:]
        made += proto.output[:]
        for attribute in proto.attribute[:]:
            for subgraph in graphs_in(attribute):
                within.append(_subgraph_names(subgraph))
                read += within[-1].free
    read += [output.name for output in graph.output]
    constants = [tensor.name for tensor in graph.initializer]
    sparse = [tensor.values.name for tensor in graph.sparse_initializer]
    inputs = [entry.name for entry in graph.input]
    defined = {*_texts(made + constants + sparse + inputs), ""}
    free = [
        name
        for name in dict.fromkeys(_texts([*filterfalse(defined.__contains__, read)]))
        if name not in defined
    ]
    names = SubgraphNames(free, defined, _texts(passed_names(inputs, constants)), len(graph.node))
    for inner in within:
        names.defined |= inner.defined
        names.nodes += inner.nodes
    names.defined.discard("")
    return names


def is_sorted(nodes: list[SourceNode], defined: set[str]) -> bool:
    """Whether each node reads only what comes before it. Their outputs must be new, and join `defined`."""
    defined.add("")
    ordered = True
    for node in nodes:
        if ordered and not defined.issuperset(node.reads() if node.subgraphs else node.inputs):
            ordered = False
        for name in node.outputs:
            if name in defined and name:
                raise IngestError(Code.INVALID_GRAPH, f"{node} defines {name!r}, which is defined already")
            defined.add(name)
    return ordered


def sort(nodes: list[SourceNode], given: Container[str]) -> list[SourceNode]:
    """The nodes in an order in which they can run, as close to theirs as can be."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
    waiting = [0] * len(nodes)
    followers: list[list[int]] = [[] for _ in nodes]
    for index, node in enumerate(nodes):
        for name in node.reads():
            if name in producers:
                followers[producers[name]].append(index)
                waiting[index] += 1
            elif name and name not in given:
                raise IngestError(Code.INVALID_GRAPH, f"{node} reads {name!r}, which nothing defines")
    ready = [index for index, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for follower in followers[index]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    if len(ordered) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waiting, strict=True) if count)
        raise IngestError(Code.INVALID_GRAPH, f"the graph has a cycle, which {stuck} depends on")
    return ordered
