"""Whether a model can take the place of another for callers who address inputs and outputs by name."""

import re
from collections.abc import Callable, Iterator

import msgspec

from ingest.ir import Dim, DType, Expr, SequenceType, SparseTensorType, TensorType, Type, dims
from ingest.ir.decode import decode_type
from ingest.ir.records import TypeRecord
from ingest.registry.format.manifest import Description, Port

_UNNAMED = re.compile(r".*_dim[0-9]+", re.DOTALL)


def breaches(old: Description, new: Description) -> Iterator[str]:
    """Dims may be renamed, and inputs may become more general."""
    sizes: dict[Expr, Dim] = {}
    """What each dim of the new inputs is in a call of the old model."""

    def accepts(general: Dim, given: Dim) -> bool:
        if isinstance(general, int):
            return general == given
        if general.kind != "symbol":
            return True
        first = sizes.setdefault(general, given)
        return first == given or not (_is_stated(first) and _is_stated(given))

    def keeps(promised: Dim, made: Dim) -> bool:
        """Two formulas for one size need not look alike, so only what is sure to differ counts."""
        if isinstance(made, Expr) and made.kind == "symbol" and made not in sizes:
            return not isinstance(promised, int)
        made = dims.substitute(made, sizes)
        if isinstance(promised, int):
            return made == promised
        if not (dims.is_resolved(promised) and dims.is_resolved(made)):
            return True
        return not dims.differ(made, promised) and (
            made == promised or not (_is_stated(made) and _is_stated(promised))
        )

    inputs, outputs = ({port.name: port for port in ports} for ports in (new.inputs, new.outputs))
    for before in old.inputs:
        if (after := inputs.pop(before.name, None)) is None:
            yield f"the input {before.name!r} is gone"
        elif not _covers(_type_of(after), _type_of(before), accepts):
            yield f"the input {before.name!r} went from {before.type} to {after.type}"
        elif before.has_default and not after.has_default:
            yield f"the input {before.name!r} has lost its default"
    yield from (f"the input {name!r} was added" for name, port in inputs.items() if not port.has_default)
    for before in old.outputs:
        if (after := outputs.get(before.name)) is None:
            yield f"the output {before.name!r} is gone"
        elif not _covers(_type_of(before), _type_of(after), keeps):
            yield f"the output {before.name!r} went from {before.type} to {after.type}"


def _is_stated(dim: Dim) -> bool:
    """A number, or a name that the model's author gave."""
    return isinstance(dim, int) or (dim.kind == "symbol" and not _UNNAMED.fullmatch(dim.args[0]))


def _type_of(port: Port) -> Type | None:
    return decode_type(msgspec.convert(port.structure, TypeRecord)) if port.structure else None


def _covers(wide: Type | None, narrow: Type | None, fits: Callable[[Dim, Dim], bool]) -> bool:
    """Whether each value of the type `narrow` is one of `wide`. `fits` says so of two dims."""
    if wide is None or type(wide) is not type(narrow):
        return wide is None
    match wide, narrow:
        case TensorType(dtype, shape), TensorType(its_dtype, its_shape):
            if dtype not in (DType.UNDEFINED, its_dtype):
                return False
            if shape is None or its_shape is None:
                return shape is None
            return len(shape) == len(its_shape) and all([*map(fits, shape, its_shape)])
        case SparseTensorType(dense), SparseTensorType(its_dense):
            return _covers(dense, its_dense, fits)
        case SequenceType(length=int(length)), SequenceType(length=its_length) if length != its_length:
            return False
    same = all(
        getattr(wide, field, None) == getattr(narrow, field, None) for field in ("key", "domain", "name")
    )
    return same and _covers(getattr(wide, "element", None), getattr(narrow, "element", None), fits)
