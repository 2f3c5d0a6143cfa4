"""Rewrites the nodes of a graph by a user's functions, at once or as a named pass."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from functools import partial

from ingest import ops
from ingest.errors import Code, IngestError, printable
from ingest.ir import OMITTED, Graph, Node, TensorType, Type, Value, dims
from ingest.ir.text import node_label
from ingest.ops import catalog
from ingest.options import Limits, Options
from ingest.phases import passes
from ingest.phases.annotations import own_notes
from ingest.phases.copier import Copier, Scope
from ingest.phases.edits import Edit, check_ports, checked, is_edited
from ingest.phases.refinement import refine_nodes
from ingest.tracing.blame import TraceError, raising_line
from ingest.tracing.replacements import Rewrite, Rewrites, RewriteTable, conflict, replacement
from ingest.tracing.tracer import WHILE_TRACING, Tracer


def rewrite(graph: Graph, rewrites: Rewrites) -> Graph:
    """A new graph, in which each node with one of these operators is replaced by what its function gives.

    `function(node, *inputs)` is traced. It returns the node's outputs, or None to keep the node.
    """
    copy = _Rewriter(_checked(rewrites)).run(graph, Limits())
    copy.note_nodes()
    return copy


def register_pass(name: str, rewrites: Rewrites) -> None:
    """Make these rewrites a pass, which `Options.enable` and `--enable` turn on by its name."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise IngestError(Code.INVALID_OPTION, f"{name!r} is no name for a pass: use letters, digits and -")
    if name in passes.PASSES:
        raise IngestError(Code.INVALID_OPTION, f"the pass {name!r} is built in: choose another name")
    passes.register(_RewritePass(name, _checked(rewrites)))


class _RewritePass:
    """A user's rewrites under a name."""

    def __init__(self, name: str, rewrites: Rewrites) -> None:
        self.name = name
        self.functions = [*rewrites.values()]
        self._rewrites = rewrites

    def __call__(self, graph: Graph, options: Options) -> Graph:
        rewriter = _Rewriter(self._rewrites)
        copy = rewriter.run(graph, options.limits)
        if rewriter.count:
            copy.passes[self.name] = copy.passes.get(self.name, 0) + rewriter.count
        return copy


def _checked(rewrites: Rewrites) -> Rewrites:
    example = "as in {ops.Gelu: function}"
    if not isinstance(rewrites, Mapping):
        raise IngestError(Code.INVALID_OPTION, f"the rewrites must be a dict, {example}")
    found: dict[type[ops.Op] | str, Rewrite] = {}
    for key, function in rewrites.items():
        if not isinstance(key, str) and not (isinstance(key, type) and issubclass(key, ops.Op)):
            raise IngestError(Code.INVALID_OPTION, f"{key!r} is no operator's class or name, {example}")
        if not callable(function):
            raise IngestError(Code.INVALID_OPTION, f"the rewrite of {key!r} is no function, {example}")
        hashable = function if isinstance(function, Hashable) else partial(function)
        found[_checked_name(key) if isinstance(key, str) else key] = hashable
    return found


def _checked_name(name: str) -> str:
    """Any name may be that of an opaque operator, but one that is nearly a class's would match no node."""
    name = name.removeprefix("ai.onnx.") if name.count(".") == 2 else name
    for cls in catalog.built_in():
        is_special_kind = isinstance(cls.op_type, str)
        if (
            not cls.domain
            and cls.__name__.lower() == name.lower()
            and (is_special_kind or cls.__name__ != name)
        ):
            raise IngestError(Code.INVALID_OPTION, f"no node is named {name!r}: write ops.{cls.__name__}")
    return name


class _Rewriter(Copier):
    """Copies a graph, with a replacement for each node that has a rewrite."""

    def __init__(self, rewrites: Rewrites) -> None:
        super().__init__()
        self._rewrites = RewriteTable(rewrites)
        self._opsets: dict[str, int] = {}
        self._replaced: set[Node] = set()

    @property
    def count(self) -> int:
        return len(self._replaced)

    def run(self, graph: Graph, limits: Limits) -> Graph:
        check_ports(graph)
        if is_edited(graph):  # the functions would get nodes with stale types and attributes
            graph = checked(graph, limits)
        edit = Edit(graph, self, WHILE_TRACING, limits)
        self._opsets = dict(graph.info.opsets)
        copy = edit.run()
        copy.info.opsets.update(self._opsets)
        return copy

    def replacement(
        self, node: Node, op: ops.Op, inputs: list[Value], scope: Scope
    ) -> Sequence[Value] | None:
        if (function := self._rewrites.find(op)) is None:
            return None
        builder = scope.builder
        inferred = builder.infer(op, inputs, len(node.outputs), remember=not op.subgraphs())
        expected = [
            found.type or value.proven or value.type
            for found, value in zip(inferred, node.outputs, strict=True)
        ]
        first, on_fault, builder.on_fault = len(builder.nodes), builder.on_fault, None
        builder.function = node.function
        tracer = Tracer(builder, prefix=node.outputs[0].name, resolve=scope.__getitem__, opsets=self._opsets)
        for old, new in zip(node.op.subgraphs(), op.subgraphs(), strict=True):
            tracer.bodies[old] = new, builder.bound[new]
        try:
            values = replacement(function, node, inputs, expected, tracer, _conflict_at_usual_sizes)
        except Exception as error:
            if builder.fault:  # the branch cannot run, and the types that the function needs may be missing
                return None
            raise _naming(node, error) from (None if isinstance(error, TraceError) else error)
        finally:
            builder.on_fault = on_fault
        if values is not None:
            self._replaced.add(node)
            if refined := refine_nodes(builder.nodes[first:], builder):
                builder.counts["remap"] += refined
            _take_names(node, values, builder.nodes[first:], scope)
        return values


def _naming(node: Node, error: Exception) -> IngestError:
    """The error with the node that was being rewritten."""
    if isinstance(error, TraceError):
        code, problem, line = error.code, error.problem, error.line
    elif isinstance(error, IngestError):
        code, problem, line = error.code, error.message, raising_line(error)
    else:
        code, problem, line = Code.INVALID_NODE, f"{type(error).__name__}: {error}", raising_line(error)
    return TraceError(code, printable(f"rewriting {node_label(node)}: {problem}"), line)


def _take_names(node: Node, values: Sequence[Value], steps: Sequence[Node], scope: Scope) -> None:
    """Give the node's names to those of the values that were made for it, and to their nodes."""
    made = {value for step in steps for value in step.outputs}
    for output, value in zip(node.outputs, values, strict=True):
        is_new = value in made or (value.is_constant and value in scope.builder.unnamed)
        if is_new and value is not OMITTED:
            made.discard(value)
            scope.builder.unnamed.discard(value)
            value.name = output.name or value.name
            if value.producer is not None:
                value.producer.name, value.producer.notes = node.name, own_notes(node)


def _conflict_at_usual_sizes(a: Type | None, b: Type | None) -> bool:
    """Whether the types differ for usual inputs. That `[n, m]` is not `[m, n]` cannot be proven for all."""
    if conflict(a, b):
        return True
    if not isinstance(a, TensorType) or not isinstance(b, TensorType):
        return False
    pairs = zip(a.dims(), b.dims(), strict=False)
    return any(dims.usually_differ(x, y) for x, y in pairs if dims.is_resolved(x) and dims.is_resolved(y))
