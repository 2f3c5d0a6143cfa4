"""A back end that writes a model as a Python module, which needs only NumPy to run."""

import builtins

from ingest import codegen
from ingest.codegen.numpy_module.constants import NARROW, WEIGHTS_FILE, dtype_source
from ingest.codegen.numpy_module.functions import Functions
from ingest.codegen.numpy_module.operators import OPERATORS
from ingest.codegen.numpy_module.source import IMPORTS, global_names, kernel_sources
from ingest.errors import Code, IngestError, printable
from ingest.export.rope import Rope
from ingest.ir import DType, Graph, OptionalType, SequenceType, TensorType, Type, Value

__all__ = ["MODULE_FILE", "OPERATORS", "module_files"]

MODULE_FILE = "model.py"

_OWN_NAMES = ["INPUTS", "OUTPUTS", "WEIGHTS", "forward", "run"]
_DOCSTRING = '''\
"""A model as NumPy code, written by onnx-ingest. Call `run`.

The model's steps are in `forward`. The functions that they call follow, and then the constants and `INPUTS`.
A step's comment has the model's name for its result, and the type where it differs from the one above.
"""
'''
_RUN = '''\
def run(*inputs, **named):
    """The model's `OUTPUTS`, as a tuple. Its `INPUTS` go by position or by name."""
    arguments = bind_inputs(INPUTS, inputs, named)
    with np.errstate(all="ignore"):  # infinities and NaN are ordinary values in a model
        return unshared(forward(*arguments), set())
'''


def module_files(graph: Graph) -> dict[str, Rope]:
    """The module and any file of weights, by name. The weights are read only as their chunks are."""
    _require_types(graph, graph)
    graph = codegen.lowered(graph, OPERATORS)
    if unknown := sorted({node.op.op_type for node in graph.walk() if node.op.is_opaque}):  # such as "Linear"
        raise IngestError(Code.UNSUPPORTED, f"ONNX does not define these operators: {', '.join(unknown)}")
    functions = Functions(graph, [*dir(builtins), *global_names(), *_OWN_NAMES])
    inputs = "".join(f"    {_input_source(value, functions)},\n" for value in graph.inputs)
    outputs = "".join(f"    {value.name!a},\n" for value in graph.outputs)
    weights = functions.constants.file.rope
    definitions = {"WEIGHTS": f"map_file({WEIGHTS_FILE!r}, {weights.size})"} if weights.size else {}
    definitions |= functions.constants.definitions
    kernels = {"bind_inputs", "unshared", *functions.kernels, *functions.constants.kernels}
    parts = [
        f"{_DOCSTRING}\n{IMPORTS}",
        _RUN,
        *functions.sources,
        *kernel_sources(kernels),
        "".join(f"{name} = {source}\n" for name, source in definitions.items())
        + f"\nINPUTS = [\n{inputs}]\nOUTPUTS = [\n{outputs}]\n",
    ]
    module = {MODULE_FILE: Rope("\n\n".join(parts).encode())}
    return module | ({WEIGHTS_FILE: weights} if weights.size else {})


def _unwrapped(kind: Type | None) -> tuple[tuple[str, ...], Type | None]:
    """The sequences and optionals around a type, outermost first, and that type."""
    if not isinstance(kind, SequenceType | OptionalType):
        return (), kind
    containers, inner = _unwrapped(kind.element)
    return ("sequence" if isinstance(kind, SequenceType) else "optional", *containers), inner


def _require_types(graph: Graph, main: Graph) -> None:
    """Refuse what NumPy has no arrays for. Integers of under 8 bits can be held only within the module."""
    ports = {*main.inputs, *main.outputs} if graph is main else set()
    for value in graph.values():
        _, kind = _unwrapped(value.type)
        if isinstance(kind, TensorType):
            dtype = kind.dtype if value in ports else NARROW.get(kind.dtype, kind.dtype)
            lacking = None if dtype.is_native or dtype is DType.UNDEFINED else f"dtype {dtype}"
        else:
            lacking = None if kind is None else f"type {kind}"
        if lacking:
            problem = f"NumPy lacks the {lacking}, which the value {value.name!r} has"
            raise IngestError(Code.UNSUPPORTED, printable(problem))
    for node in graph.nodes:
        for subgraph in node.op.subgraphs():
            _require_types(subgraph, main)


def _input_source(value: Value, functions: Functions) -> str:
    containers, kind = _unwrapped(value.type)
    arguments = [ascii(value.name)]
    if isinstance(kind, TensorType):
        shape = tuple(dim if isinstance(dim, int) else str(dim) for dim in kind.dims())
        arguments += [dtype_source(kind.dtype), "None" if kind.shape is None else ascii(shape)]
    if value.default is not None:
        arguments.append(f"default={functions.constants.read(functions.names[value], value.default)}")
    if containers:
        arguments.append(f"containers={containers}")
    return f"Input({', '.join(arguments)})"
