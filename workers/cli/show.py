"""`onnx-ingest show`."""

import heapq
import json
from collections.abc import Sequence

import click
import msgspec

from ingest import Manifest, Model, Part
from ingest.registry.refs import contents_of
from workers.cli.common import command, part_flag
from workers.cli.output import plural, say, say_json, say_table, size
from workers.cli.variants import variant_rows
from workers.config import Settings

_LARGEST_WEIGHTS = 10
_OTHER_FILES = 40


@command()
@click.argument("ref")
@part_flag
@click.option("--graph", is_flag=True, help="Print the IR instead.")
def show(settings: Settings, as_json: bool, ref: str, part: str | None, graph: bool) -> None:
    """Show a version's signature, operators, weights and warnings."""
    model = Model(version := contents_of(settings.open_registry().repository, ref))
    if graph:
        for each in model.parts.values() if part is None else [model.part(part)]:
            _graph(each, as_json, is_named=part is None and len(model.parts) > 1)
        return
    manifest = model.manifest_of(part)
    parameters = (model if part is None else model.part(part)).parameters
    manifest = msgspec.structs.replace(manifest, parameters=parameters)
    labels = version.history.labels()
    aliases, tags = labels.aliases_of(model.version), labels.tags.get(model.version, {})
    if as_json:
        say_json({**msgspec.to_builtins(manifest), "aliases": aliases, "tags": tags})
    else:
        say(manifest.ref)
        say_table([row for row in _facts(manifest, aliases, tags) if row[1]], indent="  ")
        if manifest.is_bundle:
            _files(manifest)
        _sections(manifest)


def _graph(part: Part, as_json: bool, is_named: bool) -> None:
    if as_json:
        say_json(({"part": part.path} if is_named else {}) | json.loads(part.graph_json()))
    else:
        if is_named:
            say(f"# {part.path}")
        for line in str(part.graph).split("\n"):
            say(line)


def _facts(manifest: Manifest, aliases: list[str], tags: dict[str, str]) -> list[tuple[str, str]]:
    origin = manifest.provenance
    return [
        ("digest", manifest.digest),
        ("source", f"{origin.source} ({size(manifest.logical_bytes)})"),
        *(variant_rows(origin.variant, manifest.logical_bytes) if origin.variant else ()),
        ("added", f"{origin.time.astimezone():%Y-%m-%d %H:%M:%S} by onnx-ingest {origin.release}"),
        ("producer", origin.producer),
        ("opsets", ", ".join(f"{domain or 'ai.onnx'} {n}" for domain, n in origin.opsets.items())),
        ("aliases", ", ".join(aliases)),
        ("tags", ", ".join(f"{key}={value}" for key, value in tags.items())),
        ("parameters", f"{manifest.parameters:,}"),
        ("values", f"{manifest.values:,}: {manifest.ranked:,} ranked, {manifest.resolved:,} resolved"),
        ("opaque", ", ".join(manifest.opaque) or "none"),
        ("passes", ", ".join(f"{name} {count:,}" for name, count in manifest.passes.items())),
    ]


def _files(manifest: Manifest) -> None:
    def role(path: str) -> str:
        return f"a part of {plural(manifest.parts[path].nodes, 'node')}" if path in manifest.parts else ""

    files = sorted(manifest.files, key=lambda file: file.path not in manifest.parts)
    shown = files[: len(manifest.parts) + _OTHER_FILES]
    title = f"files: {len(files):,}" + ("; --json lists all" if len(shown) < len(files) else "")
    _section(title, [(file.path, size(file.size), role(file.path)) for file in shown], right=1)


def _sections(manifest: Manifest) -> None:
    is_several = len(manifest.parts) > 1
    for path, part in manifest.parts.items() or [("", manifest)]:
        whose = f" of {path}" if is_several else ""
        _section(
            f"inputs{whose}",
            [(p.name, f"{p.type} (has a default)" if p.has_default else p.type) for p in part.inputs],
        )
        _section(f"outputs{whose}", [(port.name, port.type) for port in part.outputs])
    operators = sorted(manifest.operators.items(), key=lambda item: (-item[1], item[0]))
    _section(f"operators: {plural(manifest.nodes, 'node')}", [(op, f"{n:,}") for op, n in operators], right=1)
    weights = manifest.weights
    if is_several:  # parts share most of theirs
        weights = list({weight.digest: weight for weight in weights}.values())
    largest = heapq.nlargest(_LARGEST_WEIGHTS, weights, key=lambda weight: weight.nbytes)
    title = f"weights: {plural(len(weights), 'tensor')}, {size(sum(weight.nbytes for weight in weights))}"
    _section(
        f"{title}; the largest" if len(largest) < len(weights) else title,
        [(w.name, f"{w.dtype}{list(w.shape)}", size(w.nbytes)) for w in largest],
        right=2,
    )
    _section("warnings", [(warning.code, warning.message) for warning in manifest.warnings])


def _section(title: str, rows: Sequence[Sequence[str]], right: int | None = None) -> None:
    if rows:
        say()
        say(title)
        say_table(rows, right=() if right is None else (right,), indent="  ")
