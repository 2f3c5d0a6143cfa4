"""The lowest opsets and IR version that hold an export."""

from collections.abc import Iterable, Mapping

import msgspec
import onnx

from ingest.ir import DType

LOWEST_OPSET = 21

_IR_OF_DTYPES = {
    DType.FLOAT4_E2M1FN: 11,
    DType.FLOAT8_E8M0FNU: 12,
    DType.UINT2: 13,
    DType.INT2: 13,
    DType.FLOAT6_E2M3FN: 14,
    DType.FLOAT6_E3M2FN: 14,
}


class NodeForm(msgspec.Struct, frozen=True):
    """What an opset must allow of one node."""

    domain: str
    op_type: str
    attributes: frozenset[str]
    inputs: tuple[DType, ...]
    outputs: tuple[DType, ...]


def lowest_opsets(forms: Iterable[NodeForm], floors: Mapping[str, int]) -> dict[str, int]:
    opsets = {"": floors[""]}
    newest = onnx.defs.C.schema_version_map()
    for form in forms:
        floor = floors.get(form.domain, 1)
        later = range(floor, newest.get(form.domain, (0, 0))[1] + 1)
        needed = next((version for version in later if _allows(form, version)), floor)
        opsets[form.domain] = max(needed, opsets.get(form.domain, floor))
    return dict(sorted(opsets.items()))


def _allows(form: NodeForm, version: int) -> bool:
    if not onnx.defs.has(form.op_type, version, form.domain):
        return False
    schema = onnx.defs.get_schema(form.op_type, version, form.domain)
    if len(form.inputs) > schema.max_input or len(form.outputs) > schema.max_output:
        return False
    return form.attributes <= schema.attributes.keys() and all(
        f"tensor({onnx.TensorProto.DataType.Name(dtype).lower()})"
        in formals[min(index, len(formals) - 1)].types
        for dtypes, formals in ((form.inputs, schema.inputs), (form.outputs, schema.outputs))
        for index, dtype in enumerate(dtypes)
        if dtype
    )


def lowest_ir_version(opsets: Mapping[str, int], dtypes: Iterable[DType]) -> int:
    known = onnx.helper.make_opsetid("", min(opsets[""], onnx.defs.onnx_opset_version()))
    return max(
        [onnx.helper.find_min_ir_version_for([known]), *(_IR_OF_DTYPES.get(dtype, 0) for dtype in dtypes)]
    )
