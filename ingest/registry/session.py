"""Runs a stored graph in onnxruntime, which maps the weights from the store's own files."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ingest.errors import Code, IngestError
from ingest.export import linked_onnx, write_onnx
from ingest.ir import DType, Graph, TensorData
from ingest.store.arrays import Store
from ingest.store.reading import StoredData

_MOST_EMBEDDED_BYTES = 1 << 30  # protobuf stops at 2 GiB


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        message = "running a model needs onnxruntime: pip install 'onnx-ingest[check]'"
        raise IngestError(Code.UNSUPPORTED, message) from None
    return onnxruntime


def open_session(store: Store, graph: Graph, arrays: Iterable[str], options: Any, **arguments: Any) -> Any:
    onnxruntime = import_onnxruntime()

    def locate(data: TensorData) -> tuple[str, int] | None:
        if not isinstance(data, StoredData) or data.layout.compressed_bytes or data.dtype is DType.STRING:
            return None
        return str(data.path.relative_to(store.path)), 0

    layouts = map(store.layout, arrays)
    if sum(layout.nbytes for layout in layouts if layout.compressed_bytes) > _MOST_EMBEDDED_BYTES:
        with tempfile.TemporaryDirectory() as folder:
            write_onnx(graph, path := Path(folder, "model.onnx"))
            return onnxruntime.InferenceSession(path, options, **arguments)
    options = options or onnxruntime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(store.path))
    return onnxruntime.InferenceSession(linked_onnx(graph, locate), options, **arguments)
