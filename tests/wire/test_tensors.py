import struct

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import ingest
from ingest.ir import DType
from ingest.wire.framing import varint
from tests.support.encodings import field, model_around
from tests.support.models import exported, model, parse, refusal, through_json

NUMERIC = [dtype for dtype in DType if dtype not in (DType.UNDEFINED, DType.STRING)]


def read(tensor):
    content = tensor if isinstance(tensor, bytes) else tensor.SerializeToString()
    return through_json(ingest.parse(model_around(content))).outputs[0]


def sample(dtype, size):
    values = np.random.default_rng(0).integers(
        1, 3 if dtype is DType.FLOAT8_E8M0FNU else 2, size, endpoint=True
    )
    return (values - (dtype is not DType.FLOAT8_E8M0FNU)).astype(helper.tensor_dtype_to_np_dtype(dtype))


@pytest.mark.parametrize("size", [0, 5, 9001])
@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("dtype", NUMERIC, ids=str)
def test_every_element_type_loads_as_onnx_reads_it(dtype, raw, size):
    values = sample(dtype, size)
    tensor = numpy_helper.from_array(values, "w") if raw else helper.make_tensor("w", dtype, [size], values)
    value = read(tensor)
    assert value.numpy().dtype == values.dtype
    assert value.numpy().tolist() == numpy_helper.to_array(tensor).tolist()
    assert value.data.tobytes() == numpy_helper.from_array(values).raw_data
    assert not value.numpy().flags.writeable


@pytest.mark.parametrize(
    ("dtype", "entries", "meaning"),
    [
        (TensorProto.FLOAT16, [15360, 49152], [1, -2]),
        (TensorProto.BFLOAT16, [16256, 49152], [1, -2]),
        (TensorProto.FLOAT8E4M3FN, [56, 192], [1, -2]),
        (TensorProto.INT4, [204, 7], [-4, -4, 7]),
        (TensorProto.INT4, [-52, 7], [-4, -4, 7]),
    ],
)
def test_int32_data_holds_bits(dtype, entries, meaning):
    tensor = TensorProto(name="w", data_type=dtype, dims=[len(meaning)], int32_data=entries)
    assert read(tensor).numpy().astype(float).tolist() == meaning


@pytest.mark.parametrize("size", [3, 400_000])
@pytest.mark.parametrize("layout", ["unpacked", "packed", "split", "mixed"])
@pytest.mark.parametrize(
    ("dtype", "number", "wire", "encode"),
    [
        (TensorProto.FLOAT, 4, 5, struct.Struct("<f").pack),
        (TensorProto.DOUBLE, 10, 1, struct.Struct("<d").pack),
        (TensorProto.INT64, 7, 0, lambda n: varint(n % 2**64)),
    ],
)
def test_repeated_fields_come_packed_and_unpacked(dtype, number, wire, encode, layout, size):
    pattern = [-7, 300, 1]
    entries = [encode(n) for n in pattern]
    packed, unpacked = b"".join(entries), b"".join(varint(number << 3 | wire) + entry for entry in entries)
    times = size // 3
    data = {
        "unpacked": unpacked * times * 2,
        "packed": field(number, packed * times * 2),
        "split": field(number, packed * times) * 2,
        "mixed": unpacked * times + field(number, packed * times),
    }[layout]
    header = TensorProto(name="w", data_type=dtype, dims=[6 * times]).SerializeToString()
    assert np.array_equal(read(data + header).numpy(), np.tile(pattern, 2 * times))


@pytest.mark.parametrize("times", [1, 20_000])
def test_strings_keep_their_bytes(times):
    strings = [b"", "żółć".encode(), b"\xff\x00", b"x" * 200] * times
    tensor = TensorProto(name="w", data_type=TensorProto.STRING, dims=[times, 4], string_data=strings)
    graph = through_json(ingest.parse(model_around(tensor.SerializeToString())))
    assert graph.outputs[0].numpy()[0, 1] == "żółć"
    assert list(exported(graph).graph.initializer[0].string_data) == strings


def sparse(indices, dims=(2, 3)):
    values = numpy_helper.from_array(np.array([5, 6, 7], np.float32), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), dims)


def with_sparse(tensor, in_node):
    proto = model("g () => (float[?,?] w) {}")
    if in_node:
        proto.graph.node.append(helper.make_node("Constant", [], ["w"], sparse_value=tensor))
    else:
        proto.graph.sparse_initializer.append(tensor)
    return proto


@pytest.mark.parametrize("in_node", [False, True])
@pytest.mark.parametrize("indices", [[[0, 1], [1, 0], [1, 2]], [1, 3, 5]])
def test_sparse_constants_become_dense(indices, in_node):
    graph = parse(with_sparse(sparse(indices), in_node))
    assert graph.outputs[0].numpy().tolist() == [[0, 5, 0], [6, 0, 7]]


def test_a_large_sparse_constant_spans_windows():
    dense = (
        parse(with_sparse(sparse([2_999_999, 0, 1 << 20], (3000, 1000)), False)).outputs[0].numpy().ravel()
    )
    assert {int(i): dense[i] for i in np.flatnonzero(dense)} == {2_999_999: 5, 0: 6, 1 << 20: 7}


@pytest.mark.parametrize(
    ("tensor", "code"),
    [
        (sparse([1, 3, 6]), "invalid-tensor"),
        (sparse([1, 3]), "invalid-tensor"),
        (sparse([1, 3, 5], (10**6, 10**6)), "limit-exceeded"),
    ],
)
def test_bad_sparse_constants_are_refused(tensor, code):
    assert refusal(with_sparse(tensor, False)).code == code


@pytest.mark.parametrize(
    "fields",
    [
        {"dims": [3], "raw_data": bytes(8)},
        {"dims": [3000], "raw_data": bytes(8000)},
        {"dims": [3000], "float_data": [0.0] * 2000},
        {"dims": [3000], "data_type": TensorProto.INT64, "int64_data": [1] * 2000},
        {"dims": [10**12], "data_type": TensorProto.INT64, "int64_data": [1] * 2000},
        {"dims": [2], "data_type": TensorProto.STRING, "string_data": [b"a"]},
        {"dims": [2]},
        {"dims": [-1], "raw_data": bytes(4)},
        {"dims": [0, 2**62, 2**62]},
        {"dims": [1], "data_type": 99, "raw_data": bytes(4)},
    ],
)
def test_a_payload_must_match_its_dims(fields):
    error = refusal(model_around(TensorProto(**{"name": "w", "data_type": 1, **fields}).SerializeToString()))
    assert error.code == "invalid-tensor"
    assert "'w'" in error.message


def test_the_classes_are_those_of_onnx():
    from ingest.wire import proto

    assert proto.ModelProto is onnx.ModelProto
