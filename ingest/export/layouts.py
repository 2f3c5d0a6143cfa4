"""The folders in which model servers expect a model, with its signature in their own terms."""

from __future__ import annotations

import json
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from typing import NamedTuple, TypeAlias

from google.protobuf.text_encoding import CEscape

from ingest.buffers import Buffer
from ingest.errors import Code, IngestError
from ingest.export.reported_dims import Dims, declared_dims, reported_dims
from ingest.ir import DType
from ingest.wire.proto import GraphProto, ValueInfoProto, text
from ingest.wire.scanner import Outline

MODEL_FILE = "model.onnx"

Files: TypeAlias = Mapping[str, Iterable[Buffer]]

_COMMON_DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64"
_TRITON_DTYPES = {name: name.upper() for name in f"{_COMMON_DTYPES} string".split()} | {
    "float16": "FP16",
    "float32": "FP32",
    "float64": "FP64",
    "bfloat16": "BF16",
}
_MLFLOW_DTYPES = {name: name for name in f"{_COMMON_DTYPES} float16 float32 float64".split()} | {
    "string": "object"
}
_JSON_DTYPES = {"bool", "int64", "float32", "float64", "object"}
"""What MLflow's server can make of a request without a signature."""


class Deployed(NamedTuple):
    """A model on its way into a layout."""

    name: str
    version: int
    digest: str
    folder: str
    """The name of the folder that is being written."""
    graph: GraphProto
    """The file's graph, since a server holds the signature against the file and not the IR."""
    outline: Outline
    """The whole file, without its weights."""
    files: Files
    """`MODEL_FILE` and its data files."""


class _Port(NamedTuple):
    """An input or an output in a server's terms."""

    name: str
    dtype: str
    shape: list[int]
    """-1 is any size."""


def _ports(
    values: Sequence[ValueInfoProto], kind: str, dtypes: Mapping[str, str], shapes: Sequence[Dims] = ()
) -> tuple[list[_Port], list[str]]:
    """The ports that a server with these dtypes can describe, and what is wrong with the others.

    `shapes` take the place of the declared ones.
    """
    ports, problems = [], []
    for value, shape in zip(values, shapes or map(declared_dims, values), strict=True):
        tensor, name = value.type.tensor_type, text(value.name)
        dtype = next((str(known) for known in DType if known == tensor.elem_type), "undefined")
        if value.type.WhichOneof("value") not in ("tensor_type", None):
            problems.append(f"the {kind} {name!r} is no tensor")
        elif dtype not in dtypes:
            problems.append(f"the {kind} {name!r} has the dtype {dtype}")
        elif shape is None:
            problems.append(f"the rank of the {kind} {name!r} is not known")
        else:
            ports.append(_Port(name, dtypes[dtype], shape))
    return ports, problems


def _required_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    given = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in given]


def _refuse(server: str, problems: list[str]) -> None:
    if problems:
        raise IngestError(Code.UNSUPPORTED, f"{server} cannot serve this model: {'; '.join(problems)}")


def _triton(model: Deployed) -> Files:
    """Nothing tells that the first axis is one of independent samples, so Triton is not asked to batch."""

    def quoted(name: str) -> str:
        return f'"{CEscape(name.encode(errors="surrogateescape"), as_utf8=False)}"'

    inputs, problems = _ports(_required_inputs(model.graph), "input", _TRITON_DTYPES)
    outputs, more = _ports(model.graph.output, "output", _TRITON_DTYPES, reported_dims(model.outline))
    more += [f"{port.name!r} has a dim of 0" for port in inputs + outputs if 0 in port.shape]
    _refuse("Triton", problems + more)
    lines = [f"name: {quoted(model.folder)}", 'platform: "onnxruntime_onnx"', "max_batch_size: 0"]
    for kind, ports in (("input", inputs), ("output", outputs)):
        for name, dtype, shape in ports:
            fields = f"name: {quoted(name)}", f"data_type: TYPE_{dtype}", f"dims: {shape or [1]}"
            lines += [f"{kind} {{", *(f"  {field}" for field in fields), "}"]
    versioned = {f"{model.version}/{path}": chunks for path, chunks in model.files.items()}
    return {"config.pbtxt": ["\n".join([*lines, ""]).encode()], **versioned}


def _mlflow_ports(values: Sequence[ValueInfoProto]) -> list[_Port]:
    """All of them or none, since MLflow can do without a signature."""
    ports, problems = _ports(values, "", _MLFLOW_DTYPES)
    return [] if problems else ports


def _mlflow_schema(ports: list[_Port], *, named: bool = True) -> str | None:
    specs = [
        {"type": "tensor", "tensor-spec": {"dtype": dtype, "shape": [size or -1 for size in shape]}}
        | ({"name": name} if named else {})
        for name, dtype, shape in ports
    ]
    return json.dumps(specs) if specs else None


def _mlflow_input_schema(ports: list[_Port]) -> str | None:
    """MLflow enforces this schema, so it is left out if it would only refuse data that the model takes.

    With a schema, float64 is refused for float32, and a DataFrame of features for an input that has a name.
    """
    is_table = len(ports) == 1 and len(ports[0].shape) == 2
    dtypes = {port.dtype for port in ports}
    if dtypes <= _JSON_DTYPES and (is_table or "float32" in dtypes):
        return None
    takes_columns = is_table and ports[0].shape[0] == -1 and ports[0].shape[1] > 0
    return _mlflow_schema(ports, named=not takes_columns)


def _mlflow(model: Deployed) -> Files:
    import yaml

    inputs = _required_inputs(model.graph)
    if not inputs:
        _refuse("MLflow", ["it has no input"])
    signature = {
        "inputs": _mlflow_input_schema(_mlflow_ports(inputs)),
        "outputs": _mlflow_schema(_mlflow_ports(model.graph.output)),
    }
    python, packages = platform.python_version(), ["mlflow", "numpy", "onnx", "onnxruntime", "pandas"]
    loader = {"loader_module": "mlflow.onnx", "data": MODEL_FILE, "python_version": python}
    documents = {
        "MLmodel": {
            "flavors": {
                "onnx": {"data": MODEL_FILE, "onnx_version": metadata.version("onnx")},
                "python_function": {
                    **loader,
                    "env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
                },
            },
            "metadata": {"name": model.name, "version": model.version, "digest": model.digest},
            **({"signature": signature} if any(signature.values()) else {}),
        },
        "python_env.yaml": {
            "python": python,
            "build_dependencies": ["pip"],
            "dependencies": ["-r requirements.txt"],
        },
        "conda.yaml": {
            "name": "mlflow-env",
            "channels": ["conda-forge"],
            "dependencies": [f"python={python}", "pip", {"pip": packages}],
        },
    }
    own = {path: [yaml.safe_dump(document).encode()] for path, document in documents.items()}
    own["requirements.txt"] = ["\n".join([*packages, ""]).encode()]
    _refuse("MLflow", [f"a data file is named {path}" for path in own.keys() & model.files.keys()])
    return {**own, **model.files}


LAYOUTS: dict[str, Callable[[Deployed], Files]] = {"triton": _triton, "mlflow": _mlflow}
