"""What a check feeds to both models."""

from __future__ import annotations

import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, cycle
from typing import IO, Any, TypeAlias, cast

import numpy as np

from ingest.check.decoders import CacheRules
from ingest.check.layers import layer_sizes, table_rows
from ingest.errors import Code, IngestError
from ingest.ir import Dim, DType, Expr, Graph, OptionalType, SequenceType, TensorType, Type, Value, dims
from ingest.ir.dtypes import Array
from ingest.ir.names import identifier

Feed: TypeAlias = dict[str, Any]
Setting: TypeAlias = tuple[tuple[int, ...], ...]

# The sizes that the first, the middle and the last dims of the inputs take in turn. Unequal sizes tell dims
# apart. Many models need equal ones, one new token at a time, a multiple of a stride, or a length of audio.
SETTINGS: Sequence[Setting] = (
    ((1,), (1,), (1,)),
    ((2, 4, 9), (5, 7, 11), (3, 6, 8)),
    ((3,), (64,), (96,)),
    ((4,), (4,), (4,)),
    ((2,), (5,), (1,)),
    ((1,), (32,), (32,)),
    ((2,), (48,), (160,)),
    ((1,), (224,), (224,)),
    ((1,), (1,), (256,)),
    ((2,), (2,), (256,)),
    ((1,), (1,), (512,)),
    ((1,), (1,), (16000,)),
)
GENERATED_RUNS = 3
_MEMBERS = 2  # of a sequence
_MOST_ELEMENTS = 1 << 24  # in one input, unless the model or the caller asks for more


def read_feed(file: str | os.PathLike[str] | IO[bytes], label: str = "") -> Feed:
    """The arrays of an .npz file, by name. A message calls the file by its `label`, or else by its path."""
    try:
        with np.lib.npyio.NpzFile(cast("IO[bytes]", file)) as archive:  # it takes a path too
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise IngestError(Code.INVALID_OPTION, f"cannot read {label or file} as .npz: {error}") from None


def checked_feed(inputs: Sequence[Value], feed: Mapping[str, Any]) -> Feed:
    needed = {value.name for value in inputs if value.default is None}
    if not needed <= feed.keys() <= {value.name for value in inputs}:
        wanted = ", ".join(value.name + (" (optional)" if value.default else "") for value in inputs)
        message = f"the inputs given are {', '.join(feed) or 'none'}, but the model takes {wanted or 'none'}"
        raise IngestError(Code.INVALID_OPTION, message)
    for value in inputs:
        if isinstance(array := feed.get(value.name), np.ndarray) and not _fits(array, value):
            given = f"{array.dtype}{list(array.shape)}"
            problem = f"{value.name!r} is {value.type}, but is given {given}"
            raise IngestError(Code.CANNOT_CHECK, f"the model does not run on these inputs: {problem}")
    return dict(feed)


def _fits(array: Array, value: Value) -> bool:
    is_text = array.dtype.kind in "OUST"
    if value.dtype.is_native and not (
        is_text if value.dtype is DType.STRING else array.dtype == value.dtype.numpy
    ):
        return False
    # onnxruntime takes a vector of one element for a scalar.
    is_free = value.shape is None or value.proven or (not value.shape and array.size == 1)
    shape = array.shape if is_free else value.shape or ()
    return len(shape) == array.ndim and not any(map(dims.differ, shape, array.shape))


class FeedMaker:
    """Makes random inputs at one setting of the sizes after another. Inputs with a default keep it.

    `dim_names` has what the original calls each input's dims, and "" for those that it gives no name. The IR
    is on trial, so it is not believed where it says that two of the latter are equal.
    """

    def __init__(self, graph: Graph, dim_names: Mapping[str, Sequence[str]], seed: int) -> None:
        self.rules = CacheRules(graph)
        self._sizes = layer_sizes(graph) | self.rules.sizes
        self._rows = table_rows(graph)
        self._rng = np.random.default_rng(seed)
        self._seen: set[Dim] = set()
        self._per_member: set[str] = set()
        self._types = {
            value.name: self._told_apart(value, dim_names.get(value.name, ()))
            for value in graph.inputs
            if value.default is None
        }
        self._shapes = [[*kind.dims()] for kind in self._types.values() if kind]

    def _told_apart(self, value: Value, names: Sequence[str]) -> Type | None:
        axes = count()

        def own(dim: Dim) -> Dim:
            name = names[axis] if (axis := next(axes)) < len(names) else ""
            if isinstance(dim, int):
                return dim
            is_shared, is_member = dim in self._seen, not isinstance(value.type, TensorType)
            self._seen.add(dim)
            if name:
                return dim if dims.is_resolved(dim) else dims.symbol(name)
            if is_member:
                self._per_member.add(f"{identifier(value.name)}_dim{axis}")
            return dims.symbol(f"{identifier(value.name)}_dim{axis}") if is_shared or is_member else dim

        return value.type and value.type.map_dims(own)

    def feeds(self, pinned: Mapping[str, int], settings: Sequence[Setting] = SETTINGS) -> Iterator[Feed]:
        symbolic = [dim for shape in self._shapes for dim in shape if isinstance(dim, Expr)]
        symbols = dict.fromkeys(name for dim in symbolic for _, name in sorted(dim.leaves))
        if strangers := sorted(pinned.keys() - symbols):
            known = ", ".join(symbols) or "none"
            raise IngestError(
                Code.INVALID_OPTION, f"there is no dim {strangers[0]!r}; the inputs' dims are: {known}"
            )
        self._per_member -= pinned.keys()
        first, last = ({str(shape[axis]) for shape in self._shapes if shape} for axis in (0, -1))
        for index, setting in enumerate(settings):
            turns = [*map(cycle, setting)]
            sizes = {name: next(turns[0 if name in first else 2 if name in last else 1]) for name in symbols}
            sizes.update(pinned)
            decided = {name: dims.evaluate(dim, sizes) for name, dim in self._sizes.items()}
            sizes |= {name: size for name, size in decided.items() if isinstance(size, int)} | dict(pinned)
            counts = (dims.evaluate(dims.product(shape), sizes) for shape in self._shapes)
            is_small = all(dims.at_most(elements, _MOST_ELEMENTS) for elements in counts)
            if setting is SETTINGS[0] or symbols.keys() <= pinned.keys() or is_small:
                try:
                    yield {name: self._random(name, kind, sizes, index) for name, kind in self._types.items()}
                except (MemoryError, ValueError):  # the latter if the size is past what NumPy can count
                    raise IngestError(Code.CANNOT_CHECK, "the inputs are too large to generate") from None

    def _random(self, name: str, kind: Type | None, sizes: dict[str, int], turn: int) -> Any:
        if isinstance(kind, OptionalType):
            return self._random(name, kind.element, sizes, turn)
        if isinstance(kind, SequenceType):
            steps = range(_MEMBERS) if turn % 2 else [0] * _MEMBERS
            members = (sizes | {dim: sizes[dim] + step for dim in self._per_member} for step in steps)
            return [self._random(name, kind.element, member, turn) for member in members]
        sized = kind and kind.map_dims(lambda dim: dims.maximum(dims.evaluate(dim, sizes), 0))
        if (
            not isinstance(sized, TensorType)
            or not sized.dtype.is_native
            or (shape := sized.static_shape) is None
        ):
            problem = f"cannot make up the input {name!r} of type {kind}: give inputs"
            raise IngestError(Code.CANNOT_CHECK, problem)
        if name in self.rules.fills:
            return np.full(shape, dims.evaluate(self.rules.fills[name], sizes), sized.dtype.numpy)
        # A lone number is often a rate, a length or a scale, and 0 and 1 are valid as any index or mask.
        is_lone = math.prod(shape) == 1
        if sized.dtype.is_float:
            return np.asarray(self._rng.uniform(0.5 if is_lone else -1, 1, shape), sized.dtype.numpy)
        if is_lone and sized.dtype is DType.BOOL and sum(map(_is_switch, self._types.values())) == 1:
            return np.full(shape, bool(turn % 2))  # so that both branches are taken
        if name in self._rows and not is_lone:
            return np.asarray(self._rng.integers(0, self._rows[name], shape), sized.dtype.numpy)
        bits = np.asarray(self._rng.integers(is_lone and sized.dtype is not DType.BOOL, 2, shape))
        return (bits.astype(str) if sized.dtype is DType.STRING else bits).astype(sized.dtype.numpy)


def _is_switch(kind: Type | None) -> bool:
    return kind in (TensorType(DType.BOOL, ()), TensorType(DType.BOOL, (1,)))
