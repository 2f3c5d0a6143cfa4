"""Small models from ONNX's text syntax, and their way through the IR."""

import pickle

import numpy as np
import onnx
import onnx.parser
import pytest

import ingest
from ingest.export import stream_onnx
from ingest.export.dialects import checked_dialect
from ingest.ir.decode import decode
from ingest.ir.encode import encode
from ingest.ops.catalog import make_operator


def model(text, opset=21, ir_version=10, domains=(), **weights):
    """A model from a graph's text, which functions may follow. Keywords become initializers."""
    imports = ", ".join(f'"{name}": {version}' for name, version in {"": opset, **dict(domains)}.items())
    parsed = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]>\n{text}")
    for name, values in weights.items():
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    return parsed


def parse(proto, **options):
    return ingest.parse(proto.SerializeToString(), ingest.Options(**options))


class PicklingHelpers:
    """Stands in for other workers, which take every item, the last one first."""

    def __init__(self):
        self.offers = []

    def map(self, function, items):
        def copied(value):
            return pickle.loads(pickle.dumps(value))

        self.offers.append(len(items))
        return [copied(copied(function)(copied(item), self)) for item in items[::-1]][::-1]


def refusal(proto, **options):
    """The error that parsing a model, or its bytes, must raise."""
    content = proto if isinstance(proto, bytes) else proto.SerializeToString()
    with pytest.raises(ingest.IngestError) as caught:
        ingest.parse(content, ingest.Options(**options))
    return caught.value


def through_json(graph):
    """`graph` after a trip through its JSON form, which must encode to the same bytes again."""
    document = encode(graph)
    stored = {data.digest: data for data in document.tensors.values()}
    text = document.bound()
    again = decode(text, make_operator, lambda digest, dtype, shape: stored[digest].reshaped(shape))
    assert encode(again).bound() == text
    return again


def exported(graph, opset=None, standard=False, operators=None):
    dialect = checked_dialect(opset, standard, operators)
    return onnx.load_from_string(b"".join(map(bytes, stream_onnx(graph, dialect=dialect)[1])))


def round_trip(proto, **options):
    """The export of a model, by way of the JSON form, as a registry would give it."""
    return exported(through_json(parse(proto, **options)))


def op_types(graph):
    return [node.op.op_type for node in graph.nodes]


def output_types(graph):
    return [str(value.type) for value in graph.outputs]


def warning_codes(graph):
    return [warning.code for warning in graph.warnings]
