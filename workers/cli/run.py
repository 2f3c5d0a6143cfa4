"""A run of `add`, from the first worker to the summary."""

import signal
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack

import anyio

from ingest.tasks import background
from workers.bulk import make_pipeline
from workers.cli.common import FAILED, SIGNALLED, Choices
from workers.cli.reporter import Reporter
from workers.cli.stdin import standard_input
from workers.config import Settings
from workers.logs import log


async def add_sources(settings: Settings, as_json: bool, sources: Sequence[str], choices: Choices) -> int:
    """Returns the exit status."""
    reporter = Reporter(settings, as_json)
    stopped_by = 0
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with background() as tasks:

            async def stop_on_signal() -> None:
                nonlocal stopped_by
                stopped_by = await anext(signals)
                tasks.cancel_scope.cancel()

            tasks.start_soon(stop_on_signal)
            await _ingest(settings, reporter, sources, choices)
    reporter.summarize()
    if stopped_by:
        log.warning("interrupted: the same command goes on from here")
        return SIGNALLED + stopped_by
    return FAILED if reporter.tally.failures else 0


async def _ingest(settings: Settings, reporter: Reporter, sources: Sequence[str], choices: Choices) -> None:
    async with AsyncExitStack() as stack:
        pipeline = await stack.enter_async_context(make_pipeline(settings))
        on_event = None
        if sys.stderr.isatty() and settings.log_format == "console":
            from workers.cli.progress import Bars  # loads while the workers start

            bars = Bars()
            await stack.enter_async_context(bars.shown())
            on_event, reporter.to_terminal = bars.on_event, bars.print_above
        async with pipeline.add_many(
            [standard_input() if source == "-" else source for source in sources],
            prefix=settings.prefix,
            include=settings.include,
            exclude=settings.exclude,
            bundle=settings.bundle,
            on_event=on_event,
            **choices,
        ) as results:
            async for result in results:
                reporter.report(result)
            reporter.tally.left_out = results.left_out
