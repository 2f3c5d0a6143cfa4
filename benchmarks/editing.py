"""Cuts and rewrites beside their peers: `python -m benchmarks.editing [WORK...] [--rounds N]`.

Each contender is a process of `benchmarks.editors`, which loads a file, edits it and saves the result. All
must end with the same operators. `whole` is that process with its imports, until `sync` returns, and is the
figure to compare. The steps do not include the same things:

              load                           edit                              save
onnx-ingest   parses, checks, infers types   copies, checks and infers again   checks and infers again, writes
`Extractor`   parses, infers types           copies the nodes that stay        writes
onnxscript    parses                         replaces in place, without types  writes

The large model needs 8 GB in the temporary folder.
"""

import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import onnx

from benchmarks import synth
from benchmarks.timing import Contender, race, ratio

STEPS = ("load", "edit", "save")
LABELS = {"extract_model": "`extract_model`", "extractor": "`Extractor`", "onnxscript": "onnxscript"}
CUTTERS, REWRITERS = ("cut", "extractor", "extract_model"), ("rewrite", "onnxscript")


class Editor(Contender):
    """A contender that also reports on its steps."""

    def __init__(self, name: str, source: Path, arguments: list[str]) -> None:
        self._reports = Path(tempfile.mkdtemp(dir=source.parent))
        output = source.with_name("edited")
        command = [sys.executable, "-m", "benchmarks.editors", name, source, output, self._reports / "{run}"]
        super().__init__(LABELS.get(name, "onnx-ingest"), [*command, *arguments], output)

    def _report(self, run: int) -> dict:
        return json.loads((self._reports / str(run)).read_text())

    @property
    def operators(self) -> dict[str, int] | None:
        return self._report(0)["operators"]

    @property
    def steps(self) -> dict[str, float]:
        """The median seconds of each. A tool that is one call has none."""
        runs = [self._report(run)["seconds"] for run in range(len(self.seconds))]
        return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


Race = tuple[str, list[Editor]]
"""A title, and the product followed by its peers."""


def _middle(graph: onnx.GraphProto, operator: str, share: float) -> list[str]:
    """The ends of a cut that keeps this share. All data must pass through each node of `operator`."""
    values = [node.output[0] for node in graph.node if node.op_type == operator]
    return [values[int(len(values) * (1 + side * share) / 2)] for side in (-1, 1)]


def long_graph(path: Path, count: int) -> Iterator[Race]:
    synth.chain(path, count)
    model = onnx.load(path)
    for node in [node for node in model.graph.node if node.op_type == "Tanh"][::100]:
        node.op_type = "Tan"  # so that one operator is rare
    onnx.save(model, path)
    ends = _middle(model.graph, "Tanh", 0.5)
    yield f"parse {count:,} nodes, with the default passes", [Editor("parse", path, [])]
    yield "cut half of them", [Editor(name, path, ends) for name in CUTTERS]
    for operators in (["Tan"], ["Tanh"], ["Tanh", "Softmax", "Add"]):
        matches = sum(node.op_type in operators for node in model.graph.node)
        yield f"rewrite {matches:,} of them", [Editor(name, path, operators) for name in REWRITERS]


def large_weights(path: Path, mib: int) -> Iterator[Race]:
    synth.external(path, mib)
    graph = onnx.load(path, load_external_data=False).graph
    for share in (0.75, 0.25):
        # From 2 GiB up, protobuf raises when `extract_model` asks for the size of its result.
        names = [name for name in CUTTERS if name != "extract_model" or mib * share < 2048]
        ends = _middle(graph, "MatMul", share)
        yield f"cut {mib * share:,.0f} of {mib:,} MiB", [Editor(name, path, ends) for name in names]


def _run(title: str, editors: list[Editor], rounds: int) -> None:
    """Print the rows of one race."""
    race(editors, rounds)
    ours = editors[0]
    for editor in editors:
        if editor.operators not in (None, ours.operators):
            raise RuntimeError(f"{editor.label} gives {editor.operators}, and we give {ours.operators}")
        steps = editor.steps
        cells = [
            title if editor is ours else "",
            editor.label,
            *(f"{steps[name]:.2f} s" if name in steps else "" for name in STEPS),
            f"{editor.median:.2f} s",
            f"{editor.peak_bytes / 1e6:,.0f} MB",
            "" if editor is ours else f"{ratio(ours, editor):.2f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


@click.command()
@click.argument("works", nargs=-1, type=click.Choice(["nodes", "weights"]))
@click.option("--rounds", default=5, show_default=True)
@click.option("--nodes", default=100_000, show_default=True)
@click.option("--mib", default=4096, show_default=True)
def main(works: tuple[str, ...], rounds: int, nodes: int, mib: int) -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # so that each contender's untimed first run compiles it
    print("| work | tool | load | edit | save | whole | memory | our whole ÷ theirs |\n|" + " --- |" * 8)
    with tempfile.TemporaryDirectory() as folder:
        if not works or "nodes" in works:
            for title, editors in long_graph(Path(folder, "long", "model.onnx"), nodes):
                _run(title, editors, rounds)
        if not works or "weights" in works:
            for title, editors in large_weights(Path(folder, "large", "model.onnx"), mib):
                _run(title, editors, rounds)


if __name__ == "__main__":
    main()
