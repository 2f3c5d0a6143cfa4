"""The whole cost of a graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from ingest.cost.arithmetic import MacCounter
from ingest.cost.memory import PeakFinder
from ingest.cost.parameters import distinct_parameters, weights_of
from ingest.cost.sizes import at_sizes, dim_names
from ingest.ir import Dim, Graph, dims
from ingest.plain import Plain

_TYPICAL_SIZE = 128  # for a dim that is not given, only to put formulas in order


class OperatorCost(msgspec.Struct):
    """What all the nodes of one operator cost. A weight goes to the first operator that reads it."""

    operator: str
    macs: Dim = 0
    parameters: int = 0
    weight_bytes: int = 0


class Gap(msgspec.Struct):
    """Nodes that `macs` leaves out, or for which there is no `peak_bytes`."""

    figure: str
    operator: str
    nodes: int
    reason: str


class Cost(Plain, msgspec.Struct):
    """What one run of a model costs. A figure is an int if the given dims decide it, and else a formula."""

    parameters: int
    weight_bytes: int
    macs: Dim | None
    """The multiply-accumulates of all that is not in `gaps`; None if that leaves none."""
    peak_bytes: Dim | None
    """The most that inputs and activations take at once; None if it cannot be told."""
    operators: list[OperatorCost]
    """The dearest first."""
    gaps: list[Gap]
    open_dims: list[str]
    """The inputs' dims that were given no size."""

    @property
    def uncounted(self) -> list[str]:
        """The operators that are left out of a figure."""
        return sorted({gap.operator for gap in self.gaps})

    def as_json(self) -> dict[str, Any]:
        """Plain data, with formulas as Python expressions."""
        return {**msgspec.to_builtins(self, enc_hook=str), "uncounted": self.uncounted}


def cost_of(graph: Graph, given: Mapping[str, int] | None = None) -> Cost:
    sized, counter, finder = at_sizes(graph, given or {}), MacCounter(), PeakFinder()
    rows = {name: OperatorCost(name, macs) for name, macs in counter.count(sized).items()}
    macs = dims.total(row.macs for row in rows.values())
    weights = weights_of([graph]).values()
    for weight, parameters in zip(weights, distinct_parameters(weights), strict=True):
        row = rows.setdefault(weight.operator, OperatorCost(weight.operator))
        row.parameters += parameters
        row.weight_bytes += weight.nbytes

    def price(row: OperatorCost) -> tuple[Dim, int]:
        try:
            return dims.evaluate(row.macs, dict.fromkeys(dim_names(graph), _TYPICAL_SIZE)), row.weight_bytes
        except (ZeroDivisionError, ValueError):
            return 1, row.weight_bytes

    return Cost(
        parameters=sum(row.parameters for row in rows.values()),
        weight_bytes=sum(row.weight_bytes for row in rows.values()),
        macs=None if counter.gaps and macs == 0 else macs,
        peak_bytes=finder.peak(sized),
        operators=sorted(rows.values(), key=price, reverse=True),
        open_dims=dim_names(sized),
        gaps=[
            Gap(figure, operator, count, reason)
            for figure, found in (("macs", counter.gaps), ("peak_bytes", finder.gaps))
            for (operator, reason), count in sorted(found.items())
        ],
    )
