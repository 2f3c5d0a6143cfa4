"""Partial evaluation of single nodes, within a budget that is checked before anything is computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ingest.ir import OMITTED, DType, MemoryData, TensorData, TensorType, Value
from ingest.ir.data import INLINE_BYTES
from ingest.ir.operator import formal_inputs
from ingest.ops.base import Op
from ingest.ops.movement import Movement
from ingest.ops.reshaping import Transpose
from ingest.ops.slicing import Concat
from ingest.phases.budget import Budget
from ingest.phases.inference import Inferred
from ingest.phases.origins import with_origins

MOST_INPUT_BYTES = 4 << 20
MOST_GROWTH_BYTES = 64 << 10
"""A result may be this large, or as large as its inputs together."""

IsFreed: TypeAlias = Callable[[Value], bool]
"""Whether folding leaves a weight with no user. That is known only once the whole graph is built."""


class ConstantFolder:
    """Computes the outputs of the nodes whose inputs are known."""

    def __init__(self, passes: frozenset[str], budget: Budget) -> None:
        self._passes = passes
        self._budget = budget
        self._computed: set[TensorData] = set()
        """The large results that come from no stored weight, such as masks and position tables."""
        self.from_shapes: set[TensorData | None] = set()
        """The small results that the source computes from a shape at run time."""

    def fold(
        self, op: Op, inputs: Sequence[Value], outputs: list[Inferred], is_freed: IsFreed = lambda _: False
    ) -> tuple[str, list[TensorData]] | None:
        """The pass that can compute the outputs now, and their contents."""
        folded = self._fold(op, inputs, outputs, is_freed)
        if folded and (folded[0] == "fold-shapes" or any(v.data in self.from_shapes for v in inputs)):
            self.from_shapes.update(data for data in folded[1] if data.nbytes <= INLINE_BYTES)
        return folded

    def _fold(
        self, op: Op, inputs: Sequence[Value], outputs: list[Inferred], is_freed: IsFreed
    ) -> tuple[str, list[TensorData]] | None:
        if not op.pure or not outputs:
            return None
        is_constant = bool(inputs)
        for value in inputs:
            if (value.data is None and value is not OMITTED) or value.is_unread:
                is_constant = False
                break
        if outputs[0].contents is not None:
            name = "fold" if is_constant else "fold-shapes"
            known: list[TensorData] = [output.contents for output in outputs if output.contents]
            if name in self._passes and len(known) == len(outputs):
                return name, with_origins(op, inputs, known)
        return self._evaluate(op, inputs, outputs, is_freed) if is_constant else None

    def _evaluate(
        self, op: Op, inputs: Sequence[Value], outputs: list[Inferred], is_freed: IsFreed
    ) -> tuple[str, list[TensorData]] | None:
        results = []
        for output in outputs:
            if not isinstance(output.type, TensorType) or (shape := output.type.static_shape) is None:
                return None
            results.append((output.type.dtype, shape))
        given = [value.data for value in inputs if value.data is not None]
        weights = [
            v for v in inputs if v.data and v.data.nbytes > INLINE_BYTES and v.data.base not in self._computed
        ]
        # An empty result can be as costly to work out as its other dims are long.
        written = [math.prod(filter(None, shape)) * dtype.bits // 8 for dtype, shape in results]
        is_tied = isinstance(op, Transpose) and bool(inputs[0].users)
        if (is_tied or sum(written) > MOST_GROWTH_BYTES) and not all(map(is_freed, weights)):
            return None  # the model would hold the weight twice
        if op.views_input and "fold" in self._passes and math.prod(results[0][1]) == given[0].size:
            return "fold", [given[0].reshaped(results[0][1])]
        if type(op).fold is Op.fold or not all(
            map(is_plain, [d.dtype for d in given] + [r[0] for r in results])
        ):
            return None
        if weights and not only_moves(op):
            return None  # stored weights stay bit for bit
        read = [data.nbytes for data in given]
        name = "fold" if max(read + written) <= INLINE_BYTES else "fold-large"
        cost = sum(size for size in written if size > INLINE_BYTES)
        affordable = sum(read) <= MOST_INPUT_BYTES and cost <= min(
            max(MOST_GROWTH_BYTES, sum(read)), self._budget.folded
        )
        if name not in self._passes or not affordable or (computed := compute(op, inputs, results)) is None:
            return None
        self._budget.folded -= cost
        computed = with_origins(op, inputs, computed)
        if cost and not weights:
            self._computed.update(computed)
        return name, computed


def only_moves(op: Op) -> bool:
    return isinstance(op, Movement | Concat) and getattr(op, "reduction", "none") == "none"


def is_plain(dtype: DType) -> bool:
    return dtype.is_native and dtype is not DType.STRING


def compute(
    op: Op, inputs: Sequence[Value], results: list[tuple[DType, tuple[int, ...]]]
) -> list[TensorData] | None:
    omitted = sum(not formal.variadic for formal in formal_inputs(type(op))) - len(inputs)
    with np.errstate(all="ignore"):
        found = op.fold(*(None if value is OMITTED else value.numpy() for value in inputs), *[None] * omitted)
        if found is None:
            return None
        arrays = found if isinstance(found, tuple | list) else [found]
        computed: list[TensorData] = [
            MemoryData.of(np.asarray(array).astype(dtype.numpy, copy=False))
            for array, (dtype, _) in zip(arrays, results, strict=False)
        ]
    return computed if [(data.dtype, data.shape) for data in computed] == results else None
