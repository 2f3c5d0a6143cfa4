"""`onnx-ingest watch`."""

import signal

import click

from ingest.registry.format.labels import NewLabels
from workers.cli.common import SIGNALLED, command, label_flags, option_flags, parse_tags, source_flags
from workers.config import Settings
from workers.logs import log


@command()
@click.argument("folder")
@click.option(
    "--settle",
    "watch__settle",
    type=float,
    metavar="SECONDS",
    help="How long a model's files must be still.  [default: 2]",
)
@click.option(
    "--poll/--no-poll", "watch__poll", default=None, help="Use no change events, as on a network file system."
)
@click.option(
    "--interval",
    "watch__interval",
    type=float,
    metavar="SECONDS",
    help="The time between two scans of the folder.  [default: 30, or 2 when polling]",
)
@source_flags
@option_flags
@label_flags
def watch(
    settings: Settings, as_json: bool, folder: str, aliases: tuple[str, ...], tags: tuple[str, ...]
) -> int:
    """Ingest a folder, then whatever arrives or changes."""
    import anyio

    return anyio.run(
        _watch_until_signal, settings, as_json, folder, NewLabels.checked(aliases, parse_tags(tags), None)
    )


async def _watch_until_signal(settings: Settings, as_json: bool, folder: str, labels: NewLabels) -> int:
    import anyio

    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        from ingest.tasks import background
        from workers.bulk import make_pipeline
        from workers.cli.reporter import Reporter
        from workers.watch import watch as watching

        reporter, status = Reporter(settings, as_json), 0

        async def stop_on_signals() -> None:
            nonlocal status
            await anext(signals)
            watcher.stop()
            log.info("draining: a second signal stops at once")
            status = SIGNALLED + await anext(signals)
            tasks.cancel_scope.cancel()

        async with (
            make_pipeline(settings) as pipeline,
            watching(
                pipeline,
                folder,
                settings.watch,
                prefix=settings.prefix,
                include=settings.include,
                exclude=settings.exclude,
                bundle=settings.bundle,
                aliases=labels.aliases,
                tags=labels.tags,
            ) as watcher,
            background() as tasks,
        ):
            tasks.start_soon(stop_on_signals)
            log.info("watching", folder=folder)
            async for result in watcher:
                reporter.report(result)
        reporter.tally.left_out = watcher.left_out
        reporter.summarize()
    return status
