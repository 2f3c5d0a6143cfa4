"""One ONNX file in onnxruntime, as it is or with its inner values laid open."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from ingest.check.inputs import Feed
from ingest.ir.names import Names
from ingest.runtime import DATA_FOLDER, FATAL_ONLY, import_onnxruntime
from ingest.wire.proto import text

Results: TypeAlias = dict[str, Any]
"""Values by name."""

_SEEDS: dict[str, float] = {"Dropout": 1} | dict.fromkeys(
    ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    1.0,
)


class RuntimeRefusal(Exception):
    """onnxruntime cannot load a model, or cannot run it on some inputs."""


class CpuSession:
    """An onnxruntime session on the CPU, whose failures are all `RuntimeRefusal`."""

    def __init__(
        self, model: onnx.ModelProto, folder: Path, optimised: bool = False, *, full_accuracy: bool = False
    ) -> None:
        runtime = import_onnxruntime()
        options = runtime.SessionOptions()
        if not optimised:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = FATAL_ONLY
        options.add_session_config_entry(DATA_FOLDER, str(folder))
        if full_accuracy:
            options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        self._names = [output.name for output in model.graph.output]
        try:
            self._session = runtime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # its errors share no base class
            raise RuntimeRefusal(str(error).strip()) from None

    def run(self, feed: Feed) -> dict[str, Any]:
        try:
            return dict(zip(self._names, self._session.run(self._names, feed), strict=True))
        except Exception as error:
            raise RuntimeRefusal(str(error).strip()) from None


class FileRunner:
    """One ONNX file, which it runs for its outputs, its inner values or their shapes.

    Random nodes get a seed, and each run a new session if there are any, so that runs can be compared. With
    `full_accuracy`, a product with quantised weights does not round its other factor, as a MatMulNBits may.
    """

    def __init__(self, path: Path, *, full_accuracy: bool = False) -> None:
        self._folder = path.parent
        self._model = onnx.load(path, "protobuf", load_external_data=False)
        bodies: list[Any] = [self._model.graph, *self._model.functions]
        nodes = [node for body in bodies for node in _walk(body.node)]
        for attribute in (one for node in nodes if node.op_type == "MatMulNBits" for one in node.attribute):
            if full_accuracy and attribute.name == "accuracy_level":
                attribute.i = 0
        self._session = partial(CpuSession, folder=self._folder, full_accuracy=full_accuracy)
        random = [node for node in nodes if node.op_type in _SEEDS]
        for node in random:
            if all(attribute.name != "seed" for attribute in node.attribute):
                node.attribute.append(onnx.helper.make_attribute("seed", _SEEDS[node.op_type]))
        self._is_random = bool(random)
        self._optimised = False
        self._sessions: dict[tuple[str, ...], CpuSession] = {}

    @cached_property
    def names(self) -> set[str]:
        """The constants and the nodes' outputs of the main graph."""
        graph = self._model.graph
        made = {name for node in graph.node for name in node.output if name}
        return made | {tensor.name for tensor in graph.initializer}

    @property
    def dim_names(self) -> dict[str, list[str]]:
        """What each input's dims are called; "" where the name is only a way to say "any size"."""
        return {text(info.name): _dim_names(info.type) for info in self._model.graph.input}

    def start(self, optimised: bool) -> None:
        """Free the sessions so far, and have the next ones with or without onnxruntime's optimiser."""
        self._sessions.clear()
        self._optimised = optimised

    def expose(self, names: Iterable[str]) -> None:
        """From now on, give these values as the outputs."""
        self._model = self._exposing(names)
        self._sessions.clear()

    def load(self) -> CpuSession:
        if () not in self._sessions:
            self._sessions[()] = self._session(self._model, optimised=self._optimised)
        return self._sessions[()]

    def outputs(self, feed: Feed) -> dict[str, Any]:
        return self._run((), self.load(), feed)

    def values(self, names: Sequence[str], feed: Feed) -> dict[str, Any]:
        return self._session(self._exposing(names)).run(feed)

    def shapes(self, names: tuple[str, ...], feed: Feed) -> dict[str, tuple[int, ...]]:
        """The shapes of these tensors, for which none of them need stay in memory."""
        if not names:
            return {}
        if names not in self._sessions:
            free = Names([*self.names, *(value.name for value in self._model.graph.input)])
            measures = [onnx.helper.make_node("Shape", [name], [free.claim("shape")]) for name in names]
            probe = self._exposing(node.output[0] for node in measures)
            probe.graph.node.extend(measures)
            self._sessions[names] = self._session(probe)
        found = self._run(names, self._sessions[names], feed).values()
        return {name: tuple(shape.tolist()) for name, shape in zip(names, found, strict=True)}

    def _run(self, key: tuple[str, ...], session: CpuSession, feed: Feed) -> dict[str, Any]:
        if self._is_random:  # a run moves the generators on
            del self._sessions[key]
        return session.run(feed)

    def _exposing(self, names: Iterable[str]) -> onnx.ModelProto:
        """The model with these outputs, and without the shapes that it declares."""
        probe = onnx.ModelProto()
        probe.CopyFrom(self._model)
        del probe.graph.value_info[:], probe.graph.output[:]
        probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        return probe


def _dim_names(kind: onnx.TypeProto) -> list[str]:
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, field).elem_type
    names = (text(dim.dim_param) for dim in kind.tensor_type.shape.dim)
    return [name if any(map(str.isalpha, name)) and name != "None" else "" for name in names]


def _walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _walk(graph.node)
