"""The built-in rewrites that write an operator out in simpler ones, for a target that lacks it.

An expansion is called as a user's rewrite is, except that its constant inputs are traced too. It holds at
every size, 0 and 1 included. It returns None for a form that it does not cover: ONNX's function body is
then used, if there is one. It raises `Inexpressible` if it has no exact form.

An operator may have several, and two operators may be written out as each other. The lowering takes the
one that gives the fewest nodes in its target, and of equal ones the first.
"""

from collections import defaultdict

from ingest.expansions import (
    activations,
    arithmetic,
    attention,
    bits,
    contrib_attention,
    control,
    convolution,
    cumulative,
    detection,
    einsum,
    experts,
    functions,
    generators,
    gguf,
    grouped_attention,
    indexing,
    integer_products,
    logic,
    losses,
    ml,
    normalization,
    packed_weights,
    packing,
    pooling,
    products,
    qlinear,
    quantization,
    recurrent,
    reduction,
    reshaping,
    resize,
    sampling,
    scattering,
    signal,
    slicing,
    transformers,
)
from ingest.ops import Op
from ingest.tracing.replacements import Rewrite

__all__ = ["expansions_of"]

_FAMILIES = (
    activations,
    arithmetic,
    attention,
    bits,
    contrib_attention,
    control,
    convolution,
    cumulative,
    detection,
    einsum,
    experts,
    functions,
    generators,
    gguf,
    grouped_attention,
    indexing,
    integer_products,
    logic,
    losses,
    ml,
    normalization,
    packed_weights,
    packing,
    pooling,
    products,
    qlinear,
    quantization,
    recurrent,
    reduction,
    reshaping,
    resize,
    sampling,
    scattering,
    signal,
    slicing,
    transformers,
)


def _merged() -> dict[type, list[Rewrite]]:
    merged = defaultdict[type, list[Rewrite]](list)
    for family in _FAMILIES:
        for cls, entry in family.TABLE.items():
            merged[cls] += entry if isinstance(entry, tuple) else [entry]
    return dict(merged)


_TABLE = _merged()


def expansions_of(cls: type[Op]) -> list[Rewrite]:
    """Those of the operator's class, or else of its nearest base class that has some."""
    return next((_TABLE[base] for base in cls.__mro__ if base in _TABLE), [])
