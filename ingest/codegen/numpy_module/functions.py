"""Writes a graph as a Python function with a statement for each node."""

import inspect
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from ingest import codegen, ops
from ingest.codegen.numpy_module.constants import NARROW, Constants, dtype_source
from ingest.codegen.numpy_module.operators import EXPRESSIONS, KERNELS, UNUSED_ATTRIBUTES
from ingest.ir import DType, Graph, Node, Value
from ingest.ir.names import Names
from ingest.ir.operator import values_by_name

_LONGEST_COMMENT = 100


class Functions:
    """Writes the function `forward`, and one for each subgraph, since Python limits how deep blocks nest."""

    def __init__(self, graph: Graph, reserved: Iterable[str]) -> None:
        self.names = codegen.identifiers(graph, reserved)
        self.constants = Constants()
        self.kernels: set[str] = set()
        self.sources: list[str] = []
        self._spare_names = Names([*reserved, *self.names.values()])
        self._function("forward", graph, graph.inputs)

    def _function(self, name: str, graph: Graph, parameters: Sequence[Value]) -> None:
        place = len(self.sources)
        head = [f"    {self.names[value]},  # {_comment(value)}" for value in parameters]
        body = [f"raise ValueError({graph.fault!a})"] if graph.fault else self._statements(graph)
        lines = [f"def {name}(", *head, "):", *(f"    {line}" for line in body), ""]
        self.sources.insert(place, "\n".join(lines))

    def _statements(self, graph: Graph) -> Iterator[str]:
        last_reads = _last_reads(graph)
        for node in graph.nodes:
            targets = ", ".join("_" if value.is_omitted else self.names[value] for value in node.outputs)
            yield f"{targets or '_'} = {self._expression(node)}  # {', '.join(map(_comment, node.outputs))}"
            if dead := last_reads.get(node):
                yield f"del {', '.join(self.names[value] for value in dead)}"
        yield f"return {self._tuple(graph.outputs)}"

    def _expression(self, node: Node) -> str:
        op, dtype = node.op, node.outputs[0].dtype if node.outputs else DType.UNDEFINED
        if isinstance(op, ops.If | ops.Loop):
            results, count = self._choice(node, op) if isinstance(op, ops.If) else self._loop(node, op.body)
            wanted = len(node.outputs)
            return results + ("[0]" if wanted == 1 else "" if wanted == count else f"[:{wanted}]")
        if template := "{} / {}" if op.op_type == "Div" and dtype.is_float else EXPRESSIONS.get(op.op_type):
            return template.format(*map(self._read, node.inputs), "None")
        if isinstance(op, ops.Cast | ops.BitCast) and op.to in NARROW:
            return self._call("wrapped", self._kernel_call(node), str(op.to.bits))
        return self._kernel_call(node)

    def _kernel_call(self, node: Node) -> str:
        name = node.op.op_type
        if isinstance(node.op, ops.Range):  # its parameters give the result its dtype
            return self._call(KERNELS[name].__name__, *map(self._read, node.inputs))
        settings = node.parameters | values_by_name(node.op.attributes())
        keywords = {
            key: self._setting(given)
            for key, given in settings.items()
            if given is not None and key not in UNUSED_ATTRIBUTES.get(name, ())
        }
        if len(node.outputs) > 1:
            keywords["outputs"] = str(len(node.outputs))
        if _draws(name):
            keywords.pop("seed", None)
            keywords["rng"] = self._generator(settings.get("seed"))
        listed = (f"{key}={source}" for key, source in keywords.items())
        return self._call(KERNELS[name].__name__, *map(self._read, node.operands), *listed)

    def _generator(self, seed: float | None) -> str:
        """Each node has its own, which goes on from one run to the next."""
        name = self._spare_names.claim("rng")
        bits = "" if seed is None else int.from_bytes(struct.pack("d", seed), "little")
        self.constants.definitions[name] = f"np.random.default_rng({bits})"
        return name

    def _choice(self, node: Node, op: ops.If) -> tuple[str, int]:
        """An If's results, and their number."""
        calls = {}
        for branch, outer in node.bindings():
            side = "then" if branch is op.then_branch else "else"
            name, captures = self._subgraph(f"{side}_branch", branch, outer)
            calls[side] = f"{name}({', '.join(map(self._read, captures))})"
        return f"({calls['then']} if {self._read(node.inputs[0])} else {calls['else']})", len(
            op.then_branch.outputs
        )

    def _loop(self, node: Node, body: Graph) -> tuple[str, int]:
        """A Loop's results, and their number."""
        name, captures = self._subgraph("loop_body", body, node.captures)
        state = node.inputs[2:]
        arguments = [self._read(node.input(0)), self._read(node.input(1)), self._tuple(state)]
        if captures:
            arguments.append(f"captures={self._tuple(captures)}")
        if scans := body.outputs[1 + len(state) :]:
            shapes = [(0, *(dim if isinstance(dim, int) else 0 for dim in v.shape or ())) for v in scans]
            empties = (f"({shape}, {dtype_source(v.dtype)})" for shape, v in zip(shapes, scans, strict=True))
            arguments.append(f"scans=[{', '.join(empties)}]")
        if any(ranks := tuple(value.rank or 0 for value in body.inputs[:2])):
            arguments.append(f"ranks={ranks}")
        return self._call("loop", name, *arguments), len(body.outputs) - 1

    def _subgraph(self, wanted: str, graph: Graph, outer: Sequence[Value]) -> tuple[str, list[Value]]:
        """Write a subgraph's function. Give its name, and the outer values that it takes after its inputs."""
        pairs = zip(graph.captures, outer, strict=True)
        passed = {value: inner for inner, value in pairs if not inner.is_constant}
        name = self._spare_names.claim(wanted)
        self._function(name, graph, [*graph.inputs, *passed.values()])
        return name, [*passed]

    def _call(self, kernel: str, *arguments: str) -> str:
        self.kernels.add(kernel)
        return f"{kernel}({', '.join(arguments)})"

    def _tuple(self, values: Sequence[Value]) -> str:
        return f"({', '.join(map(self._read, values))}{',' * (len(values) == 1)})"

    def _setting(self, given: object) -> str:
        if isinstance(given, Value):
            return self._read(given)
        return dtype_source(given) if isinstance(given, DType) else ascii(given)

    def _read(self, value: Value) -> str:
        if value.is_omitted:
            return "None"
        name = self.names[value]
        return name if value.data is None else self.constants.read(name, value.data)


@cache
def _draws(op_type: str) -> bool:
    return "rng" in inspect.signature(KERNELS[op_type]).parameters


def _last_reads(graph: Graph) -> dict[Node, list[Value]]:
    """For each node, the computed values that nothing needs after it. Tiny ones are not worth a line."""
    last = {value: node for node in graph.nodes for value in (*node.inputs, *node.captures, *node.outputs)}
    kept, dead = set(graph.outputs), defaultdict(list)
    for value, node in last.items():
        if value.producer and value.kind in ("tensor", "other") and not (value.is_constant or value in kept):
            dead[node].append(value)
    return dead


def _comment(value: Value) -> str:
    """The type, escaped, since its dims have names from the model."""
    text = ascii(str(value.type or "?"))[1:-1]
    return text if len(text) <= _LONGEST_COMMENT else f"{text[:_LONGEST_COMMENT]}..."
