"""What an operator class is made of."""

# No postponed annotations: msgspec would evaluate those of `Op` again for each of 200 operators.
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, ClassVar, Protocol, Self, TypeAlias, cast

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from ingest.ir import OMITTED, Attribute, Dim, DType, Expr, Graph, Shape, TensorData, TensorType, Type, Value
from ingest.ir.dims import product
from ingest.ir.dtypes import Array
from ingest.ir.graph import MOST_ELEMENTS
from ingest.ir.operator import PARAMETER, Operator, formal_inputs
from ingest.ir.tracer import active_tracer
from ingest.ir.types import Element

# The names that ONNX and onnxruntime give to the inputs that hold no parameters.
_NOT_LEARNED = re.compile(
    r"_scale$|^scales|zero_point|^absmax$|^g_idx$|_cache$|mask|^initial_[hc]$|indices$|_ids$|_lens$|^seqlens|_length$"
)


class InvalidNode(ValueError):
    """A rule found that the node cannot run. The driver adds which node it is."""


class NotKnown(Exception):
    """A rule needs a fact, such as a rank, that is not known. The driver settles for less."""


class Inexpressible(Exception):
    """A lowering has no exact way to say the node. The message names what is lacking."""


class Tensor(msgspec.Struct, frozen=True):
    """What a rule knows of a tensor: its type and, if it is small, perhaps its elements."""

    dtype: DType
    dims: Shape | None = None
    """The shape, or None if the rank is not known."""
    elements: tuple[Element, ...] | None = None
    """Only `Op.elements` sets these for an output: the driver drops any that `infer` returns."""

    @property
    def shape(self) -> Shape:
        """The shape. If the rank is not known, this leaves the rule, and the driver asks `Op.unranked`."""
        if self.dims is None:
            raise NotKnown
        return self.dims

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.dims)

    def with_shape(self, shape: Iterable[Dim] | None) -> "Tensor":
        return Tensor(self.dtype, None if shape is None else tuple(shape))

    def with_dtype(self, dtype: DType) -> "Tensor":
        return Tensor(dtype, self.dims)

    @property
    def size(self) -> int | None:
        """The number of elements, if it is static."""
        sizes = self.type.static_shape
        return None if sizes is None else math.prod(sizes)

    def entries(self) -> tuple[Element, ...]:
        """One entry per element, None where unknown. Leaves the rule unless the size is static and small."""
        if self.elements is not None:
            return self.elements
        if (size := self.size) is None or size > MOST_ELEMENTS:
            raise NotKnown
        return (None,) * size

    def sizes(self) -> tuple[Dim | None, ...]:
        """`entries` of an integer tensor."""
        return tuple(entry if isinstance(entry, int | Expr) else None for entry in self.entries())

    def ints(self) -> tuple[int, ...] | None:
        """The elements, if all are plain ints."""
        if self.elements is None:
            return () if self.size == 0 else None
        known = tuple([element for element in self.elements if isinstance(element, int)])
        return known if len(known) == len(self.elements) else None

    def symbolic(self) -> Array:
        """`entries` as an object array of this tensor's shape."""
        entries = self.entries()
        array = np.empty(len(entries), object)
        array[:] = entries
        return array.reshape(self.type.static_shape or ())

    @property
    def count(self) -> Dim:
        """The number of elements. Leaves the rule if the rank is not known."""
        return product(self.shape)


Param: TypeAlias = Annotated[Tensor, PARAMETER]
"""An input that configures the operator. `Node.parameters` lifts it."""
Fact: TypeAlias = Tensor | Type | None
"""What is known of any value. A tensor is always a `Tensor` on the way into a rule."""


def fact_of(kind: Type | None) -> Fact:
    return Tensor(kind.dtype, kind.shape) if isinstance(kind, TensorType) else kind


def type_of(fact: Fact) -> Type | None:
    return fact.type if isinstance(fact, Tensor) else fact


class Emitter(Protocol):
    """Adds nodes to a graph. Their outputs have their types at once."""

    def add(self, op: "Op", *inputs: Value) -> Value: ...

    def add_many(self, op: "Op", inputs: Sequence[Value], outputs: int) -> list[Value]: ...

    def constant(self, values: ArrayLike | TensorData, dtype: DType | None = None) -> Value: ...

    def subgraph(self, inputs: Sequence[Type | None], write: Callable[..., Sequence[Value]]) -> Graph:
        """A graph for an operator that is added next. `write(emit, *inputs)` may use outer values."""


class Draft(msgspec.Struct):
    """A node as some opset spells it, on its way into the IR or out of it."""

    opset: int
    attributes: dict[str, Any]
    inputs: list[Value]
    wanted: list[bool]
    """For each output, whether the node names it."""
    emit: Emitter
    op_type: str = ""
    """For a lowering to set, if the opset has the operator under another name."""
    source_opset: int = 0
    """In a lowering, the opset that the model came in, and whose narrower rules it therefore keeps."""
    absorbed: tuple[str, ...] = ()
    """In a lowering to the source's opset, the operators of the nodes that were coalesced into this one."""
    repeatable: bool = True
    """For an upgrade to clear, if `lower` must see the node even at the source's opset."""

    def input(self, index: int) -> Value:
        return self.inputs[index] if index < len(self.inputs) else OMITTED

    def set_input(self, index: int, value: Value) -> None:
        self.inputs += [OMITTED] * (index + 1 - len(self.inputs))
        self.inputs[index] = value

    def move_to_input(self, name: str, index: int, dtype: DType = DType.INT64) -> None:
        """Turn an attribute, if the node has it, into a constant input."""
        if name in self.attributes:
            self.set_input(index, self.emit.constant(self.attributes.pop(name), dtype))


class OpsetChange(msgspec.Struct, frozen=True):
    """One way in which an operator differs before the opset `since`. `ops/changes.py` has the kinds."""

    since: int

    def upgrade(self, node: Draft) -> None:
        """Edit a node of an earlier opset into the later form."""

    def lower(self, node: Draft) -> None:
        """The way back, or `Inexpressible`."""


class Op(Operator):
    """An operator in its one canonical form: that of the newest opset, with ONNX's names and defaults.

    The signature of `infer` declares the inputs. `X | None` may be omitted, and `*rest` takes any number.
    """

    views_input: ClassVar[bool] = False
    """Whether the output is the first input's bytes under another shape."""
    ir_only: ClassVar[bool] = False
    """Whether only the passes make it. A source's node of this name is an unknown operator."""
    opset_changes: ClassVar[tuple[OpsetChange, ...]] = ()
    """Its history, oldest first. An attribute, input or dtype that was merely added needs no entry."""
    axis_names: ClassVar[tuple[str, ...]] = ()
    """The attributes and parameters that hold axes of the first input. `remap` counts them from the front."""
    counts_output_axes: ClassVar[bool] = False
    """Whether those are axes of the one output instead."""

    def __call__(self, /, *inputs: Any, outputs: int | None = None, **named: Any) -> Any:
        """Apply the operator, within `ingest.trace`. With `outputs`, give a tuple of so many results."""
        return active_tracer("an operator").apply(self, inputs, named, outputs)

    def infer(self, *inputs: Any, **_: Any) -> Any:
        """The facts of the outputs: one, a tuple of all that the operator can have, or an endless iterator.

        Use `dims.unknown()` for a size that depends on data, and raise `InvalidNode` only for a node that
        can never run. An input's dtype may be `DType.UNDEFINED`. Results are cached, so it must be pure.
        """
        raise NotImplementedError

    def unranked(self, *inputs: Any, **_: Any) -> Any:
        """What can still be said when `infer` asked for something unknown. Nothing, by default."""
        return None

    def elements(self, *inputs: Any, **_: Any) -> Any:
        """What is known of the elements of small outputs: nested lists or an object array each, or None."""
        return None

    def fold(self, *inputs: Any, **_: Any) -> Any:
        """The outputs for constant inputs, exactly as ONNX computes them, or None to leave the node."""
        return None

    def macs(self, *inputs: Any, **_: Any) -> Dim | None:
        """The multiply-accumulates of the node's products and convolutions; None if they depend on data.

        A built-in class without this rule has none. Any other without it is reported as uncounted.
        """
        return 0

    def runs(self, *inputs: Any, **_: Any) -> Dim | None:
        """How often each subgraph runs; None if that depends on data."""
        return 1

    def parameter_count(self, index: int, constant: Tensor) -> int:
        """How many of the model's parameters a constant holds, if this node reads it as its input `index`."""
        formals = formal_inputs(type(self))
        formal, size = formals[min(index, len(formals) - 1)], constant.size or 0
        if formal.parameter or _NOT_LEARNED.search(formal.name):
            return 0
        if type(self).macs is not Op.macs:
            return size
        is_quantised = constant.dtype.is_integer and constant.dtype.bits <= 16
        return size if size > 1 and (constant.dtype.is_float or is_quantised) else 0

    @property
    def own_parameters(self) -> int:
        """How many of the model's parameters are in the attributes."""
        return 0

    def replace(self, **attributes: Any) -> Self:
        """A copy with other values for some attributes."""
        return cast(Self, msgspec.structs.replace(cast(Any, self), **attributes))

    def refine(self, *inputs: Any, **_: Any) -> "Op":
        """This operator in the one form that these inputs decide, such as a Conv2d with explicit pads."""
        return self

    def implied_axes(self, *inputs: Any, **_: Any) -> ArrayLike | None:
        """What omitted or empty axes stand for, if that can be said as axes."""
        return None

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        """Bring a node of any opset to the canonical form: edit it, or return values that replace it."""
        for change in cls.opset_changes:
            if node.opset < change.since:
                change.upgrade(node)
        return None

    def lower(self, node: Draft) -> Sequence[Value] | None:
        """The reverse, for an export at `node.opset`. What it emits is canonical, and is lowered in turn."""
        for change in reversed(self.opset_changes):
            if node.opset < change.since:
                change.lower(node)
        return None

    def write_out(self, node: Draft) -> Sequence[Value] | None:
        """A registered class's expansion: its outputs in simpler operators, for a target that lacks it.

        It is traced as a rewrite is. The built-in classes have theirs in `ingest.expansions`.
        """
        return None


class SameDtype(Op):
    """An operator whose outputs all have the dtype of its first input."""

    def unranked(self, *inputs: Any, **_: Any) -> Any:
        while True:
            yield Tensor(inputs[0].dtype)


class Opaque(Op):
    """An operator that has no class. It passes through with all its attributes."""

    pure = False

    op_domain: str
    name: str
    values: tuple[Attribute, ...] = ()

    @property
    def op_type(self) -> str:
        return self.name

    @property
    def identity(self) -> tuple[str, str]:
        return self.op_domain, self.name

    @property
    def is_opaque(self) -> bool:
        return True

    def attributes(self) -> list[Attribute]:
        return list(self.values)

    def subgraphs(self) -> list[Graph]:
        lists = (
            a.value if a.kind == "graphs" else [a.value] for a in self.values if a.kind.startswith("graph")
        )
        return [graph for graphs in lists for graph in graphs]

    def infer(self, *inputs: Any) -> None:
        return None
