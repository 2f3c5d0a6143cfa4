"""What the IR needs to know of an operator: its name, attributes and inputs."""

# No postponed annotations: msgspec would evaluate those of this base again for each of 200 operators.
import inspect
from collections.abc import Callable, Iterable
from functools import cache
from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    TypeVar,
    Union,
    cast,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec
import numpy as np

from ingest.ir.data import SparseData, TensorData
from ingest.ir.types import Type

if TYPE_CHECKING:
    from ingest.ir.graph import Graph

PARAMETER = "parameter"
"""Marks, in `Annotated`, an input of `infer` that configures the operator, such as axes or pads."""


_T = TypeVar("_T")


def per_class(function: Callable[[Any], _T]) -> Callable[["type[Operator]"], _T]:
    """`functools.cache`, typed for operator classes, which mypy does not take for hashable."""
    return cast(Callable[[Any], _T], cache(function))


class Attribute(msgspec.Struct, frozen=True):
    """An attribute of any operator.

    `kind` is int, float, string, tensor, sparse_tensor, graph or type, with an `s` added for a tuple of them.
    """

    name: str
    kind: str
    value: Any


def values_by_name(attributes: Iterable[Attribute]) -> dict[str, Any]:
    return {attribute.name: attribute.value for attribute in attributes}


class Formal(msgspec.Struct, frozen=True):
    """One input of an operator, as its `infer` method declares it."""

    name: str
    accepts: tuple[type, ...]
    optional: bool
    variadic: bool
    parameter: bool


class _KeywordsOnly(msgspec.StructMeta):
    """msgspec does not hand `kw_only` down to subclasses."""

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], /, **config: Any) -> Any:
        return super().__new__(cls, name, bases, namespace, **{**config, "kw_only": True})


class _Frozen(
    msgspec.Struct, frozen=True, cache_hash=True, forbid_unknown_fields=True, metaclass=_KeywordsOnly
):
    pass


if TYPE_CHECKING:

    @dataclass_transform(frozen_default=True, kw_only_default=True, eq_default=False)
    class _Base:
        """Type checkers would otherwise want `frozen=True` repeated on every operator."""

else:
    _Base = _Frozen


class Operator(_Base):
    """An operator with its attributes as fields. `ingest.ops.Op` adds the rules."""

    domain: ClassVar[str] = ""
    pure: ClassVar[bool] = True
    """Whether equal inputs always give equal outputs."""

    @property
    def op_type(self) -> str:
        """The name in ONNX. A special kind, such as Conv2d, has that of its general class."""
        return type(self).__name__

    @property
    def identity(self) -> tuple[str, str]:
        """The domain and the name under which the operator is recorded."""
        return self.domain, type(self).__name__

    @property
    def is_opaque(self) -> bool:
        return False

    def attributes(self) -> list[Attribute]:
        """The attributes that are not at their defaults."""
        return [
            Attribute(name, kind, value)
            for name, kind, default in attribute_fields(type(self))
            if (value := getattr(self, name)) is not None
            and (value != default or _is_other_zero(value, default))
        ]

    def subgraphs(self) -> "list[Graph]":
        names = _graph_fields(type(self))
        return [graph for name in names if (graph := getattr(self, name)) is not None] if names else []


def _is_other_zero(value: object, default: object) -> bool:
    return isinstance(value, float) and value == 0 and str(value) != str(default)


def _members(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _attribute_kind(hint: Any) -> str:
    hint = next(member for member in _members(hint) if member is not NoneType)
    if get_origin(hint) is Annotated:
        return _attribute_kind(get_args(hint)[0])
    if get_origin(hint) is tuple:
        return _attribute_kind(get_args(hint)[0]) + "s"
    if get_origin(hint) is Literal:
        hint = type(get_args(hint)[0])
    kinds = {
        int: "int",
        float: "float",
        str: "string",
        TensorData: "tensor",
        SparseData: "sparse_tensor",
        Type: "type",
    }
    for base, kind in kinds.items():
        if isinstance(hint, type) and issubclass(hint, base):
            return kind
    if getattr(hint, "__name__", "") == "Graph":
        return "graph"
    raise TypeError(f"ONNX has no attribute of type {hint}")


@per_class
def attribute_fields(cls: type[Operator]) -> tuple[tuple[str, str, Any], ...]:
    """The name, kind and default of each attribute of an operator class."""
    fields = msgspec.structs.fields(cast(Any, cls)) if cast(Any, cls).__struct_fields__ else ()
    return tuple((f.name, _attribute_kind(f.type), f.default) for f in fields)


@per_class
def compares_exactly(cls: type[Operator]) -> bool:
    """Whether == tells just what the attributes do. It takes -0.0 for 0.0, and does not look into tensors."""
    is_typed = cls.attributes is Operator.attributes
    return is_typed and all(kind in ("int", "ints", "string") for _, kind, _ in attribute_fields(cls))


@per_class
def _graph_fields(cls: type[Operator]) -> tuple[str, ...]:
    return tuple(name for name, kind, _ in attribute_fields(cls) if kind == "graph")


@per_class
def formal_inputs(cls: type[Operator]) -> tuple[Formal, ...]:
    """The inputs of an operator class, read from the signature of its `infer`."""
    infer = cls.infer  # type: ignore[attr-defined]
    hints = get_type_hints(infer, include_extras=True)
    formals = []
    for name, given in list(inspect.signature(infer).parameters.items())[1:]:
        if given.kind is given.VAR_KEYWORD:
            continue
        members = _members(hints.get(name, Any))
        marked = [member for member in members if get_origin(member) is Annotated]
        plain = [get_args(m)[0] if m in marked else m for m in members if m is not NoneType]
        formals.append(
            Formal(
                name,
                accepts=tuple(object if member is Any else member for member in plain),
                optional=NoneType in members or Any in members,
                variadic=given.kind is given.VAR_POSITIONAL,
                parameter=any(PARAMETER in get_args(member) for member in marked),
            )
        )
    return tuple(formals)


def plain_attribute(given: Any) -> Any:
    """An attribute as a program may give it, with tuples for its lists and Python's numbers for NumPy's."""
    if isinstance(given, np.ndarray | np.generic):
        given = given.tolist()
    return tuple(map(plain_attribute, given)) if isinstance(given, list | tuple | range) else given
