"""Runs two versions side by side, such as a variant and its parent."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import asdict

from ingest.check.comparison import difference, relative_error
from ingest.check.inputs import Feed, checked_feed
from ingest.check.report import Difference, Report, Run
from ingest.check.runner import FileRunner, Results, RuntimeRefusal
from ingest.check.trial import Checkable, given_feeds, refused
from ingest.check.typical import typical_runs
from ingest.errors import Code, IngestError
from ingest.ir import Expr
from ingest.options import Dialect


class Side(NamedTuple):
    """One of the two graphs that are compared."""

    model: Checkable
    label: str
    first_names: Mapping[str, str]
    """What each renamed input or output was called at first."""
    is_cut: bool
    """If so, it may lack some of the other's outputs."""


def check_pair(
    new: Side,
    old: Side,
    feeds: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None,
    *,
    sizes: Mapping[str, int] | None,
    tolerance: float,
    seed: int,
    dialect: Dialect,
) -> Report:
    """Compare the exports of `new` and `old` in default sessions. `feeds` may have the names of either."""
    given = given_feeds(feeds, sizes, tolerance)
    with tempfile.TemporaryDirectory() as folder:
        first, second = (
            _Runnable(side, Path(folder, name), dialect) for name, side in (("a", old), ("b", new))
        )
        # The whole has all the inputs and outputs of the piece, if only as inner values.
        piece_is_old = not first.has(second.ports, second) and second.has(first.ports, first)
        pair = _Pair(*((second, first) if piece_is_old else (first, second)), piece_is_old, tolerance)
        try:
            runs = [*map(pair.run_whole, given)] or pair.generated(sizes or {}, seed)
        except RuntimeRefusal as error:
            raise refused(pair.whole.side.label, error, were_given=bool(given)) from None
        return Report([pair.compared(*run) for run in runs])


class _Runnable:
    """A side's export in onnxruntime."""

    def __init__(self, side: Side, folder: Path, dialect: Dialect) -> None:
        self.side, self.graph = side, side.model.graph
        side.model.export(folder / "model.onnx", **asdict(dialect))
        self.runner = FileRunner(folder / "model.onnx")
        self.runner.start(optimised=True)
        self.inputs = [value.name for value in self.graph.inputs if value.default is None]
        self.outputs = [value.name for value in self.graph.outputs]
        self.ports = self.inputs + self.outputs
        self._names = self.runner.names | {value.name for value in self.graph.inputs}
        self._by_first_name = {name: name for name in self._names - side.first_names.keys()}
        self._by_first_name |= {
            first: name for name, first in side.first_names.items() if name in self._names
        }

    def name_for(self, name: str, other: _Runnable) -> str | None:
        """What it calls the value that `other` calls `name`."""
        found = self._by_first_name.get(other.side.first_names.get(name, name))
        # Unrelated versions may have come by the same name. But a name that both have had is two values.
        is_taken = self.side.first_names.get(name) in other._names
        return found or (name if name in self._names and not is_taken else None)

    def has(self, names: Iterable[str], other: _Runnable) -> bool:
        return all(self.name_for(name, other) for name in names)


class _Pair:
    """`whole` runs first and feeds `piece`. The old one of the two is the reference."""

    def __init__(self, whole: _Runnable, piece: _Runnable, piece_is_old: bool, tolerance: float) -> None:
        self.whole, self._piece, self._piece_is_old, self._tolerance = whole, piece, piece_is_old, tolerance
        ports = [*(value.name for value in piece.graph.inputs), *piece.outputs]
        self._names = {name: own for name in ports if (own := whole.name_for(name, piece))}
        """The names in `whole`, by those in `piece`."""
        if strangers := [name for name in piece.inputs if name not in self._names]:
            problem = f"{piece.side.label} takes {strangers[0]!r}, which {whole.side.label} does not have"
            raise IngestError(Code.CANNOT_CHECK, problem)
        self._unmatched = [(name, piece) for name in piece.outputs if name not in self._names]
        if not piece.side.is_cut:
            self._unmatched += [(name, whole) for name in whole.outputs if name not in self._names.values()]
        if inner := {*self._names.values()} - {value.name for value in whole.graph.inputs} - {*whole.outputs}:
            whole.runner.expose([*whole.outputs, *sorted(inner)])
        try:
            whole.runner.load()
        except RuntimeRefusal as error:
            raise IngestError(
                Code.CANNOT_CHECK, f"onnxruntime cannot load {whole.side.label}: {error}"
            ) from None

    def run_whole(self, feed: Mapping[str, Any]) -> tuple[Feed, Results]:
        if not feed.keys() <= {value.name for value in self.whole.graph.inputs}:
            feed = {self._names.get(name, name): array for name, array in feed.items()}
        feed = checked_feed(self.whole.graph.inputs, feed)
        return feed, self.whole.runner.outputs(feed)

    def generated(self, sizes: Mapping[str, int], seed: int) -> list[tuple[Feed, Results]]:
        """Inputs with the sizes that either of the two has fixed."""
        shapes, fixed = {value.name: value.shape for value in self.whole.graph.inputs}, dict[str, int]()
        for value in self._piece.graph.inputs:
            pairs = zip(shapes.get(self._names.get(value.name, "")) or (), value.shape or (), strict=False)
            fixed |= {
                str(a): b
                for a, b in pairs
                if isinstance(a, Expr) and a.kind == "symbol" and isinstance(b, int)
            }
        runner = self.whole.runner
        return typical_runs(self.whole.graph, runner.dim_names, runner.outputs, fixed | dict(sizes), seed)

    def compared(self, feed: Feed, results: Results) -> Run:
        run, values = Run.on(feed), feed | results
        piece = self._piece
        given = {
            v.name: values[own] for v in piece.graph.inputs if (own := self._names.get(v.name, "")) in values
        }
        try:
            found = piece.runner.outputs(checked_feed(piece.graph.inputs, given))
        except (RuntimeRefusal, IngestError) as error:
            run.failure = f"{piece.side.label}: {error}"
            return run
        for name in (name for name in piece.outputs if name in self._names):
            own = self._names[name]
            sides = (
                (own, found[name], values[own]) if self._piece_is_old else (name, values[own], found[name])
            )
            run.outputs.append(one := difference(*sides, self._tolerance))
            one.error = None if one.mismatch else relative_error(*sides[1:])
        run.outputs += [
            Difference(name, False, mismatch=f"only in {one.side.label}") for name, one in self._unmatched
        ]
        return run
