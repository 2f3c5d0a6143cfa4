"""Operators on values that may be absent."""

from ingest.ir import DType, OptionalType, SequenceType, Type
from ingest.ops.base import Fact, Op, Tensor, fact_of, type_of
from ingest.ops.rules import require

__all__ = ["Optional", "OptionalGetElement", "OptionalHasElement"]


def _known(fact: Fact) -> Type | None:
    """The type, unless the fact only stands in for a value of which not even the kind is known."""
    return None if fact in (Tensor(DType.UNDEFINED), SequenceType(None)) else type_of(fact)


class Optional(Op):
    type: Type | None = None

    def infer(self, x: Tensor | SequenceType | None = None) -> OptionalType:
        require(x is not None or self.type is not None, "it needs an input or a type")
        return OptionalType(self.type if x is None else _known(x))


class OptionalGetElement(Op):
    def infer(self, x: OptionalType | Tensor | SequenceType) -> Fact:
        return fact_of(x.element if isinstance(x, OptionalType) else _known(x))


class OptionalHasElement(Op):
    def infer(self, x: OptionalType | Tensor | SequenceType | None = None) -> Tensor:
        return Tensor(DType.BOOL, ())

    def elements(self, x: Fact = None) -> list[int] | None:
        # A tensor or a sequence is no proof: a loop may hand an empty optional to a body that declares one.
        return [0] if x is None else None
