"""The programs' log. Its records, and those of every other logger, are rendered by structlog on stderr."""

import logging
import sys
from collections.abc import MutableMapping
from functools import cached_property
from typing import Any

from ingest.errors import printable
from ingest.logs import Log
from workers.config import Settings

log = Log("workers")

_OURS = ("ingest", "workers")


class _Handler(logging.Handler):
    def __init__(self, as_json: bool, tracebacks: bool) -> None:
        super().__init__()
        self.as_json = as_json
        self._tracebacks = tracebacks

    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress display replaces it.
        print(self._renderer.format(record), file=sys.stderr, flush=True)

    @cached_property
    def _renderer(self) -> logging.Formatter:
        import structlog  # slow to load, and most commands log nothing

        last: list[Any] = [structlog.processors.JSONRenderer()]
        if not self.as_json:
            colours = sys.stderr.isatty()
            plain = structlog.dev.plain_traceback
            last = [
                self._for_terminal,
                structlog.dev.ConsoleRenderer(colors=colours, exception_formatter=plain),
            ]
        return structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[
                structlog.stdlib.add_log_level,
                structlog.stdlib.ExtraAdder(),
                structlog.processors.TimeStamper(fmt="iso"),
                structlog.processors.format_exc_info,
            ],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *last],
        )

    def _for_terminal(self, _: Any, __: str, event: MutableMapping[str, Any]) -> dict[str, Any]:
        trace = event.pop("traceback", None) or event.pop("exception", None)
        safe = {key: printable(value) if isinstance(value, str) else value for key, value in event.items()}
        if trace and self._tracebacks:
            safe["exception"] = "\n".join(map(printable, trace.splitlines()))
        elif trace:
            safe["details"] = "run with --log-level debug"
        return safe


def configure_logging(settings: Settings) -> None:
    as_json = settings.log_format == "json"
    level = (settings.log_level or ("info" if as_json else "warning")).upper()
    # Other libraries stay at warnings: their debug records can hold URLs and headers with credentials.
    others = "ERROR" if level == "ERROR" else "WARNING"
    logging.basicConfig(level=others, handlers=[_Handler(as_json, tracebacks=level == "DEBUG")], force=True)
    logging.captureWarnings(True)
    for name in _OURS:
        logging.getLogger(name).setLevel(level)


def logs_are_json() -> bool:
    return any(isinstance(handler, _Handler) and handler.as_json for handler in logging.root.handlers)
