"""A traced function's inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ingest.errors import Code
from ingest.ir import Dim, DType, Expr, Graph, ModelInfo, TensorData, TensorType, Type, Value, dims
from ingest.ir.names import Names, identifier
from ingest.ops.base import InvalidNode
from ingest.options import Options
from ingest.phases import check_options
from ingest.phases.builder import Builder
from ingest.phases.input_dims import InputDims
from ingest.phases.parsing import last_passes
from ingest.phases.passes import active_passes
from ingest.phases.type_completion import state_types
from ingest.tracing.blame import blame, misfit
from ingest.tracing.traced import Traced, as_dtype
from ingest.tracing.tracer import WHILE_TRACING, Tracer

InputType: TypeAlias = Type | tuple[DType | DTypeLike, Sequence[object] | None]


def trace(
    function: Callable[..., Any],
    inputs: Mapping[str, InputType] | None = None,
    weights: Mapping[str, ArrayLike | TensorData] | None = None,
    *,
    options: Options | None = None,
) -> Graph:
    """The graph of what `function` does with its inputs.

    `inputs` and `weights` go to the parameters of those names. An input is a dtype and a shape, whose strings
    are symbolic dims, or a type of the IR. The function returns a value, a tuple, or a dict by output name.
    """
    inputs, weights, options = inputs or {}, weights or {}, options or Options()
    check_options(options)
    if both := sorted(inputs.keys() & weights.keys()):
        raise blame(f"{both[0]!r} is both an input and a weight", Code.INVALID_OPTION)
    if problem := misfit(function, **inputs, **weights):
        raise blame(f"the inputs and weights do not fit the function: {problem}", Code.INVALID_OPTION)
    values, symbols = _input_values(inputs, options)
    builder = Builder(WHILE_TRACING, options.limits, taken_names=[*inputs, *weights], taken_symbols=symbols)
    tracer = Tracer(builder, active_passes(options))
    try:
        with tracer:
            arrays = {name: tracer.weight(name, given) for name, given in weights.items()}
            results = _named(
                function(**{v.name: Traced(v, builder) for v in values}, **arrays), builder.names
            )
            found = dict(zip(results, tracer.values([*results.values()]), strict=True))
    except InvalidNode as error:
        raise blame(error, Code.INVALID_GRAPH) from None
    for name, value in found.items():
        if (name in inputs or name in weights) and value.name != name:
            raise blame(f"the output {name!r} has the name of an input or a weight", Code.INVALID_GRAPH)
    builder.names.taken.update(found)
    made_up = {value for node in builder.nodes for value in (*node.inputs, *node.outputs)}
    for value in sorted((v for v in made_up if found.get(v.name, v) is not v), key=lambda v: v.name):
        value.name = builder.names.claim(value.name)
    outputs = [builder.as_output(value, name, found) for name, value in found.items()]
    graph = builder.graph(getattr(function, "__name__", ""), values, outputs)
    editing = tracer.finish(graph, builder)
    state_types(graph, InputDims((value.type for value in values), {}), editing)
    graph.passes = dict(graph.passes)
    graph.info = ModelInfo(producer_name="ingest.trace", opsets=tracer.opsets)
    graph = last_passes(graph, graph.passes, options)
    graph.note_nodes()
    return graph


def _input_values(inputs: Mapping[str, InputType], options: Options) -> tuple[list[Value], frozenset[str]]:
    """The inputs, and the names of their dims."""
    kinds = {name: _as_type(name, given) for name, given in inputs.items()}
    written: list[Any] = [dim for kind in kinds.values() for dim in kind.dims()]
    names = Names(str(dim) for dim in written if isinstance(dim, str | Expr))

    def input_value(name: str, kind: Type) -> Value:
        axes = iter(range(len(written)))

        def read_dim(given: Any) -> Dim:
            axis = next(axes)
            if given is None:
                given = names.claim(f"{identifier(name)}_dim{axis}")
            if given and (isinstance(given, str) or getattr(given, "kind", None) == "symbol"):
                return options.dims.get(str(given), dims.symbol(str(given)))
            if not isinstance(given, int | np.integer) or given < 0:
                raise blame(f"a dim of {name!r} is {given!r}: give a size or a name", Code.INVALID_OPTION)
            return int(given)

        return Value(name, kind.map_dims(read_dim))

    values = [input_value(name, kind) for name, kind in kinds.items()]
    return values, frozenset(names.taken)


def _as_type(name: str, given: Any) -> Type:
    match given:
        case TensorType(dtype, shape) | (dtype, ([*_] | None) as shape):
            return TensorType(as_dtype(dtype), None if shape is None else tuple(shape))
        case Type():
            return given
    example = "('float32', ['batch', 3])"
    raise blame(f"the input {name!r} needs a dtype and a shape, such as {example}", Code.INVALID_OPTION)


def _named(results: Any, names: Names) -> Mapping[str, Any]:
    if hasattr(results, "_asdict"):
        results = results._asdict()
    if isinstance(results, Mapping):
        if not all(name and isinstance(name, str) for name in results):
            raise InvalidNode("the names of the outputs must be text")
        return results
    if isinstance(results, tuple | list):
        return {names.claim(f"output_{index}"): result for index, result in enumerate(results)}
    return {names.claim("output"): results}
