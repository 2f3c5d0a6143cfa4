"""`onnx-ingest add`."""

import gc
from collections.abc import Sequence

import click

from ingest.pipeline.head_start import start_workers_ahead
from ingest.registry.format.names import check_name
from workers.cli.common import Choices, command, label_flags, option_flags, parse_tags, source_flags
from workers.config import Settings


@command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--name", metavar="N", help="The name of the one model.")
@source_flags
@option_flags
@label_flags
@click.option("--force", is_flag=True, help="Read sources that are known to be unchanged.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on a Dask cluster: tcp://HOST:PORT, or local.")
def add(
    settings: Settings,
    as_json: bool,
    sources: Sequence[str],
    name: str | None,
    aliases: tuple[str, ...],
    tags: tuple[str, ...],
    force: bool,
) -> int:
    """Ingest files, folders and URLs, or with - standard input."""
    if "-" in sources and name is None:
        raise click.UsageError("a model from standard input needs --name")
    if name is not None:
        if len(sources) > 1:
            raise click.UsageError("--name takes one SOURCE: use --prefix for several")
        check_name(name)
    choices = Choices(name=name, force=force, aliases=aliases, tags=parse_tags(tags))
    gc.disable()  # imports make no garbage
    if not settings.scheduler and not settings.plugins:
        start_workers_ahead(settings.jobs)
    import anyio

    from workers.cli.run import add_sources

    gc.freeze()
    gc.enable()
    return anyio.run(add_sources, settings, as_json, sources, choices)
