"""Writes a graph as a module, whose `run` takes the inputs and returns a tuple of the outputs."""

import builtins
import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ingest
from ingest import codegen, ops
from ingest.ir import DType, Graph, Node, TensorData, Value

from . import kernels

EXPRESSIONS: dict[type[ops.Op], str] = {
    ops.Abs: "abs({})",
    ops.Add: "{} + {}",
    ops.And: "{} & {}",
    ops.Equal: "{} == {}",
    ops.Exp: "np.exp({})",
    ops.Greater: "{} > {}",
    ops.Identity: "{}",
    ops.Less: "{} < {}",
    ops.Log: "np.log({})",
    ops.MatMul: "{} @ {}",
    ops.Mul: "{} * {}",
    ops.Neg: "-{}",
    ops.Not: "~{}",
    ops.Relu: "np.maximum({}, 0)",
    ops.Sigmoid: "np.exp(-np.logaddexp(0, -{}))",
    ops.Sqrt: "np.sqrt({})",
    ops.Sub: "{} - {}",
    ops.Tanh: "np.tanh({})",
    ops.Where: "np.where({}, {}, {})",
}
KERNELS: dict[type[ops.Op], str] = {
    ops.AveragePool: "average_pool",
    ops.BatchNormalization: "batch_norm",
    ops.Cast: "cast",
    ops.Clip: "clip",
    ops.CoalescedAttention: "attention",
    ops.Concat: "concat",
    ops.Conv: "conv",
    ops.Div: "divide",
    ops.Erf: "erf",
    ops.Expand: "expand",
    ops.Flatten: "flatten",
    ops.Gather: "gather",
    ops.Gemm: "gemm",
    ops.GlobalAveragePool: "global_average_pool",
    ops.LayerNormalization: "layer_norm",
    ops.Linear: "linear",
    ops.MaxPool: "max_pool",
    ops.Pow: "power",
    ops.ReduceMean: "reduce_mean",
    ops.ReduceSum: "reduce_sum",
    ops.Reshape: "reshape",
    ops.Shape: "shape_of",
    ops.Slice: "sliced",
    ops.Softmax: "softmax",
    ops.Squeeze: "squeeze",
    ops.Sum: "total",
    ops.Transpose: "transpose",
    ops.Unsqueeze: "unsqueeze",
}
OPERATORS = [*EXPRESSIONS, *KERNELS, ops.If, ops.Loop]
DTYPES = [dtype for dtype in DType if dtype.is_native and dtype is not DType.STRING]

_IMPORTS = "import itertools\nimport math\n\nimport numpy as np\nfrom numpy import inf, nan\n"
_RESERVED = [*dir(builtins), *vars(kernels), "ingest", "run", "tensors"]


def from_registry(registry: str | Path, ref: str) -> str:
    """A module that maps its weights from the registry."""
    model = ingest.Registry(registry).open(ref)
    folder, pinned = str(Path(registry).resolve()), f"{model.name}@{model.version}"
    opening = f"import ingest\n\ntensors = ingest.Registry({folder!a}).open({pinned!a}).tensors\n"
    return generate(model.graph, {data: name for name, data in model.tensors.items()}, opening)


def generate(graph: Graph, stored: Mapping[TensorData, str] | None = None, opening: str = "") -> str:
    """`opening` defines `tensors`, which has those that are `stored`. Others are written out."""
    graph = codegen.lowered(graph, OPERATORS)
    writer = _Writer(graph, stored or {})
    function = [*writer.function(graph)]
    helpers = [inspect.getsource(getattr(kernels, name)) for name in sorted(writer.kernels)]
    constants = "".join(f"{name} = {literal}\n" for name, literal in writer.constants.items())
    head = f'"""A generated model."""\n\n{_IMPORTS}\n{opening}{constants}'
    return "\n\n".join([head, "\n".join(function) + "\n", *helpers])


class _Writer:
    def __init__(self, graph: Graph, stored: Mapping[TensorData, str]) -> None:
        self.names = codegen.identifiers(graph, _RESERVED)
        self.stored = stored
        self.constants: dict[str, str] = {}
        self.kernels: set[str] = set()
        if odd := {str(value.dtype) for value in self.names if value.dtype and value.dtype not in DTYPES}:
            raise ValueError(f"the back end lacks these dtypes: {', '.join(sorted(odd))}")

    def function(self, graph: Graph) -> Iterator[str]:
        yield "def run("
        if any(value.default for value in graph.inputs):
            yield "    *,"
        for value in graph.inputs:
            default = f"={self.array(value.default)}" if value.default else ""
            yield f"    {self.names[value]}{default},  # {_comment(value)}"
        yield "):"
        yield from self.block(graph, "return ({},)")

    def block(self, graph: Graph, *endings: str) -> Iterator[str]:
        """The graph's statements, and then `endings` with its outputs filled in."""
        lines = [line for node in graph.nodes for line in self.statements(node)]
        outputs = [*map(self.read, graph.outputs)]
        lines += [ending.format(", ".join(outputs), *outputs) for ending in endings]
        return (f"    {line}" for line in lines)

    def statements(self, node: Node) -> Iterator[str]:
        targets = ["_" if value.is_omitted else self.names[value] for value in node.outputs]
        match node.op:
            case ops.If(then_branch=then, else_branch=otherwise):
                ending = f"{', '.join(_padded(targets, len(then.outputs)))} = {{0}}"
                yield f"if {self.read(node.inputs[0])}:"
                yield from self.block(then, ending)
                yield "else:"
                yield from self.block(otherwise, ending)
            case ops.Loop(body=body):
                yield from self.loop(node, body, _padded(targets, len(body.outputs) - 1))
            case _:
                yield f"{', '.join(targets)} = {self.expression(node)}  # {_comment(node.outputs[0])}"

    def loop(self, node: Node, body: Graph, targets: list[str]) -> Iterator[str]:
        trip, *state = (self.names[value] for value in body.inputs)
        going, *carried = state
        start = "np.True_" if node.input(1).is_omitted else self.read(node.input(1))
        scans = [(i, name) for i, name in enumerate(targets, 1) if i >= len(state) and name != "_"]
        yield f"{', '.join(state)} = {', '.join([start, *map(self.read, node.inputs[2:])])}"
        yield from (f"{name} = []" for _, name in scans)
        yield f"for {trip} in {self.kernel('trips')}({self.read(node.input(0))}, {body.inputs[0].shape}):"
        yield from (f"    if not {going}:", "        break")
        carry = f"{', '.join(state)} = {', '.join(f'{{{i + 1}}}' for i in range(len(state)))}"
        yield from self.block(body, *(f"{name}.append({{{i + 1}}})" for i, name in scans), carry)
        yield from (f"{target} = {name}" for target, name in zip(targets, carried, strict=False))
        for index, name in scans:
            step = body.outputs[index]
            empty = (0, *(dim if isinstance(dim, int) else 0 for dim in step.shape or ()))
            yield f"{name} = np.stack({name}) if {name} else np.empty({empty}, np.{step.dtype})"

    def expression(self, node: Node) -> str:
        kind: Any = next(cls for cls in type(node.op).__mro__ if cls in OPERATORS)
        if kind in EXPRESSIONS:
            return EXPRESSIONS[kind].format(*map(self.read, node.inputs))
        name = self.kernel(KERNELS[kind])
        arguments = [self.read(value) for value in node.operands]
        settings = node.parameters | {attribute.name: attribute.value for attribute in node.op.attributes()}
        settings["outputs"] = len(node.outputs) if len(node.outputs) > 1 else None
        arguments += [f"{key}={self.setting(one)}" for key, one in settings.items() if one is not None]
        return f"{name}({', '.join(arguments)})"

    def kernel(self, name: str) -> str:
        """Have the module define a kernel, and those that it calls."""
        self.kernels.add(name)
        for called in getattr(kernels, name).__code__.co_names:
            if called not in self.kernels and inspect.isfunction(getattr(kernels, called, None)):
                self.kernel(called)
        return name

    def setting(self, given: object) -> str:
        if isinstance(given, Value):
            return self.read(given)
        return f"np.{given}" if isinstance(given, DType) else ascii(given)

    def read(self, value: Value) -> str:
        if value.is_omitted:
            return "None"
        if value.data is not None:
            if value.kind == "scalar":
                return repr(value.numpy()[()])
            self.constants[self.names[value]] = self.array(value.data)
        return self.names[value]

    def array(self, data: TensorData) -> str:
        if data in self.stored and data.size > 8:
            return f"tensors[{self.stored[data]!a}].numpy()"
        literal = f"np.array({data.numpy().tolist()}, np.{data.dtype})"
        return literal if data.size else f"np.empty({data.shape}, np.{data.dtype})"


def _padded(targets: Sequence[str], count: int) -> list[str]:
    return [*targets, *["_"] * (count - len(targets))]


def _comment(value: Value) -> str:
    """The type, escaped: its dims have names from the model."""
    return ascii(str(value.type or "?"))[1:-1]
