"""Writes a graph as a Python function, with an expression for each node."""

import inspect
import struct
from collections.abc import Iterable, Sequence
from functools import cache
from textwrap import indent

from ingest import codegen, ops
from ingest.codegen.numpy_module.constants import NARROW, Constants, dtype_source
from ingest.codegen.numpy_module.operators import EXPRESSIONS, KERNELS, UNUSED_ATTRIBUTES
from ingest.codegen.numpy_module.statements import escaped, listed, statements
from ingest.ir import DType, Graph, Node, Value
from ingest.ir.names import Names
from ingest.ir.operator import values_by_name


class Functions:
    """Writes the function `forward`, and one for each subgraph, since Python limits how deep blocks nest."""

    def __init__(self, graph: Graph, reserved: Iterable[str]) -> None:
        self.names = codegen.identifiers(graph, reserved)
        """How each value is read. `statements` puts variables and expressions in place of most names."""
        self.constants = Constants()
        self.kernels: set[str] = set()
        self.sources: list[str] = []
        self._spare_names = Names([*reserved, *self.names.values()])
        self._function("forward", graph, graph.inputs)

    def _function(self, name: str, graph: Graph, parameters: Sequence[Value]) -> None:
        place = len(self.sources)  # before those of its subgraphs
        head = "".join(f"\n    {self.names[value]},  # {escaped(value.type)}" for value in parameters)
        if graph.fault:
            body = [f"raise ValueError({graph.fault!a})"]
        else:
            body = [*statements(graph, self._expression, self.names, self._spare_names.taken)]
            body.append(f"return {self._tuple(graph.outputs)}")
        lines = indent("\n".join(body).lstrip(), "    ")
        self.sources.insert(
            place, f"def {name}({head}\n):\n{lines}\n" if head else f"def {name}():\n{lines}\n"
        )

    def _expression(self, node: Node) -> str:
        op, dtype = node.op, node.outputs[0].dtype if node.outputs else DType.UNDEFINED
        if isinstance(op, ops.If | ops.Loop):
            results, count = self._choice(node, op) if isinstance(op, ops.If) else self._loop(node, op.body)
            wanted = len(node.outputs)
            return results + ("[0]" if wanted == 1 else "" if wanted == count else f"[:{wanted}]")
        if template := "{} / {}" if op.op_type == "Div" and dtype.is_float else EXPRESSIONS.get(op.op_type):
            return template.format(
                *map(self._read, node.inputs), "None"
            )  # an optional's input may be left out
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
            if not _is_default(key, given) and key not in UNUSED_ATTRIBUTES.get(name, ())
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
            calls[side] = f"{name}({listed(map(self._read, captures))})"
        results = f"({calls['then']} if {self._read(node.inputs[0])} else {calls['else']})"
        return results, len(op.then_branch.outputs)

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
        return f"({listed(map(self._read, values))}{',' * (len(values) == 1)})"

    def _setting(self, given: object) -> str:
        if isinstance(given, Value):
            return self._read(given)
        return dtype_source(given) if isinstance(given, DType) else ascii(given)

    def _read(self, value: Value) -> str:
        if value.is_omitted:
            return "None"
        name = self.names[value]
        return name if value.data is None else self.constants.read(name, value.data)


def _is_default(key: str, given: object) -> bool:
    """Whether a kernel does the same without this keyword."""
    if key in ("strides", "dilations", "steps") and isinstance(given, tuple):
        return all(step == 1 for step in given)
    return given is None or (key, given) == ("layout", "in_out")


@cache
def _draws(op_type: str) -> bool:
    return "rng" in inspect.signature(KERNELS[op_type]).parameters
