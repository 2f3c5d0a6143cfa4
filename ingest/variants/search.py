"""Finds the nodes to keep at a higher precision, so that a variant meets its bound.

What some units cost is the error with only those converted. To find the costliest without a run for each, the
costliest group is halved until it is one unit. That then goes up one step.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Mapping
from itertools import count

from ingest.variants.plan import Choice, Treatment, Unit

_MOST_SPLITS = 48  # after that, groups go up whole. It bounds the runs, whatever the size of the graph


def choice_within(
    bound: float,
    treatments: Mapping[Unit, Iterator[Treatment]],
    cost: Callable[[Choice], float],
    is_within: Callable[[Choice], bool],
) -> Choice:
    """Raise the precision of units until `is_within` accepts the choice. It is empty if that never happens.

    `treatments` has those of each unit, from the lowest precision up.
    """
    choice = {unit: next(rising) for unit, rising in treatments.items()}
    numbers, splits = count(), 0
    groups = [(0.0, next(numbers), [*choice])]

    def add(units: list[Unit]) -> None:
        if units:
            heapq.heappush(groups, (-cost({unit: choice[unit] for unit in units}), next(numbers), units))

    while groups:
        *_, units = heapq.heappop(groups)
        if len(units) > 1 and splits < _MOST_SPLITS:
            splits += 1
            add(units[: len(units) // 2])
            add(units[len(units) // 2 :])
            continue
        for unit in units:
            if higher := next(treatments[unit], None):
                choice[unit] = higher
            else:
                del choice[unit]
        add([unit for unit in units if unit in choice])
        # A group that is over the bound on its own saves a run of the whole.
        if groups and -groups[0][0] <= bound and is_within(choice):
            break
    return choice
