"""A run of `add`, from the first worker to the summary."""

import logging
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack

import anyio

from ingest.errors import printable
from ingest.pipeline.events import Result
from ingest.pipeline.tasks import background
from workers.bulk import Tally, log_result, make_pipeline
from workers.cli.common import FAILED, SIGNALLED
from workers.cli.output import json_line, note, plural, size
from workers.cli.stdin import standard_input
from workers.config import Settings

log = logging.getLogger("workers")

_WARNINGS_SHOWN = 5


class Reporter:
    """Prints results as they come: rows on stdout, and for people, failures and warnings on stderr."""

    def __init__(self, settings: Settings, as_json: bool) -> None:
        self.tally = Tally()
        self.to_terminal: Callable[[str], None] | None = None
        """Takes the lines that would otherwise run into progress bars."""
        self._as_json = as_json
        self._compress = settings.compress
        self._json_log = settings.log_format == "json"

    def report(self, result: Result) -> None:
        self.tally.add(result)
        log_result(result)
        if self._as_json:
            self._print(json_line(result.row()), error=False)
        elif result.error:
            line = f"failed     {result.error.message} [{result.error.code}]"
            self._print(line, error=not self._json_log)
        else:
            self._print(f"{result.status}  {result.name}@{result.version}", error=False)
            if result.status == "published" and not self._json_log:
                for warning in result.warnings[:_WARNINGS_SHOWN]:
                    self._print(f"  warning: {warning.message} [{warning.code}]", error=True)
                if (more := len(result.warnings) - _WARNINGS_SHOWN) > 0:
                    self._print(f"  and {more} more, which `show` lists", error=True)

    def summarize(self) -> None:
        if self._json_log:
            log.info("summary", extra=self.tally.row())
        else:
            for line in _summary(self.tally, self._compress):
                note(line)

    def _print(self, line: str, *, error: bool) -> None:
        stream = sys.stderr if error else sys.stdout
        if self.to_terminal and (error or stream.isatty()):
            self.to_terminal(printable(line))
        else:
            print(printable(line), file=stream, flush=True)


def _summary(tally: Tally, compress: bool) -> Iterator[str]:
    counts = {status: f"{count:,} {status}" for status, count in sorted(tally.statuses.items(), reverse=True)}
    if tally.skipped:
        counts["unchanged"] += f" ({tally.skipped:,} not read again)"
    models, seconds = tally.statuses.total(), tally.seconds
    yield f"{plural(models, 'model')} in {seconds:.1f} s: {', '.join(counts.values()) or 'none done'}"
    if tally.read_bytes:
        means = "sharing and compression" if compress else "sharing"
        yield (
            f"{size(tally.read_bytes)} read at {size(tally.read_bytes / seconds)}/s, "
            f"{size(tally.new_bytes)} stored, {size(tally.saved_bytes)} saved by {means}"
        )
    for code, group in sorted(tally.failures.items(), key=lambda item: (-item[1].count, item[0])):
        more = ", …" if group.count > len(group.examples) else ""
        yield f"  {group.count:,} {code}: {', '.join(group.examples)}{more}"


async def add_sources(
    settings: Settings, as_json: bool, sources: Sequence[str], name: str | None, force: bool
) -> int:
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
            await _ingest(settings, reporter, sources, name, force)
    reporter.summarize()
    if stopped_by:
        log.warning("interrupted: the same command goes on from here")
        return SIGNALLED + stopped_by
    return FAILED if reporter.tally.failures else 0


async def _ingest(
    settings: Settings, reporter: Reporter, sources: Sequence[str], name: str | None, force: bool
) -> None:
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
            name=name,
            prefix=settings.prefix,
            include=settings.include,
            exclude=settings.exclude,
            force=force,
            on_event=on_event,
        ) as results:
            async for result in results:
                reporter.report(result)
