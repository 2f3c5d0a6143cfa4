"""Generated inputs on which two versions are compared.

A check of the IR looks for corners. An error should be what users will see, and on a random mask or a cache
of noise a model amplifies any rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ingest.check.comparison import finite_peak, float_arrays
from ingest.check.inputs import GENERATED_RUNS, SETTINGS, Feed, FeedMaker
from ingest.check.runner import Results, RuntimeRefusal
from ingest.ir import Graph, Type
from ingest.ir.dtypes import Array

_USUAL = (((1,), (128,), (128,)), ((2,), (64,), (96,)), ((1,), (32,), (32,)))
_ROUNDS = 4
_NEAR_ZERO = 0.1
_GRAIN, _PATCH = 2, 16


def typical_runs(
    graph: Graph,
    dim_names: Mapping[str, Sequence[str]],
    run: Callable[[Feed], Results],
    sizes: Mapping[str, int],
    seed: int,
) -> list[tuple[Feed, Results]]:
    """A few inputs that the model accepts, with their results. If there is none, it raises the first refusal.

    It prefers inputs that the model answers to: where a detector finds nothing, its output is only rounding.
    """
    maker, refusals = _TypicalFeedMaker(graph, dim_names, seed), []
    answered, near_zero = list[tuple[Feed, Results]](), list[tuple[Feed, Results]]()
    empty_cache = dict.fromkeys(maker.rules.lengths, 0) | dict(sizes)
    for settings, pinned in ((_USUAL * _ROUNDS, empty_cache), (SETTINGS[::-1], sizes)):
        for feed in maker.feeds(pinned, settings):
            try:
                results = run(feed)
            except RuntimeRefusal as error:
                refusals.append(error)
                continue
            peaks = map(finite_peak, float_arrays([*results.values()]))
            if max(peaks, default=_NEAR_ZERO) >= _NEAR_ZERO:
                answered.append((feed, results))
            elif len(near_zero) < GENERATED_RUNS:
                near_zero.append((feed, results))
            if len(answered) == GENERATED_RUNS:
                return answered
        if answered or near_zero:
            return answered or near_zero
    raise refusals[0]


class _TypicalFeedMaker(FeedMaker):
    """Masks hide nothing, positions count up, and an image has patches."""

    def _random(self, name: str, kind: Type | None, sizes: dict[str, int], turn: int) -> Any:
        made = super()._random(name, kind, sizes, turn)
        if not isinstance(made, np.ndarray) or name in self.rules.fills or made.dtype.kind in "OUS":
            return made
        if "mask" in name.lower():  # a mask of padding marks what to hide
            return np.full_like(made, "pad" not in name.lower())
        if "position" in name.lower() and made.dtype.kind in "iu" and made.ndim:
            return np.zeros_like(made) + np.arange(made.shape[-1], dtype=made.dtype)
        if made.ndim == 4 and made.dtype.kind == "f" and min(made.shape[2:]) >= 2 * _PATCH:
            return self._patchy(made)
        return made

    def _patchy(self, image: Array) -> Array:
        rows, columns = np.ogrid[: image.shape[2], : image.shape[3]]
        shown = self._rng.random(image.shape[2:]) < 0.3
        coarse: Array = (
            image[:, :, rows // _GRAIN, columns // _GRAIN] * shown[rows // _PATCH, columns // _PATCH]
        )
        return coarse
