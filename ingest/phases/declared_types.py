"""The types that a file declares for values other than its inputs. Real files declare stale ones."""

from __future__ import annotations

from ingest.errors import Code
from ingest.ir import Dim, Expr, MapType, OptionalType, SequenceType, TensorType, Type, Value, dims
from ingest.ops.bodies import unsized
from ingest.ops.control import If
from ingest.ops.reshaping import Squeeze
from ingest.phases.builder import Builder
from ingest.phases.context import Context
from ingest.wire.proto import GraphProto, text


class Hints:
    def __init__(self, section: GraphProto, context: Context, builder: Builder) -> None:
        self._context = context
        self._builder = builder
        self._varies: dict[Value, bool] = {}
        self.declared: dict[str, Type] = {}
        types: dict[bytes, Type | None] = {}
        for entry in (*section.value_info, *section.output):
            if (key := entry.type.SerializeToString()) not in types:
                types[key] = context.values.type(entry.type)
            if (kind := types[key]) is not None:
                self.declared[text(entry.name)] = kind

    def apply(self, name: str, value: Value) -> None:
        """Hold `value` against what the file declares for `name`, and fill in what inference cannot know."""
        if (declared := self.declared.pop(name, None)) is None:
            return
        value.declared = declared
        if _contradicts(declared, value.type):
            if not self._builder.fault:
                self._builder.warn(
                    Code.STALE_TYPE, f"{name!r} is declared as {declared}, but is {value.type}"
                )
        elif value.producer is None:
            return
        elif value.producer.op.is_opaque:
            value.type = self.adopted(declared)
        elif value.type is None:
            # An export knows a node that cannot run by its untyped outputs.
            value.type = None if self._builder.fault else self._builder.settle(unsized(declared))
        elif isinstance(declared, TensorType) and not (value.dtype and value.shape is not None):
            shape = value.shape
            if shape is None and declared.shape is not None and not self._rank_varies(value):
                shape = tuple(dims.unknown() for _ in declared.shape)
            value.type = self._builder.settle(TensorType(value.dtype or declared.dtype, shape))

    def _rank_varies(self, value: Value) -> bool:
        """Whether `value` has no rank because a node before it gives several. An exporter saw only one."""
        known, pending = self._varies, [value]
        while pending:
            last = pending[-1]
            edges = (*node.inputs, *node.captures) if (node := last.producer) and last not in known else ()
            sources = [source for source in edges if source.shape is None]
            if unseen := [source for source in sources if source not in known]:
                pending += unseen
            else:
                known.setdefault(pending.pop(), _picks_rank(last) or any(map(known.get, sources)))
        return known[value]

    def adopted(self, declared: Type | None) -> Type | None:
        """A declared type as a fact. Only the names of the inputs' dims mean anything."""

        def bind(dim: Dim) -> Dim:
            if not isinstance(dim, Expr):
                return dim
            name = dim.args[0]
            return self._context.options.dims.get(
                name, dim if name in self._context.symbols else dims.unknown()
            )

        return self._builder.settle(declared and declared.map_dims(bind))


def _picks_rank(value: Value) -> bool:
    node = value.producer
    if node is not None and isinstance(node.op, Squeeze):
        return node.inputs[0].shape is not None and node.input(1).is_omitted
    if node is None or not isinstance(node.op, If):
        return False
    index = node.outputs.index(value)
    return (
        len({branch.outputs[index].rank for branch in node.op.subgraphs() if not branch.fault} - {None}) > 1
    )


def _contradicts(declared: Type | None, inferred: Type | None) -> bool:
    if declared is None or inferred is None:
        return False
    if type(declared) is not type(inferred):
        return True
    if isinstance(declared, SequenceType | OptionalType | MapType):
        return _contradicts(declared.element, getattr(inferred, "element", None))
    if not isinstance(declared, TensorType) or not isinstance(inferred, TensorType):
        return False
    if declared.dtype and inferred.dtype and declared.dtype != inferred.dtype:
        return True
    if declared.shape is None or inferred.shape is None:
        return False
    pairs = zip(declared.shape, inferred.shape, strict=False)
    return declared.rank != inferred.rank or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs
    )
