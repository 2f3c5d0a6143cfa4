"""The steps that change a graph's inputs and outputs: cuts, new names and fixed dims."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from ingest.cost.sizes import dim_names
from ingest.derivation import Steps, invalid_step
from ingest.errors import naming
from ingest.ir import Graph
from ingest.options import Limits, Options
from ingest.phases import parse


def with_new_signatures(
    graphs: Mapping[str, Graph], steps: Steps, simplify: bool, limits: Limits
) -> dict[str, Graph]:
    """The graphs, by path, that the steps change. A name applies to each graph that has it."""
    graphs, changed = dict(graphs), dict[str, Graph]()

    def update(path: str, graph: Graph) -> None:
        graphs[path] = changed[path] = graph

    if steps.cut_from or steps.cut_at:
        for path, graph in _cuts(graphs, steps).items():
            update(path, graph)
    _require(steps.rename, (name for graph in graphs.values() for name in _ports(graph)), "input or output")
    for path, graph in graphs.items():
        if names := {old: new for old, new in steps.rename.items() if old in _ports(graph)}:
            with naming(path):
                update(path, _renamed(graph, names))
    _require(steps.dims, (name for graph in graphs.values() for name in dim_names(graph)), "input dim")
    for path, graph in graphs.items():
        if sizes := {name: size for name, size in steps.dims.items() if name in dim_names(graph)}:
            with naming(path):
                update(path, parse(graph, Options(simplify=simplify, dims=sizes, limits=limits)))
    return changed


def _ports(graph: Graph) -> list[str]:
    return [value.name for value in (*graph.inputs, *graph.outputs)]


def _require(wanted: Iterable[str], names: Iterable[str], kind: str) -> None:
    known = [*dict.fromkeys(names)]
    for name in wanted:
        if name not in known:
            nearest = ", ".join(map(repr, get_close_matches(name, known, 5, 0)))
            raise invalid_step(f"there is no {kind} {name!r}" + (nearest and f". The nearest are {nearest}"))


def _cuts(graphs: Mapping[str, Graph], steps: Steps) -> dict[str, Graph]:
    values = {path: {value.name for value in graph.values()} for path, graph in graphs.items()}
    anywhere, cuts = set().union(*values.values()), {}
    for path, graph in graphs.items():
        # A name that no graph has goes to the cut too, whose error tells what has become of it.
        starts, ends = (
            [name for name in names if name in values[path] or name not in anywhere]
            for names in (steps.cut_from, steps.cut_at)
        )
        if starts or ends:
            with naming(path):
                cut = graph.cut(starts or None, ends or None)
            if _ports(cut) != _ports(graph):
                cuts[path] = cut
    if not cuts:
        raise invalid_step("the cut would change nothing, since it is at the model's own inputs and outputs")
    return cuts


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
