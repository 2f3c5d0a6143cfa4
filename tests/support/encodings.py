"""Hand-made protobuf, for the encodings that onnx's own writer never picks."""

import onnx
from onnx import helper

from ingest.wire.framing import field_header, varint


def field(number, body):
    return field_header(number, len(body)) + body


def model_around(tensor_bytes, name="w"):
    """A model whose only output is this serialised initializer."""
    graph = helper.make_graph([], "g", [], [onnx.ValueInfoProto(name=name)]).SerializeToString()
    shell = onnx.ModelProto(ir_version=10, opset_import=[helper.make_opsetid("", 21)])
    return shell.SerializeToString() + field(7, graph + field(5, tensor_bytes))


def external(name, array, location, **place):
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_location=onnx.TensorProto.EXTERNAL)
    tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    for key, value in {"location": location, **place}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def group(number, body):
    return varint(number << 3 | 3) + body + varint(number << 3 | 4)


def respelled(message, rng):
    """Other bytes for the same message: its fields shuffled, split, padded and mixed with unknown ones."""
    lookalike = field(9, bytes(rng.choice([4, 2000]))) + field(5, b"location") + b"\x08\x01"
    queues = [[rng.choice([b"", group(rng.choice([5, 9, 900]), lookalike + group(7, lookalike))])]]
    for described, value in message.ListFields():
        if described.message_type is None:
            queues.append([type(message)(**{described.name: value}).SerializeToString()])
            continue
        if described.is_repeated:
            bodies = [b"".join(respelled(item, rng)) for item in value]
        else:
            parts = respelled(value, rng)
            cut = rng.randrange(len(parts) + 1)
            bodies = [b"".join(parts[:cut]), b"".join(parts[cut:])]
        tag = varint(described.number << 3 | 2)
        queues.append([tag + _padded(len(body), rng) + body for body in bodies])
    turns = [queue for queue in queues for _ in queue]
    rng.shuffle(turns)
    return [queue.pop(0) for queue in turns]


def _padded(number, rng):
    short = varint(number)
    return rng.choice([short, short[:-1] + bytes([short[-1] | 0x80, 0])])
