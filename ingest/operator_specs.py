"""Describes the typed operators as plain data, in the terms of the IR's JSON form."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from enum import Enum
from importlib import resources
from typing import Any, Literal, cast, get_args, get_origin, get_type_hints

import msgspec

from ingest.ir import DType, MapType, OptionalType, SequenceType
from ingest.ir.encode import encode_attribute
from ingest.ir.operator import Formal, attribute_fields, formal_inputs
from ingest.ops import Op, Tensor, catalog

_KINDS = {Tensor: "tensor", SequenceType: "sequence", OptionalType: "optional", MapType: "map"}
_SCHEMA_KINDS = {"tensor": "tensor", "seq": "sequence", "optional": "optional", "map": "map"}


class AttributeSpec(msgspec.Struct, frozen=True):
    """An attribute. Its default and choices are given as a graph's JSON would give them."""

    name: str
    kind: str
    required: bool
    default: Any
    """Its value in a node that leaves it out. None if it then has none."""
    choices: tuple[Any, ...] | None
    """The values that it, or each of its items, may have. None for any."""
    enum: str | None
    """The name of the type whose members the choices stand for, such as `bool` or `DType`."""
    labels: tuple[str, ...] | None
    """The names of those members."""


class PortSpec(msgspec.Struct, frozen=True):
    """An input or an output."""

    name: str
    optional: bool
    variadic: bool
    parameter: bool
    kinds: tuple[str, ...]
    dtypes: tuple[str, ...] | None
    """Of the tensor, or of the tensors within. None if ONNX has no schema that says."""


class OperatorSpec(msgspec.Struct, frozen=True):
    """An operator class. docs/backends.md explains the fields."""

    name: str
    domain: str
    op_type: str
    base: str | None
    attributes: tuple[AttributeSpec, ...]
    inputs: tuple[PortSpec, ...]
    outputs: tuple[PortSpec, ...]
    pure: bool
    folds: bool
    lowers_to: tuple[str, ...] | None
    """The union of what one step of lowering wrote for sample nodes, with static and symbolic sizes.

    Empty if no sample could be written out. None for a registered class that has a `write_out`.
    """

    @property
    def qualified_name(self) -> str:
        return f"{self.domain}.{self.name}" if self.domain else self.name


def operators() -> list[OperatorSpec]:
    """The built-in and the registered operators, by domain and name. This imports `onnx`."""
    table = resources.files("ingest").joinpath("lowers_to.json").read_bytes()
    lowerings = msgspec.json.decode(table, type=dict[str, tuple[str, ...]])
    specs = [_spec(cls, lowerings.get(_qualified(cls), ())) for cls in catalog.built_in()]
    specs += [_spec(cls, () if cls.write_out is Op.write_out else None) for cls in catalog.registered()]
    return sorted(specs, key=lambda spec: (spec.domain, spec.name))


def _qualified(cls: type[Op]) -> str:
    return f"{cls.domain}.{cls.__name__}" if cls.domain else cls.__name__


def _spec(cls: type[Op], lowers_to: tuple[str, ...] | None) -> OperatorSpec:
    stated: object = cls.op_type  # a property, except in a special kind
    op_type = stated if isinstance(stated, str) else cls.__name__
    base = next((one for one in cls.__mro__[1:] if catalog.find(cls.domain, one.__name__) is one), None)
    schema = _schema(cls.domain, op_type)
    formals = formal_inputs(cls)
    stated_inputs = schema.inputs if schema and len(schema.inputs) == len(formals) else [None] * len(formals)
    return OperatorSpec(
        name=cls.__name__,
        domain=cls.domain,
        op_type=op_type,
        base=base.__name__ if base else None,
        attributes=tuple(_attributes(cls)),
        inputs=tuple(map(_input, formals, stated_inputs)),
        outputs=tuple(map(_stated_output, schema.outputs) if schema else _annotated_outputs(cls)),
        pure=cls.pure,
        folds=cls.pure and (cls.views_input or cls.fold is not Op.fold),
        lowers_to=lowers_to,
    )


def _schema(domain: str, op_type: str) -> Any:
    """ONNX's schema at the opset whose form the classes have, or None."""
    import onnx

    from ingest.phases.context import NEWEST_OPSETS

    opset = NEWEST_OPSETS.get(domain)
    has_one = opset is not None and onnx.defs.has(op_type, opset, domain)
    return onnx.defs.get_schema(op_type, opset, domain) if has_one and opset else None


def _attributes(cls: type[Op]) -> Iterator[AttributeSpec]:
    hints = {field.name: field.type for field in msgspec.structs.fields(cast(Any, cls))}
    for name, kind, default in attribute_fields(cls):
        is_required = default is msgspec.NODEFAULT
        written = None if is_required or default is None else encode_attribute(kind, default)
        yield AttributeSpec(name, kind, is_required, written, *_choices(hints[name]))


def _choices(hint: Any) -> tuple[tuple[Any, ...] | None, str | None, tuple[str, ...] | None]:
    """The `choices`, `enum` and `labels` for an attribute's annotation."""
    while get_origin(hint) not in (None, Literal):  # within a tuple, a union with None or `Annotated`
        hint = next(member for member in get_args(hint) if member is not type(None))
    if get_origin(hint) is Literal:
        return get_args(hint), None, None
    if hint is bool:
        return (0, 1), "bool", ("false", "true")
    if isinstance(hint, type) and issubclass(hint, Enum):
        labels = (str(member) if hint is DType else member.name for member in hint)
        return tuple(member.value for member in hint), hint.__name__, tuple(labels)
    return None, None, None


def _input(formal: Formal, stated: Any) -> PortSpec:
    kinds, dtypes = _allowed(stated.types) if stated else (_kinds(formal.accepts), None)
    is_optional = formal.optional and not formal.variadic
    return PortSpec(formal.name, is_optional, formal.variadic, formal.parameter, kinds, dtypes)


def _stated_output(stated: Any) -> PortSpec:
    option = stated.option.name
    return PortSpec(stated.name, option == "Optional", option == "Variadic", False, *_allowed(stated.types))


def _annotated_outputs(cls: type[Op]) -> Iterator[PortSpec]:
    """The outputs as the annotation of `infer` gives them. One that does not count them gives a variadic."""
    hint = get_type_hints(cls.infer).get("return")
    items = get_args(hint) if get_origin(hint) is tuple else (hint,)
    if Ellipsis in items or (get_origin(hint) is not tuple and hint not in _KINDS):
        yield PortSpec("outputs", False, True, False, _kinds(items[:1]), None)
        return
    for index, item in enumerate(items):
        yield PortSpec(f"output_{index}", index > 0, False, False, _kinds([item]), None)


def _kinds(classes: Sequence[Any]) -> tuple[str, ...]:
    takes_any = any(cls not in _KINDS for cls in classes)
    return tuple(kind for cls, kind in _KINDS.items() if takes_any or cls in classes)


def _allowed(types: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The kinds and dtypes of a schema's types, which read like `seq(tensor(float))`."""
    from onnx import TensorProto

    words = [re.findall(r"\w+", name) for name in types]
    kinds = {_SCHEMA_KINDS[outer] for outer, *_ in words}
    dtypes = {TensorProto.DataType.Value(inner.upper()) for *_, inner in words}
    return (
        tuple(kind for kind in _KINDS.values() if kind in kinds),
        tuple(str(dtype) for dtype in DType if dtype in dtypes),
    )
