"""What a check feeds to both models."""

from __future__ import annotations

import math
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any, TypeAlias

import numpy as np

from ingest.errors import Code, IngestError
from ingest.ir import DType, Expr, OptionalType, SequenceType, TensorType, Type, Value, dims

Feed: TypeAlias = dict[str, Any]

# The size of the dims that lead an input, and the sizes that its middle and its last dims take in turn.
# Unequal sizes tell dims apart. Many models need equal ones, a multiple of a stride, or a length of audio.
_SETTINGS = (
    (1, (1,), (1,)),
    (2, (5, 7), (3, 6)),
    (3, (64,), (96,)),
    (4, (4,), (4,)),
    (1, (32,), (32,)),
    (2, (48,), (160,)),
    (1, (224,), (224,)),
    (1, (1,), (256,)),
    (2, (2,), (256,)),
    (1, (1,), (512,)),
    (1, (1,), (16000,)),
)
_MOST_ELEMENTS = 1 << 24  # in one input, unless the model or the caller asks for more


def read_feed(path: str | os.PathLike[str]) -> Feed:
    """The arrays of an .npz file, by name."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise IngestError(Code.INVALID_OPTION, f"cannot read {os.fspath(path)} as .npz: {error}") from None


def checked_feed(inputs: Sequence[Value], feed: Mapping[str, Any]) -> Feed:
    needed = {value.name for value in inputs if value.default is None}
    if not needed <= feed.keys() <= {value.name for value in inputs}:
        wanted = ", ".join(value.name + (" (optional)" if value.default else "") for value in inputs)
        message = f"the inputs given are {', '.join(feed) or 'none'}, but the model takes {wanted or 'none'}"
        raise IngestError(Code.INVALID_OPTION, message)
    return dict(feed)


def generated_feeds(inputs: Sequence[Value], pinned: Mapping[str, int], seed: int) -> Iterator[Feed]:
    """Random inputs at one setting of the sizes after another. Inputs with a default keep it."""
    needed = [value for value in inputs if value.default is None]
    shapes = [[*value.type.dims()] for value in needed if value.type]
    symbols = dict.fromkeys(dim.args[0] for shape in shapes for dim in shape if isinstance(dim, Expr))
    leading, last = ({str(shape[axis]) for shape in shapes if shape} for axis in (0, -1))
    if strangers := sorted(pinned.keys() - symbols):
        known = ", ".join(symbols) or "none"
        raise IngestError(
            Code.INVALID_OPTION, f"there is no dim {strangers[0]!r}; the inputs' dims are: {known}"
        )
    rng = np.random.default_rng(seed)
    for index, (lead, middles, lasts) in enumerate(_SETTINGS):
        turns = {False: cycle(middles), True: cycle(lasts)}
        sizes = {name: lead if name in leading else next(turns[name in last]) for name in symbols}
        sizes.update(pinned)
        counts = (dims.evaluate(dims.product(shape), sizes) for shape in shapes)
        is_small = all(dims.at_most(count, _MOST_ELEMENTS) for count in counts)
        if not index or symbols.keys() <= pinned.keys() or is_small:
            try:
                yield {value.name: _random(value.name, value.type, sizes, rng) for value in needed}
            except (MemoryError, ValueError):  # the latter if the size is past what NumPy can count
                raise IngestError(Code.CANNOT_CHECK, "the inputs are too large to generate") from None


def _random(name: str, kind: Type | None, sizes: Mapping[str, int], rng: np.random.Generator) -> Any:
    if isinstance(kind, OptionalType):
        return _random(name, kind.element, sizes, rng)
    if isinstance(kind, SequenceType):
        return [_random(name, kind.element, sizes, rng) for _ in range(2)]
    sized = kind and kind.map_dims(lambda dim: dims.evaluate(dim, sizes))
    if (
        not isinstance(sized, TensorType)
        or not sized.dtype.is_native
        or (shape := sized.static_shape) is None
    ):
        raise IngestError(Code.CANNOT_CHECK, f"cannot make up the input {name!r} of type {kind}: give inputs")
    # A lone number is often a rate, a length or a scale, and 0 and 1 are valid as any index or mask.
    is_lone = math.prod(shape) == 1
    if sized.dtype.is_float:
        return np.asarray(rng.uniform(0.5 if is_lone else -1, 1, shape), sized.dtype.numpy)
    bits = np.asarray(rng.integers(is_lone and sized.dtype is not DType.BOOL, 2, shape))
    return (bits.astype(str) if sized.dtype is DType.STRING else bits).astype(sized.dtype.numpy)
