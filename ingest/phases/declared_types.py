"""The types that a file declares for values other than its inputs. Real files declare stale shapes.

While a graph is built and rewritten, only a declared kind and dtype count: a runtime refuses a model that
has those wrong. Declared shapes wait for the last phase, in `type_completion.py`.
"""

from __future__ import annotations

from ingest.errors import Code
from ingest.ir import MapType, OptionalType, SequenceType, TensorType, Type, Value
from ingest.ops.bodies import unranked
from ingest.phases.builder import Builder
from ingest.phases.context import Context
from ingest.wire.proto import GraphProto, text


class Hints:
    """The declarations of one section, which conversion hands to the values as it makes them."""

    def __init__(self, section: GraphProto, context: Context, builder: Builder) -> None:
        self._builder = builder
        self.declared: dict[str, Type] = {}
        types: dict[bytes, Type | None] = {}
        for entry in (*section.value_info, *section.output):
            if (key := entry.type.SerializeToString()) not in types:
                types[key] = context.values.type(entry.type)
            if (kind := types[key]) is not None:
                self.declared[text(entry.name)] = kind

    def apply(self, name: str, value: Value) -> None:
        """Hold `value` against what the file declares for `name`, and fill in a dtype that is not known."""
        if (declared := self.declared.pop(name, None)) is None:
            return
        value.declared = declared
        if contradicts(declared, value.type):
            # onnxruntime-genai gives every constant the empty shape, where it means to give none.
            is_blank = value.is_constant and declared == TensorType(value.dtype, ())
            if not is_blank and not self._builder.fault:
                self._builder.warn(
                    Code.STALE_TYPE, f"{name!r} is declared as {declared}, but is {value.type}"
                )
        elif value.producer is None:
            return
        elif value.type is None:
            # An export knows a node that cannot run by its untyped outputs.
            if value.producer.op.is_opaque or not self._builder.fault:
                value.type = self.adopted(declared)
        elif isinstance(declared, TensorType) and not value.dtype:
            value.type = TensorType(declared.dtype, value.shape)

    @staticmethod
    def adopted(declared: Type | None) -> Type | None:
        """The part of a declared type that counts as a fact."""
        return unranked(declared)


def contradicts(declared: Type | None, inferred: Type | None) -> bool:
    """Whether no value can have both types."""
    if declared is None or inferred is None:
        return False
    if type(declared) is not type(inferred):
        return True
    if isinstance(declared, SequenceType | OptionalType | MapType):
        return contradicts(declared.element, getattr(inferred, "element", None))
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
