"""Runs a stored graph in onnxruntime, which maps the weights from the store's own files."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ingest.errors import Code, IngestError
from ingest.export import linked_onnx, write_onnx
from ingest.ir import DType, Graph, TensorData, TensorType, Value
from ingest.options import Dialect, Opset
from ingest.runtime import DATA_FOLDER, import_onnxruntime
from ingest.storage.parallel import Threads
from ingest.tensor_store.stored_data import StoredData

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, NodeArg, RunOptions, SessionOptions

    class Session(InferenceSession):  # type: ignore[misc]
        """An InferenceSession as type checkers see it. onnxruntime itself ships no types."""

        def run(
            self,
            output_names: Sequence[str] | None,
            input_feed: Mapping[str, Any],
            run_options: RunOptions | None = None,
        ) -> list[Any]: ...

        def get_inputs(self) -> list[NodeArg]: ...

        def get_outputs(self) -> list[NodeArg]: ...


_MOST_EMBEDDED_BYTES = 1 << 30  # protobuf stops at 2 GiB
_LARGE_SIZE = 1 << 16
_TRIES = 5
_BUILT_IN_DOMAINS = {"", "ai.onnx.ml", "com.microsoft"}

_Places = dict[TensorData, tuple[str, int] | None]
"""The file below the store and the offset of each tensor, or None if it cannot be mapped."""


def open_session(
    root: Path,
    graph: Graph,
    tensors: Collection[TensorData],
    options: SessionOptions | None,
    **arguments: Any,
) -> Session:
    """onnxruntime gets the source's opset, and only the inner types that the source declared.

    It then optimises the graph as it does the original. With all shapes known, it would pick fusions that are
    slower on a CPU, such as SkipLayerNormalization.
    """
    for _ in range(_TRIES - 1):
        places: _Places = {}
        try:
            return _open(root, graph, tensors, places, options, arguments)
        except Exception:  # onnxruntime's errors share no base class
            if all(os.path.exists(root / place[0]) for place in places.values() if place):
                raise  # it is not that `compact` has just replaced a file
    return _open(root, graph, tensors, {}, options, arguments)


def _open(
    root: Path,
    graph: Graph,
    tensors: Collection[TensorData],
    places: _Places,
    options: SessionOptions | None,
    arguments: Mapping[str, Any],
) -> Session:
    """Notes in `places` where it has found each tensor."""
    runtime = import_onnxruntime()

    def locate(data: TensorData) -> tuple[str, int] | None:
        if data not in places and isinstance(data, StoredData) and data.dtype is not DType.STRING:
            places[data] = (place := data.mapped_at()) and (place[0].removeprefix(f"{root}/"), place[1])
        return places.get(data)

    # Locating a tensor checks it, which for large ones is worth several cores.
    large = sorted((data for data in tensors if data.size >= _LARGE_SIZE), key=lambda data: -data.size)
    with Threads(min(os.cpu_count() or 1, 4), "check") as pool:
        list(pool.map(locate, large))
    embedded = sum(data.nbytes for data in tensors if locate(data) is None)
    own = runtime.SessionOptions() if options is None else _copied(options, graph)
    if own is not None:
        own.add_session_config_entry(DATA_FOLDER, str(root))

    def load(opset: Opset) -> Session:
        if own is None or embedded > _MOST_EMBEDDED_BYTES:
            return _from_export(graph, opset, options, arguments)
        model = linked_onnx(graph, locate, dialect=Dialect(opset), inferred_types=False)
        return cast("Session", runtime.InferenceSession(model, own, **arguments))

    try:
        return load("source")
    except IngestError as error:  # the source's opset is too old to be written, or cannot hold an edit
        if error.code is not Code.UNSUPPORTED:
            raise
    except runtime.capi.onnxruntime_pybind11_state.NotImplemented:  # it has no kernel for an old form
        pass
    return load(None)


def _copied(options: SessionOptions, graph: Graph) -> SessionOptions | None:
    """Options cannot be copied or have an entry removed, but a session hands out a copy of its own.

    None where making that session would write a file, or where the copy would lack providers or operators.
    """
    writes = options.enable_profiling or options.optimized_model_filepath
    has_providers = hasattr(options, "has_providers") and options.has_providers()
    if writes or has_providers or graph.info.opsets.keys() - _BUILT_IN_DOMAINS:
        return None
    passed = Value("x", TensorType(DType.FLOAT32, ()))
    trivial = linked_onnx(Graph(inputs=[passed], outputs=[passed]), lambda data: None)
    with suppress(Exception):  # as when they replace initializers. onnxruntime's errors share no base class
        session = import_onnxruntime().InferenceSession(trivial, options, enable_fallback=False)
        return session.get_session_options()
    return None


def _from_export(
    graph: Graph, opset: Opset, options: SessionOptions | None, arguments: Mapping[str, Any]
) -> Session:
    folder = tempfile.mkdtemp(prefix="onnx-ingest-")
    try:
        write_onnx(graph, path := Path(folder, "model.onnx"), dialect=Dialect(opset), inferred_types=False)
        session: Session = import_onnxruntime().InferenceSession(path, options, **arguments)
    except BaseException:
        shutil.rmtree(folder)
        raise
    weakref.finalize(session, shutil.rmtree, folder, ignore_errors=True)  # `set_providers` loads it again
    return session
