"""What `add`, `derive`, `watch` and `rebuild` print about each model, and their summary."""

import sys
from collections.abc import Callable, Iterator

from ingest import Code, Result
from ingest.errors import printable
from ingest.sources.left_out import describe_left_out
from ingest.sources.selection import last_name
from workers.bulk import Tally
from workers.cli.output import json_line, note, plural, size
from workers.cli.variants import variant_rows
from workers.config import Settings
from workers.logs import log

_WARNINGS_SHOWN = 5
_WARNINGS_OF_A_CALL = (Code.UNUSED_DIM, Code.OTHER_RECORD)


class Reporter:
    """Prints results as they come: rows on stdout, and for people, failures and warnings on stderr."""

    def __init__(self, settings: Settings, as_json: bool) -> None:
        self.tally = Tally()
        self.to_terminal: Callable[[str], None] | None = None
        """Takes the lines that would otherwise run into progress bars."""
        self._as_json = as_json
        self._settings = settings
        self._json_log = settings.log_format == "json"

    def report(self, result: Result) -> None:
        self.tally.add(result)
        if self._as_json:
            self._print(json_line(result.row()), error=False)
        elif result.error:
            line = f"failed     {result.error.message} [{result.error.code}]"
            self._print(line, error=not self._json_log)
        else:
            self._print(f"{result.status}  {result.name}@{result.version}", error=False)
            if result.variant and not self._json_log:
                for row in variant_rows(result.variant, result.source_bytes):
                    self._print("  {:<7}{}".format(*row), error=False)
            # What is left out is told for the whole run, in the summary.
            warnings = [warning for warning in result.warnings if warning.code != Code.LEFT_OUT]
            if result.status == "unchanged":  # the model's own were shown when it was published
                warnings = [warning for warning in warnings if warning.code in _WARNINGS_OF_A_CALL]
            if not self._json_log:
                for warning in warnings[:_WARNINGS_SHOWN]:
                    self._print(f"  warning: {warning.message} [{warning.code}]", error=True)
                if (more := len(warnings) - _WARNINGS_SHOWN) > 0:
                    self._print(f"  and {more} more, which `show` lists", error=True)

    def summarize(self) -> None:
        if self._json_log:
            log.info("summary", **self.tally.row())
        else:
            for line in _summary(self.tally, self._settings):
                note(line)

    def _print(self, line: str, *, error: bool) -> None:
        stream = sys.stderr if error else sys.stdout
        if self.to_terminal and (error or stream.isatty()):
            self.to_terminal(printable(line))
        else:
            print(printable(line), file=stream, flush=True)


def _summary(tally: Tally, settings: Settings) -> Iterator[str]:
    counts = {status: f"{count:,} {status}" for status, count in sorted(tally.statuses.items(), reverse=True)}
    if tally.skipped:
        counts["unchanged"] += f" ({tally.skipped:,} not read again)"
    models, seconds = tally.statuses.total(), tally.seconds
    yield f"{plural(models, 'model')} in {seconds:.1f} s: {', '.join(counts.values()) or 'none done'}"
    if tally.read_bytes:
        means = "sharing and compression" if settings.compress else "sharing"
        yield (
            f"{size(tally.read_bytes)} read at {size(tally.read_bytes / seconds)}/s, "
            f"{size(tally.new_bytes)} stored, {size(tally.saved_bytes)} saved by {means}"
        )
    yield from describe_left_out(tally.left_out, last_name, bundle=settings.bundle)
    for code, group in sorted(tally.failures.items(), key=lambda item: (-item[1].count, item[0])):
        more = ", …" if group.count > len(group.examples) else ""
        yield f"  {group.count:,} {code}: {', '.join(group.examples)}{more}"
