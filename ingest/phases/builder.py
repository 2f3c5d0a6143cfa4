"""Builds a graph node by node. Each gets its types, symbolic shapes and constant results as it is added."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import count

from numpy.typing import ArrayLike

from ingest.errors import Code, ModelWarning
from ingest.ir import OMITTED, Dim, DType, Expr, Graph, MemoryData, Node, TensorData, Type, Value, dims
from ingest.ir.expr import intern
from ingest.ir.names import Names
from ingest.ops.base import InvalidNode, Op
from ingest.ops.constants import Identity
from ingest.options import Limits
from ingest.phases.budget import Budget
from ingest.phases.finalization import finalize
from ingest.phases.folding import ConstantFolder
from ingest.phases.inference import Inferred, WrongArity, infer_outputs, needs_name
from ingest.phases.memo import Memo
from ingest.phases.refinement import refine_nodes


class Builder:
    """Builds one graph. Its new names and unknowns derive from `path` alone, never from what ran before."""

    def __init__(
        self,
        passes: frozenset[str] = frozenset(),
        limits: Limits | None = None,
        *,
        path: str = "",
        taken_names: Iterable[str] = (),
        taken_symbols: frozenset[str] = frozenset(),
        budget: Budget | None = None,
    ) -> None:
        self.passes = passes
        self.limits = limits or Limits()
        self.path = path
        self.names = Names(taken_names)
        self.taken_symbols = taken_symbols
        self.nodes: list[Node] = []
        self.counts: Counter[str] = Counter()
        self.warnings: list[ModelWarning] = []
        self.fault = ""
        self.bound: dict[Graph, list[Value]] = {}
        """The outer values of each subgraph that waits for its node."""
        self.unfinished: dict[Graph, Callable[[], None]] = {}
        """What finishes each subgraph that has only its types, as long as this graph may be built again."""
        self.hint = "value"
        """What new values are named after."""
        self.unnamed: set[Value] = set()
        """The values whose names are made up."""
        self.function = ""
        """The local function that new nodes come from."""
        self.on_fault: Callable[[InvalidNode], str] | None = None
        """If set, a node that cannot run is kept with unknown outputs, and this words the graph's fault."""
        self.budget = budget or Budget(self.limits)
        self.folder = ConstantFolder(passes, self.budget)
        self._memo = Memo()
        self._oversized: dict[Dim, Dim] = {}
        self._unknowns = (name for n in count() if (name := f"unk{path}{n}") not in self.taken_symbols)
        self._children = count()

    def add(self, op: Op, *inputs: Value) -> Value:
        return self.add_many(op, inputs, 1)[0]

    def add_many(self, op: Op, inputs: Sequence[Value], outputs: int) -> list[Value]:
        hint = f"{self.hint}/{op.op_type}"
        values = self.place(op, inputs, [self.names.claim(hint) for _ in range(outputs)])
        self.unnamed.update(values)
        return values

    def constant(self, values: ArrayLike | TensorData, dtype: DType | None = None) -> Value:
        try:
            data = values if isinstance(values, TensorData) else MemoryData.of(values, dtype)
        except (TypeError, ValueError, OverflowError):  # upgrades pass attributes on unchecked
            raise InvalidNode(f"{values!r:.60} cannot be held as {dtype or 'a tensor'}") from None
        self.budget.hold(data)
        value = Value.constant(self.names.claim(f"{self.hint}/const"), data)
        self.unnamed.add(value)
        return value

    def place(
        self, op: Op, inputs: Sequence[Value], names: Sequence[str], name: str = "", *, folds: bool = True
    ) -> list[Value]:
        """Add a node whose outputs have these names, empty for omitted ones. It may fold into constants."""
        inputs = list(inputs)
        while inputs and inputs[-1] is OMITTED and not op.is_opaque:
            inputs.pop()
        subgraphs = op.subgraphs() if self.bound else ()
        inferred = self.infer(op, inputs, len(names), not subgraphs)
        may_fold = folds and inferred and (inferred[0].contents or (inputs and inputs[0].producer is None))
        if may_fold and not subgraphs and (folded := self.folder.fold(op, inputs, inferred)) is not None:
            self.counts[folded[0]] += 1
            return [
                Value.constant(n, data) if n else OMITTED for n, data in zip(names, folded[1], strict=True)
            ]
        if len(names) == 1 and not subgraphs and (found := inferred[0]).settled and names[0]:  # as most are
            value = Value(names[0], found.type)
            value.elements = found.elements
            self.nodes.append(Node(op, inputs, [value], (), name, self.function))
            return [value]
        outputs = []
        renamed: dict[Dim, Dim] = {}
        for index, output in enumerate(names):
            found = inferred[index]
            value = Value(output, found.type if found.settled else self.settle(found.type, renamed))
            value.elements = found.elements
            outputs.append(value if output else OMITTED)
        captures = [value for graph in subgraphs for value in self._adopt(graph)] if subgraphs else ()
        self.nodes.append(Node(op, inputs, outputs, captures, name, self.function))
        return list(outputs)

    def infer(self, op: Op, inputs: Sequence[Value], outputs: int, remember: bool = True) -> list[Inferred]:
        facts: list[object] = [op, outputs, self.limits.rank]
        for value in inputs:
            facts += (value, None) if value is OMITTED else (value.type, value.elements)
        if (inferred := self._memo[key := tuple(facts)]) is not None:
            return inferred
        try:
            inferred = infer_outputs(op, inputs, outputs, self.limits)
        except InvalidNode as error:
            if self.on_fault is None or isinstance(error, WrongArity):
                raise
            self.fault = self.fault or self.on_fault(error)
            return [Inferred(None)] * outputs
        if remember:
            self._memo.note(key, op, inferred)
        return inferred

    def _adopt(self, graph: Graph) -> list[Value]:
        """Take over a subgraph's reports, and give the values that it captures."""
        if graph not in self.unfinished:
            self.counts.update(graph.passes)
        self.warnings += graph.warnings
        return self.bound.pop(graph)

    def finish_subgraphs(self) -> None:
        """Take those that are `unfinished` through their remaining phases."""
        for node in self.nodes if self.unfinished else ():
            if waiting := [graph for graph in node.op.subgraphs() if graph in self.unfinished]:
                kept = [value for graph, outer in [*node.bindings()] for value in self._finish(graph, outer)]
                node.detach()
                node.captures = kept
                node.attach()
                for graph in waiting:
                    self.counts.update(graph.passes)

    def _finish(self, graph: Graph, outer: Sequence[Value]) -> list[Value]:
        """Those of a subgraph's `outer` values that it still captures when it is finished."""
        behind = dict(zip(graph.captures, outer, strict=True))
        if finish := self.unfinished.pop(graph, None):
            finish()
        return [behind[value] for value in graph.captures]

    def settle(self, kind: Type | None, renamed: dict[Dim, Dim] | None = None) -> Type | None:
        """`kind` with a lasting name for each new unknown and each oversized expression."""
        provisional = {} if renamed is None else renamed
        return kind and kind.map_dims(lambda dim: self.named(dim, provisional))

    def named(self, dim: Dim, provisional: dict[Dim, Dim]) -> Dim:
        """`dim`, or a lasting name for it. `provisional` has the names that new unknowns have got."""
        if not needs_name(dim):
            return dim
        known = provisional if isinstance(dim, Expr) and dims.is_provisional(dim) else self._oversized
        if dim not in known:
            known[dim] = intern("unknown", (next(self._unknowns),))
        return known[dim]

    def child_path(self) -> str:
        return f"{self.path}{next(self._children)}_"

    def for_subgraph(self, path: str, taken_names: Iterable[str]) -> Builder:
        """A builder for a subgraph that has all its captures from the start."""
        return Builder(
            self.passes,
            self.limits,
            path=path,
            taken_names=taken_names,
            taken_symbols=self.taken_symbols,
            budget=self.budget,
        )

    def warn(self, code: Code, message: str) -> None:
        self.warnings.append(ModelWarning(code.value, message))

    def as_output(self, value: Value, name: str, keep_names: Container[str] = ()) -> Value:
        """`value` under the name of a graph output: renamed if nothing else needs its name, else copied."""
        if value.name != name:
            if (
                (value.producer is None and value not in self.unnamed)
                or value.is_output
                or value.name in keep_names
            ):
                value = self.copy(value, name)
            value.name = name
        value.is_output = True
        return value

    def as_outputs(
        self, values: Sequence[Value], names: Sequence[str], passed: Container[Value] | None = None
    ) -> list[Value]:
        """`as_output` of each value. `passed` is what a subgraph gets from outside, and None for a model."""
        wanted = set(names)
        outputs: dict[str, Value] = {}
        found = []
        for name, value in zip(names, values, strict=True):
            if passed is not None and (name in outputs or (value in passed and value.name == name)):
                # Runtimes want each output of a subgraph to be made within it, and once.
                name = self.names.claim(name)
            if name not in outputs:
                outputs[name] = self.as_output(value, name, wanted)
            found.append(outputs[name])
        return found

    def copy(self, value: Value, name: str) -> Value:
        """An Identity of `value` that is never folded."""
        output = Value(name, value.type)
        output.elements, output.declared = value.elements, value.declared
        self.nodes.append(Node(Identity(), [value], [output]))
        return output

    def graph(
        self, name: str, inputs: Iterable[Value], outputs: Iterable[Value], captures: Iterable[Value] = ()
    ) -> Graph:
        graph = Graph(name, inputs, self.nodes, outputs, captures)
        graph.fault, graph.warnings, graph.passes = self.fault, self.warnings, self.counts
        return graph

    def subgraph(self, inputs: Sequence[Type | None], write: Callable[..., Sequence[Value]]) -> Graph:
        inner = _NestedBuilder(self)
        formals = [inner.own(Value(inner.names.claim("input"), inner.settle(kind))) for kind in inputs]
        outputs = []
        for result in map(inner.local, write(inner, *formals)):
            is_fresh = result.producer is not None and not result.is_output
            outputs.append(inner.as_output(result, result.name if is_fresh else inner.names.claim("output")))
        graph = inner.graph(self.hint, formals, outputs, inner.captured.values())
        if "remap" in self.passes and not graph.fault:
            refine_nodes(graph.nodes, inner)
        finalize(graph)
        outer = {stand_in: value for value, stand_in in inner.captured.items()}
        self.bound[graph] = [outer[stand_in] for stand_in in graph.captures]
        return graph


def stand_in(value: Value, name: str) -> Value:
    """The value through which a subgraph or a lowering sees another. It has only what is proven."""
    inner = Value(name, value.proven or value.type)
    inner.data, inner.elements = value.data, None if value.proven else value.elements
    inner.is_unread = value.is_unread
    return inner


class _NestedBuilder(Builder):
    """Builds a subgraph from code, and captures whatever outer values the code uses."""

    def __init__(self, parent: Builder) -> None:
        super().__init__(
            parent.passes,
            parent.limits,
            path=parent.child_path(),
            taken_symbols=parent.taken_symbols,
            budget=parent.budget,
        )
        self.on_fault, self.hint, self.function = parent.on_fault, parent.hint, parent.function
        self.captured: dict[Value, Value] = {}
        self._parent = parent
        self._own = {OMITTED}

    def own(self, value: Value) -> Value:
        self._own.add(value)
        return value

    def local(self, value: Value) -> Value:
        if value in self._own:
            return value
        if value not in self.captured:
            self.captured[value] = self.own(stand_in(value, self.names.claim(value.name)))
        return self.captured[value]

    def _outer_values(self, graph: Graph) -> list[Value]:
        holder: Builder = self
        while graph not in holder.bound and isinstance(holder, _NestedBuilder):
            holder = holder._parent
        return holder._finish(graph, holder.bound.pop(graph))

    def constant(self, values: ArrayLike | TensorData, dtype: DType | None = None) -> Value:
        return self.own(super().constant(values, dtype))

    def place(
        self, op: Op, inputs: Sequence[Value], names: Sequence[str], name: str = "", *, folds: bool = True
    ) -> list[Value]:
        for graph in op.subgraphs():
            self.bound[graph] = [self.local(value) for value in self._outer_values(graph)]
        return [*map(self.own, super().place(op, [*map(self.local, inputs)], names, name, folds=folds))]
