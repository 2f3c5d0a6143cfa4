"""`onnx-ingest follow`."""

import sys
from functools import partial
from typing import Any

import click

from ingest import Manifest
from ingest.options import checked_seconds
from ingest.registry.following import INTERVAL
from ingest.registry.format.names import parse_ref
from workers.cli.common import command, export_flags
from workers.cli.output import report_error, say, say_json
from workers.config import Settings
from workers.exports import Export, row_of


@command()
@click.argument("ref")
@click.argument("path", metavar="LINK")
@export_flags
@click.option(
    "--interval", default=INTERVAL, metavar="SECONDS", show_default=True, help="The time between two polls."
)
def follow(settings: Settings, as_json: bool, ref: str, path: str, interval: float, **flags: Any) -> None:
    """Keep the symbolic link LINK on a complete folder with the export of whatever REF names."""
    import anyio

    from ingest import AsyncRegistry
    from workers.cli.signals import until_signal
    from workers.follow.deployment import keep_link
    from workers.follow.link import Link

    def report(manifest: Manifest, has_moved: bool) -> None:
        status = "switched" if has_moved else "unchanged"
        if as_json:
            say_json(row_of(manifest, path) | {"status": status})
        else:
            say(f"{status:<9}  {path} -> {manifest.ref}")
        sys.stdout.flush()

    parse_ref(ref)
    interval, export = checked_seconds(interval, "--interval"), Export.checked(settings, **flags)
    registry, link = AsyncRegistry(settings.open_registry()), Link(path)
    with link.held():
        anyio.run(
            until_signal, partial(keep_link, registry, ref, link, export, interval, report, report_error)
        )
