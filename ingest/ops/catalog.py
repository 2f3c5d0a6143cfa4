"""Finds the class of an operator by its domain and name."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from operator import is_
from typing import Any, TypeVar

import msgspec

from ingest.ir import Attribute, SparseData, TensorData, Type
from ingest.ir.operator import attribute_fields, formal_inputs, per_class, values_by_name
from ingest.ops.base import InvalidNode, Op, Opaque

_OpClass = TypeVar("_OpClass", bound=type[Op])

_LONG_LIST = 1024
_VALUES: dict[str, Any] = {
    "int": int,
    "float": int | float,
    "tensor": TensorData,
    "type": Type,
    "sparse_tensor": SparseData,
}

_built_in: dict[tuple[str, str], type[Op]] = {}
_registered: dict[tuple[str, str], type[Op]] = {}


def include(classes: Iterable[type[Op]]) -> None:
    """Add the project's own classes."""
    _built_in.update(((cls.domain, cls.__name__), cls) for cls in classes)


def register(cls: _OpClass) -> _OpClass:
    """Use `cls` for nodes with its `domain` and its name. Works as a class decorator."""
    if (cls.domain, cls.__name__) in _built_in:
        raise ValueError(
            f"{cls.__name__} is built in for the domain {cls.domain!r}: set the class's `domain`"
        )
    attribute_fields(cls), formal_inputs(cls)  # a faulty class fails here, and not on some model
    _registered[cls.domain, cls.__name__] = cls
    return cls


def built_in() -> list[type[Op]]:
    return list(_built_in.values())


def registered() -> list[type[Op]]:
    return list(_registered.values())


def find(domain: str, name: str) -> type[Op] | None:
    return _built_in.get((domain, name)) or _registered.get((domain, name))


@per_class
def _plain(cls: type[Op]) -> Op:
    return msgspec.convert({}, cls)


@per_class
def _kinds(cls: type[Op]) -> dict[str, str]:
    return {name: kind for name, kind, _ in attribute_fields(cls)}


def configure(cls: type[Op], attributes: Mapping[str, Any]) -> Op:
    """An instance with these attributes, which are checked against the fields' annotations."""
    try:
        return _converted(cls, attributes) if attributes else _plain(cls)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem = str(error).replace("Object", "it").replace("field", "attribute").replace("`$.", "`")
        raise InvalidNode(problem[0].lower() + problem[1:]) from None


def _converted(cls: type[Op], attributes: Mapping[str, Any]) -> Op:
    kinds = _kinds(cls)
    for name, value in attributes.items():
        kind = kinds.get(name, "")
        first = value[0] if isinstance(value, tuple) and value and kind.endswith("s") else value
        if first not in (None, ()) and not isinstance(first, _VALUES.get(kind.removesuffix("s"), object)):
            raise InvalidNode(f"its attribute `{name}` must be of the kind {kind}")
    # msgspec would rebuild a subclass of Type as the base class.
    kept = {name: value for name, value in attributes.items() if kinds.get(name) in ("type", "sparse_tensor")}
    rest = {name: None if name in kept else value for name, value in attributes.items()}
    op = msgspec.convert(rest, cls, strict=False)  # not strict: ONNX's flags are ints
    kept |= {name: value for name, value in rest.items() if _is_long_copy(getattr(op, name, None), value)}
    return op.replace(**kept)


def _is_long_copy(converted: object, given: object) -> bool:
    """Whether converting has only copied a long list. The given one then serves, so that it is held once."""
    if type(converted) is not tuple or type(given) is not tuple or len(given) < _LONG_LIST:
        return False
    return len(converted) == len(given) and all(map(is_, converted, given))


def make_operator(domain: str, name: str, attributes: list[Attribute], opaque: bool) -> Op:
    """The operator that a JSON form records. It is opaque too if this process has no class that fits it."""
    if not opaque and (cls := find(domain, name)) is not None:
        with suppress(InvalidNode):  # a user's class may have changed since
            return configure(cls, values_by_name(attributes))
    return Opaque(op_domain=domain, name=name, values=tuple(attributes))
