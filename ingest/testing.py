"""ONNX's node cases as IR graphs, for the tests of a back end."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx

from ingest.codegen import Supported, unsupported
from ingest.ir import DType, Graph, TensorType, Type, Value
from ingest.ir.encode import encode
from ingest.options import Options
from ingest.phases import parse

__all__ = ["Case", "cases"]


class Case(msgspec.Struct, frozen=True):
    """A tensor is an array, a sequence is a list, and an empty optional is None."""

    name: str
    graph: Graph
    inputs: list[Any]
    """In the order of `graph.inputs`."""
    outputs: list[Any]
    rtol: float
    atol: float

    @property
    def is_random(self) -> bool:
        """Whether only the dtypes and shapes of the outputs can be expected."""
        return any(
            node.op.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
            or (node.op.op_type == "Dropout" and node.parameters["training_mode"])
            for node in self.graph.walk()
        )

    def check(self, outputs: Sequence[Any]) -> None:
        """Raise AssertionError unless these are the expected outputs, in dtype, shape and value."""
        self._compare(list(outputs), self.outputs, f"{self.name}: outputs")

    def _compare(self, found: Any, expected: Any, where: str) -> None:
        if expected is None or isinstance(expected, list):
            sizes = [len(one) if isinstance(one, list | tuple) else repr(one) for one in (found, expected)]
            np.testing.assert_equal(sizes[0], sizes[1], err_msg=f"the length of {where}")
            for index, pair in enumerate(zip(found or (), expected or (), strict=True)):
                self._compare(pair[0], pair[1], f"{where}[{index}]")
            return
        found, dtype = np.asarray(found), DType.of(expected.dtype)
        kinds = (str(TensorType(DType.of(one.dtype), one.shape)) for one in (found, expected))
        np.testing.assert_equal(next(kinds), next(kinds), err_msg=f"the type of {where}")
        if self.is_random:
            return
        if dtype.is_float or expected.dtype.kind == "c":
            # One step of a coarse float is more than the usual tolerance.
            rtol = max(self.rtol, 2**-6) if dtype is DType.BFLOAT16 else self.rtol
            wide = np.float64 if dtype.is_float else np.complex128
            np.testing.assert_allclose(
                found.astype(wide), expected.astype(wide), rtol, self.atol, True, where
            )
        else:
            np.testing.assert_equal(found.tolist(), expected.tolist(), err_msg=where)

    def write(self, folder: str | os.PathLike[str]) -> Path:
        """Write the case to a folder of its name within `folder`, and give that."""
        home = Path(folder, self.name)
        home.mkdir(parents=True, exist_ok=True)
        document = encode(self.graph)
        (home / "graph.json").write_bytes(document.bound())
        for data in document.tensors.values():
            _save(data.numpy(), home, data.digest)
        index = {
            "inputs": _save(self.inputs, home, "input"),
            "outputs": _save(self.outputs, home, "output"),
            "rtol": self.rtol,
            "atol": self.atol,
            "random": self.is_random,
        }
        (home / "case.json").write_bytes(msgspec.json.encode(index))
        return home

    def __repr__(self) -> str:
        return f"<case {self.name}>"


def cases(
    operators: Supported | None = None,
    *,
    dtypes: Iterable[DType] | None = None,
    static_parameters: bool = False,
    options: Options | None = None,
) -> list[Case]:
    """The cases whose graphs have only these operators and dtypes, by name.

    With `static_parameters`, inputs that only configure an operator, such as axes or pads, are constants.
    """
    operators = operators if operators is None or isinstance(operators, str) else list(operators)
    allowed = set(DType if dtypes is None else dtypes)
    found = []
    for source in _sources():
        inputs, outputs = ([*map(_plain, values)] for values in source.data_sets[0])
        graph = parse(source.model.SerializeToString(), options)
        feed = {value.name: given for value, given in zip(graph.inputs, inputs, strict=True)}
        if static_parameters and (fixed := [value.name for value in graph.inputs if _configures(value)]):
            graph = parse(_with_constants(source.model, {name: feed.pop(name) for name in fixed}), options)
        fits = operators is None or (graph.nodes and not unsupported(graph, operators))
        if fits and _dtypes(graph) <= allowed:
            found.append(Case(source.name, graph, [*feed.values()], outputs, source.rtol, source.atol))
    return found


@cache
def _sources() -> list[Any]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return sorted(collect_testcases(None), key=lambda case: case.name)


def _plain(given: Any) -> Any:
    """A copy, since a back end may write to its inputs."""
    if isinstance(given, list):
        return [*map(_plain, given)]
    if isinstance(given, onnx.TensorProto):
        given = onnx.numpy_helper.to_array(given)
    return None if given is None else np.array(given)


def _configures(value: Value) -> bool:
    uses = sum(parameter is value for node in value.users for parameter in node.parameters.values())
    return 0 < uses == sum(value.users.values())


def _with_constants(model: onnx.ModelProto, constants: dict[str, Any]) -> bytes:
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    del copy.graph.input[:]
    copy.graph.input.extend(entry for entry in model.graph.input if entry.name not in constants)
    copy.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in constants.items())
    return copy.SerializeToString()


def _dtypes(graph: Graph) -> set[DType]:
    def element(kind: Type | None) -> DType:
        if kind is None or isinstance(kind, TensorType):
            return kind.dtype if kind else DType.UNDEFINED
        return element(getattr(kind, "element", None))

    graphs = [graph, *(inner for node in graph.walk() for inner in node.op.subgraphs())]
    return {element(value.type) for one in graphs for value in one.values()} - {DType.UNDEFINED}


def _save(given: Any, folder: Path, stem: str) -> Any:
    """The name of the file, or a list of names for a list. No file needs pickle."""
    if isinstance(given, list):
        return [_save(item, folder, f"{stem}_{index}") for index, item in enumerate(given)]
    if given is None:
        return None
    dtype = DType.of(given.dtype)
    if dtype is DType.STRING:
        given = given.astype(np.str_)
    np.save(
        folder / f"{stem}.npy",
        np.asarray(given if dtype.is_native else given.view(f"u{given.itemsize}"), order="C"),
    )
    return f"{stem}.npy"
