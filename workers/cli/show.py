"""`onnx-ingest show`."""

import heapq
import json
from collections.abc import Sequence

import click
import msgspec

from ingest.registry import Manifest, Model, Registry
from workers.cli.common import command
from workers.cli.output import plural, say, say_json, say_table, size
from workers.config import Settings

_LARGEST_WEIGHTS = 10


@command()
@click.argument("ref")
@click.option("--graph", is_flag=True, help="Print the IR instead.")
def show(settings: Settings, as_json: bool, ref: str, graph: bool) -> None:
    """Show a version's signature, operators, weights and warnings."""
    model = Registry(settings.registry).open(ref)
    if graph and as_json:
        say_json(json.loads(model.graph_json()))
    elif graph:
        for line in str(model.graph).split("\n"):
            say(line)
    elif as_json:
        say_json({**msgspec.to_builtins(model.manifest), "aliases": model.aliases, "tags": model.tags})
    else:
        say(model.manifest.ref)
        say_table([row for row in _facts(model) if row[1]], indent="  ")
        _sections(model.manifest)


def _facts(model: Model) -> list[tuple[str, str]]:
    manifest, origin = model.manifest, model.manifest.provenance
    return [
        ("digest", manifest.digest),
        ("source", f"{origin.source} ({size(manifest.logical_bytes)})"),
        ("added", f"{origin.time.astimezone():%Y-%m-%d %H:%M:%S} by onnx-ingest {origin.release}"),
        ("producer", origin.producer),
        ("opsets", ", ".join(f"{domain or 'ai.onnx'} {n}" for domain, n in origin.opsets.items())),
        ("aliases", ", ".join(model.aliases)),
        ("tags", ", ".join(f"{key}={value}" for key, value in model.tags.items())),
        ("values", f"{manifest.values:,}: {manifest.ranked:,} ranked, {manifest.resolved:,} resolved"),
        ("opaque", ", ".join(manifest.opaque) or "none"),
        ("passes", ", ".join(f"{name} {count:,}" for name, count in manifest.passes.items())),
    ]


def _sections(manifest: Manifest) -> None:
    _section("inputs", [(p.name, p.type + " (has a default)" * p.has_default) for p in manifest.inputs])
    _section("outputs", [(port.name, port.type) for port in manifest.outputs])
    operators = sorted(manifest.operators.items(), key=lambda item: (-item[1], item[0]))
    _section(f"operators: {plural(manifest.nodes, 'node')}", [(op, f"{n:,}") for op, n in operators], right=1)
    weights = manifest.weights
    largest = heapq.nlargest(_LARGEST_WEIGHTS, weights, key=lambda weight: weight.nbytes)
    title = f"weights: {plural(len(weights), 'tensor')}, {size(sum(weight.nbytes for weight in weights))}"
    _section(
        title + "; the largest" * (len(largest) < len(weights)),
        [(w.name, f"{w.dtype}{list(w.shape)}", size(w.nbytes)) for w in largest],
        right=2,
    )
    _section("warnings", [(warning.code, warning.message) for warning in manifest.warnings])


def _section(title: str, rows: Sequence[Sequence[str]], right: int | None = None) -> None:
    if rows:
        say()
        say(title)
        say_table(rows, right=() if right is None else (right,), indent="  ")
