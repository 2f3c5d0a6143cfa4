"""What ONNX's schemas allow at an opset, and the lowest IR version that holds an export."""

from collections.abc import Iterable, Mapping
from functools import cache

import msgspec
import onnx

from ingest.ir import DType, MapType, OptionalType, SequenceType, TensorType, Type

_IR_OF_DTYPES = {
    DType.BFLOAT16: 4,
    DType.FLOAT8_E4M3FN: 9,
    DType.FLOAT8_E4M3FNUZ: 9,
    DType.FLOAT8_E5M2: 9,
    DType.FLOAT8_E5M2FNUZ: 9,
    DType.UINT4: 10,
    DType.INT4: 10,
    DType.FLOAT4_E2M1FN: 11,
    DType.FLOAT8_E8M0FNU: 12,
    DType.UINT2: 13,
    DType.INT2: 13,
    DType.FLOAT6_E2M3FN: 14,
    DType.FLOAT6_E3M2FN: 14,
}

_TENSORS = {number: f"tensor({name.lower()})" for name, number in onnx.TensorProto.DataType.items()}


class Signature(msgspec.Struct, frozen=True):
    """What an opset must allow of one node. A type is in the schemas' words, and empty if it is not known."""

    domain: str
    op_type: str
    attributes: frozenset[str]
    inputs: tuple[str | None, ...]
    """None for an omitted one."""
    outputs: tuple[str | None, ...]


def type_name(kind: Type | None) -> str:
    match kind:
        case TensorType(dtype) if dtype:
            return _TENSORS[dtype]
        case SequenceType(element) | OptionalType(element) if not isinstance(element, MapType):
            inner = type_name(element)
            return inner and f"{'seq' if isinstance(kind, SequenceType) else 'optional'}({inner})"
    return ""


def newest(domain: str) -> int:
    """The newest opset of the installed onnx. 0 for a domain that is not its own."""
    version: int = onnx.defs.C.schema_version_map().get(domain, (0, 0))[1]
    return version


@cache
def is_standard(domain: str, op_type: str) -> bool:
    return bool(onnx.defs.has(op_type, domain))


def is_newer(op_type: str, opset: int) -> bool:
    """Whether ONNX's default domain has this operator, but only from a later opset on."""
    return is_standard("", op_type) and not onnx.defs.has(op_type, opset, "")


def lacks_attribute(op_type: str, names: Iterable[str], opset: int) -> bool:
    """Whether this opset of the default domain has the operator, but not all of these attributes."""
    has_schema = onnx.defs.has(op_type, opset, "")
    return has_schema and not onnx.defs.get_schema(op_type, opset, "").attributes.keys() >= {*names}


@cache
def least_inputs(domain: str, op_type: str, opset: int) -> int:
    has_schema = onnx.defs.has(op_type, opset, domain)
    return onnx.defs.get_schema(op_type, opset, domain).min_input if has_schema else 0


@cache
def refusal(node: Signature, opset: int) -> str:
    """Why the opset does not allow the node. Empty if it does."""
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return "the opset lacks it"
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    if schema.deprecated:
        return "it is deprecated there"
    if unknown := sorted(node.attributes - schema.attributes.keys()):
        return f"it has no attribute `{unknown[0]}`"
    if missing := [
        name for name, a in schema.attributes.items() if a.required and name not in node.attributes
    ]:
        return f"it needs the attribute `{missing[0]}`"
    if len(node.inputs) > schema.max_input:
        return f"it cannot have {len(node.inputs)} inputs"
    if len(node.outputs) > schema.max_output:
        return f"it cannot have {len(node.outputs)} outputs"
    bound: dict[str, str] = {}
    for types, formals in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
        for index, name in enumerate(types):
            formal = formals[min(index, len(formals) - 1)]
            if name is None and formal.option == formal.option.Single:
                return f"it needs its `{formal.name}`"
            if name and name not in formal.types:
                return f"its `{formal.name}` cannot be a {name}"
            if name and formal.is_homogeneous and bound.setdefault(formal.type_str, name) != name:
                return f"its `{formal.name}` must be a {bound[formal.type_str]} too"
    return ""


@cache
def lowest_opset(node: Signature, floor: int) -> int | None:
    """The first opset from `floor` on that allows the node."""
    return next((opset for opset in range(floor, newest(node.domain) + 1) if not refusal(node, opset)), None)


def lowest_ir_version(opsets: Mapping[str, int], dtypes: Iterable[DType], floor: int) -> int:
    known = [
        onnx.helper.make_opsetid(domain, min(version, newest(domain))) for domain, version in opsets.items()
    ]
    by_opsets = onnx.helper.find_min_ir_version_for(known, ignore_unknown=True)
    return max(floor, by_opsets, *(_IR_OF_DTYPES.get(dtype, 0) for dtype in dtypes))
