"""Reads a model up to, but not including, its weights."""

import msgspec
from google.protobuf.message import DecodeError

from ingest.errors import Code, IngestError
from ingest.ir import DType, TensorData
from ingest.ir.graph import tracks_elements
from ingest.options import Limits, Options
from ingest.wire.census import check_node_count
from ingest.wire.external import DataFiles
from ingest.wire.files import SourceFile
from ingest.wire.proto import ModelProto, TensorProto
from ingest.wire.scanner import Outline, Scanner
from ingest.wire.sniff import malformed
from ingest.wire.tensors import SourceData, payload_tensor
from ingest.wire.values import ValueReader

_FIRST_IR_WITH_OPSETS = 3


class ScannedModel(msgspec.Struct):
    source: SourceFile
    data_files: dict[str, SourceFile]
    """The external data files, by location."""
    tensors: list[SourceData]
    """Every large or external tensor of the files, used or not."""
    skeleton: ModelProto
    skeleton_bytes: int
    values: ValueReader

    def check_unchanged(self) -> None:
        for source in (self.source, *self.data_files.values()):
            source.check_unchanged()


def scan(source: SourceFile, limits: Limits) -> Outline:
    walk = Scanner(source.size, limits).scan()
    try:
        request = next(walk)
        while True:
            request = walk.send(source.read(*request))
    except StopIteration as done:
        outline: Outline = done.value
        return outline


def read_model(source: SourceFile, options: Options, files: DataFiles | None = None) -> ScannedModel:
    """Scan `source` and find its data files, which by default lie beside it."""
    outline = scan(source, options.limits)
    check_node_count(outline.skeleton, options.limits)
    files = files or DataFiles(source, options.data_roots)
    try:
        skeleton = ModelProto.FromString(outline.skeleton)
        _check_complete(skeleton)
        tensors = [
            payload_tensor(payload, index, source, files, options.limits)
            for index, payload in enumerate(outline.payloads)
        ]
    except DecodeError as error:
        raise malformed(f"invalid protobuf: {error}") from None
    values = ValueReader(tensors, options.limits)
    return ScannedModel(source, files.found, tensors, skeleton, len(outline.skeleton), values)


def lift_small_weights(model: ScannedModel) -> list[TensorData]:
    """Take out of the skeleton the small initializers that tell inference nothing, as the large ones were.

    Their indices follow those of `model.tensors`.
    """
    lifted: list[TensorData] = []
    for proto in model.skeleton.graph.initializer[:]:
        if proto.data_type != TensorProto.INT64 and proto.HasField("raw_data") and not proto.external_data:
            data = model.values.tensor(proto)
            if data.dtype is not DType.STRING and not tracks_elements(data.dtype, data.size):
                proto.ClearField("raw_data")
                proto.external_data.add(key="location", value=str(len(model.tensors) + len(lifted)))
                lifted.append(data)
    return lifted


def _check_complete(model: ModelProto) -> None:
    """A file that is cut between two fields is still valid protobuf."""
    if model.ir_version <= 0:
        raise IngestError(Code.NOT_ONNX, "the file is no ONNX model: it states no IR version")
    if not model.HasField("graph"):
        raise IngestError(
            Code.TRUNCATED,
            "the file has no graph: it is cut off, or no ONNX model. Copy or download it again",
        )
    if not model.opset_import and model.ir_version >= _FIRST_IR_WITH_OPSETS:
        raise IngestError(
            Code.TRUNCATED,
            "the file has no opset imports: it is cut off after its graph. Copy or download it again",
        )
