"""`onnx-ingest list`."""

import click

from ingest import IngestError, Manifest
from workers.cli.common import FAILED, command
from workers.cli.output import note, report_error, say_json, say_table, size
from workers.config import Settings

_SHORT_DIGEST = 12


def _row(manifest: Manifest, stored_bytes: int) -> dict[str, object]:
    return {
        "name": manifest.name,
        "version": manifest.version,
        "digest": manifest.digest,
        "nodes": manifest.nodes,
        "logical_bytes": manifest.logical_bytes,
        "stored_bytes": stored_bytes,
        "time": manifest.provenance.time,
    }


def _cells(manifest: Manifest, stored_bytes: int) -> list[object]:
    added = f"{manifest.provenance.time.astimezone():%Y-%m-%d %H:%M}"
    numbers = manifest.version, f"{manifest.nodes:,}", size(manifest.logical_bytes), size(stored_bytes)
    return [manifest.name, *numbers, added, manifest.digest[:_SHORT_DIGEST]]


@command("list")
@click.argument("pattern", required=False)
@click.option("--tag", "tags", multiple=True, metavar="KEY[=VALUE]", help="Only versions with this tag.")
@click.option(
    "--operator", "operators", multiple=True, metavar="OP", help="Only versions with this operator."
)
@click.option("--all-versions", is_flag=True, help="A row for every version.")
def list_models(
    settings: Settings,
    as_json: bool,
    pattern: str | None,
    tags: tuple[str, ...],
    operators: tuple[str, ...],
    all_versions: bool,
) -> int:
    """List the models, each at its latest version."""
    errors: list[IngestError] = []
    wanted = {key: value if equals else None for key, equals, value in (tag.partition("=") for tag in tags)}
    registry = settings.open_registry()
    manifests = registry.list(
        pattern, tags=wanted, operators=operators, all_versions=all_versions, on_error=errors.append
    )
    usage = registry.usage(pattern)
    if as_json:
        for manifest in manifests:
            say_json(_row(manifest, usage.share(manifest)))
    elif rows := [_cells(manifest, usage.share(manifest)) for manifest in manifests]:
        say_table(
            [["NAME", "VERSION", "NODES", "SIZE", "STORED", "ADDED", "DIGEST"], *rows], right=range(1, 5)
        )
        scope = f"all versions of {pattern}" if pattern else "all versions"
        note(f"{scope}: {size(usage.logical_bytes)} of models in {size(usage.stored_bytes)}")
    else:
        note("no model matches" if pattern or tags or operators else "no models")
    for error in errors:
        report_error(error)
    return FAILED if errors else 0
