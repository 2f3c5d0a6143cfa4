"""The steps that change a graph's inputs and outputs: cuts, new names and fixed dims."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from msgspec.structs import replace

from ingest.cost.sizes import dim_names
from ingest.derivation import Steps, invalid_step
from ingest.errors import naming
from ingest.ir import Graph
from ingest.options import Options
from ingest.phases import parse
from ingest.phases.edits import checked


class Signatures:
    """Takes these steps on a version's graphs, by path. A name applies to each graph that has it."""

    def __init__(self, parents: Mapping[str, Graph], steps: Steps, options: Options) -> None:
        self.parents = parents
        self.changed: dict[str, Graph] = {}
        self.starts: dict[str, list[str]] = {}
        """The values of each parent that have become inputs."""
        self.renamed: dict[str, dict[str, str]] = {}
        if steps.cut_from or steps.cut_at:
            self._cut(steps)
        _require(steps.rename, map(_ports, self.graphs.values()), "input or output")
        for path, graph in self.graphs.items():
            if names := {old: new for old, new in steps.rename.items() if old in _ports(graph)}:
                with naming(path):
                    self.changed[path], self.renamed[path] = (
                        _renamed(checked(graph, options.limits), names),
                        names,
                    )
        _require(steps.dims, map(dim_names, self.graphs.values()), "input dim")
        for path, graph in self.graphs.items():
            if sizes := {name: size for name, size in steps.dims.items() if name in dim_names(graph)}:
                with naming(path):
                    self.changed[path] = parse(graph, replace(options, dims=sizes, enable=()))

    @property
    def graphs(self) -> dict[str, Graph]:
        """All of them, changed or not."""
        return {**self.parents, **self.changed}

    def _cut(self, steps: Steps) -> None:
        values = {path: {value.name for value in graph.values()} for path, graph in self.parents.items()}
        anywhere = set().union(*values.values())
        for path, graph in self.parents.items():
            # A name that no graph has goes to the cut too, whose error tells what has become of it.
            starts, ends = (
                [name for name in names if name in values[path] or name not in anywhere]
                for names in (steps.cut_from, steps.cut_at)
            )
            with naming(path):
                cut = graph.cut(starts or None, ends or None) if starts or ends else graph
            if _ports(cut) != _ports(graph):
                self.changed[path], self.starts[path] = cut, starts
        if not self.changed:
            raise invalid_step(
                "the cut would change nothing, since it is at the model's own inputs and outputs"
            )


def _ports(graph: Graph) -> list[str]:
    return [value.name for value in (*graph.inputs, *graph.outputs)]


def _require(wanted: Iterable[str], names_by_graph: Iterable[list[str]], kind: str) -> None:
    known = [*dict.fromkeys(name for names in names_by_graph for name in names)]
    for name in wanted:
        if name not in known:
            nearest = ", ".join(map(repr, get_close_matches(name, known, 5, 0)))
            raise invalid_step(f"there is no {kind} {name!r}" + (nearest and f". The nearest are {nearest}"))


def _renamed(graph: Graph, names: Mapping[str, str]) -> Graph:
    """This changes `graph` itself."""
    for old, new in names.items():
        if old == new:
            raise invalid_step(f"renaming {old!r} to itself would change nothing")
        if new in _ports(graph) and new not in names:
            raise invalid_step(
                f"{old!r} cannot be renamed to {new!r}, since an input or output has that name"
            )
    for value in {*graph.inputs, *graph.outputs}:
        value.name = names.get(value.name, value.name)
    graph.port_notes = {names.get(name, name): notes for name, notes in graph.port_notes.items()}
    return graph
