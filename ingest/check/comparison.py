"""Holds results against each other, and against the shapes that the IR states."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ingest.check.report import Contradiction, Difference
from ingest.ir import Dim, Expr, Shape, Value, dims
from ingest.ir.dtypes import Array

_HALF_TOLERANCE = 1e-2  # float16 has three digits
_NEGLIGIBLE = 1e-30
_ORDINARY = (-900, 9000)  # masks lie outside: -1000, -10000, -1e9, or the largest float of either sign
_MASK_GAP = 10


def difference(name: str, old: Any, new: Any, tolerance: float) -> Difference:
    """Floats agree within `tolerance` of the original's magnitude, and all else only if equal."""
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        old, new = (np.array([result[key] for key in old]) for result in (old, new))
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        parts = (difference(name, *pair, tolerance) for pair in zip(old, new, strict=True))
        return max(parts, key=lambda part: part.severity, default=Difference(name))
    if old is None and new is None:
        return Difference(name)
    if not isinstance(old, np.ndarray) or _form(old) != _form(new):
        return Difference(name, False, mismatch=f"{_form(new)} instead of {_form(old)}")
    if old.dtype.kind in "OUS":
        same = np.array_equal(old, new)
        return Difference(name, same, mismatch=None if same else "other strings")
    finite = np.isfinite(old) & np.isfinite(new)
    if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
        return Difference(name, False, mismatch="NaN or infinity in other places")
    wide = np.result_type(old.dtype, np.float64)
    a, b = old[finite].astype(wide), new[finite].astype(wide)
    with np.errstate(over="ignore"):
        errors = np.abs(a - b)
        largest = float(errors.max(initial=0))
        relative = float((errors / np.maximum(np.abs(a), _scale(a))).max()) if largest else 0.0
    if old.dtype.kind not in "fc":
        return Difference(name, np.array_equal(old, new), largest, relative)
    allowed = max(tolerance, _HALF_TOLERANCE) if tolerance and old.dtype == np.float16 else tolerance
    return Difference(name, relative <= allowed, largest, relative)


def relative_error(old: Any, new: Any) -> float | None:
    """The norm of the difference over that of `old`, where that is finite and no mask that both have.

    It is infinite if `new` is not finite there, and None if both have only zeros there, or no floats.
    A ValueError says that the two have other shapes.
    """
    olds, news = [*float_arrays(old)], [*float_arrays(new)]
    if [array.shape for array in olds] != [array.shape for array in news]:
        raise ValueError("the shapes differ")
    wrong = whole = 0.0
    for a, b in zip(olds, news, strict=True):
        if not (finite := np.isfinite(a)).all():
            a, b = a[finite], b[finite]
        if not np.isfinite(b).all():
            return math.inf
        a, b = a.astype(np.float64).ravel(), b.ravel()
        if a.min(initial=0) < _ORDINARY[0] or a.max(initial=0) > _ORDINARY[1]:
            is_mask = (np.abs(a) > _scale(a)) & np.isclose(b, a, rtol=_HALF_TOLERANCE)
            a, b = a[~is_mask], b[~is_mask]
        errors = a - b
        # BLAS would add up in another order on each number of threads.
        wrong, whole = wrong + np.einsum("i,i", errors, errors), whole + np.einsum("i,i", a, a)
    return math.sqrt(wrong) / max(math.sqrt(whole), _NEGLIGIBLE) if wrong or whole else None


def float_arrays(result: Any) -> Iterator[Array]:
    """The arrays of floats in a result: a tensor, a sequence, a map or an optional."""
    if isinstance(result, list):
        yield from (array for member in result for array in float_arrays(member))
    elif (array := np.asarray([*result.values()] if isinstance(result, dict) else result)).dtype.kind == "f":
        yield array


def finite_peak(array: Array) -> float:
    """The largest magnitude among the finite elements."""
    peak = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    return peak if math.isfinite(peak) else finite_peak(array[np.isfinite(array)])


def _scale(elements: Array) -> float:
    """The largest magnitude, leaving out each group of huge elements that stands far above all the rest."""
    while True:
        sizes = np.abs(elements)
        top = sizes >= sizes.max() / _MASK_GAP
        is_huge = (elements[top].real < _ORDINARY[0]) | (sizes[top] > _ORDINARY[1])
        if top.all() or not is_huge.all() or sizes[~top].max() > sizes[top].min() / _MASK_GAP:
            return max(float(sizes.max()), _NEGLIGIBLE)
        elements = elements[~top]


def _form(result: Any) -> str:
    if isinstance(result, np.ndarray):
        return f"{result.dtype}{list(result.shape)}"
    if isinstance(result, dict):
        return f"a map of {sorted(result)}"
    return f"a sequence of {len(result)}" if isinstance(result, list) else "nothing"


def contradictions(values: Iterable[Value], found: Mapping[str, tuple[int, ...]]) -> list[Contradiction]:
    """A symbol or an unknown takes its size from the first value that has it as a dim."""
    sizes: dict[Expr, Dim] = {}
    return [
        Contradiction(value.name, str(value.type), found[value.name])
        for value in values
        if value.name in found
        and value.shape is not None
        and not _fits(value.shape, found[value.name], sizes)
    ]


def _fits(stated: Shape, found: tuple[int, ...], sizes: dict[Expr, Dim]) -> bool:
    if len(stated) != len(found):
        return False
    for dim, size in zip(stated, found, strict=True):
        if isinstance(dim, Expr) and dim.kind in ("symbol", "unknown"):
            sizes.setdefault(dim, size)
    try:
        expected = [dims.substitute(dim, sizes) for dim in stated]
    except (ZeroDivisionError, ValueError):
        return False
    return all(isinstance(dim, Expr) or dim == size for dim, size in zip(expected, found, strict=True))
