"""A run of `add` or `derive`, from the first worker to the summary."""

import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial

from ingest import Pipeline
from ingest.pipeline.call import OnEvent
from workers.bulk import make_pipeline
from workers.cli.common import FAILED, SIGNALLED, Choices
from workers.cli.reporter import Reporter
from workers.cli.signals import until_signal
from workers.cli.stdin import standard_input
from workers.config import Settings
from workers.logs import log

Work = Callable[[Pipeline, OnEvent | None], Awaitable[None]]


async def add_sources(settings: Settings, as_json: bool, sources: Sequence[str], choices: Choices) -> int:
    """Returns the exit status."""

    async def add(pipeline: Pipeline, on_event: OnEvent | None) -> None:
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

    return await run_pipeline(
        settings,
        reporter := Reporter(settings, as_json),
        add,
        "interrupted: the same command goes on from here",
    )


async def run_pipeline(settings: Settings, reporter: Reporter, work: Work, interrupted: str) -> int:
    """Do `work` until it ends or a signal comes, with bars on a terminal. Returns the exit status.

    `interrupted` is the warning after a signal.
    """
    stopped_by = await until_signal(partial(_with_bars, settings, reporter, work))
    reporter.summarize()
    if stopped_by:
        log.warning(interrupted)
        return SIGNALLED + stopped_by
    return FAILED if reporter.tally.failures else 0


async def _with_bars(settings: Settings, reporter: Reporter, work: Work) -> None:
    async with AsyncExitStack() as stack:
        pipeline = await stack.enter_async_context(make_pipeline(settings))
        on_event = None
        if sys.stderr.isatty() and settings.log_format == "console":
            from workers.cli.progress import Bars  # loads while the workers start

            bars = Bars()
            await stack.enter_async_context(bars.shown())
            on_event, reporter.to_terminal = bars.on_event, bars.print_above
        await work(pipeline, on_event)
