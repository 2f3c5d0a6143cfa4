"""Logging. Every record goes through structlog, and from there to a logger of the standard library."""

import logging
from collections.abc import MutableMapping
from functools import cached_property, partialmethod
from typing import Any

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_RESERVED = _STANDARD - {"exc_info"}


class Log:
    """A structlog logger that writes to the standard logger `name`.

    A record's fields, and those that the caller has bound in structlog's context, become its attributes.
    """

    def __init__(self, name: str) -> None:
        self._standard = logging.getLogger(name)

    @cached_property
    def _structured(self) -> Any:
        import structlog  # it takes 0.1 s to load, and most runs log nothing

        processors = [
            structlog.contextvars.merge_contextvars,
            _rename_reserved,
            structlog.stdlib.render_to_log_kwargs,
        ]
        return structlog.stdlib.BoundLogger(self._standard, processors, {})

    def is_enabled(self, level: int) -> bool:
        return self._standard.isEnabledFor(level)

    def log(self, level: int, event: str, /, **fields: object) -> None:
        if self.is_enabled(level):
            self._structured.log(level, event, **fields)

    debug = partialmethod(log, logging.DEBUG)
    info = partialmethod(log, logging.INFO)
    warning = partialmethod(log, logging.WARNING)
    error = partialmethod(log, logging.ERROR)
    exception = partialmethod(log, logging.ERROR, exc_info=True)


def _rename_reserved(_: object, __: str, fields: MutableMapping[str, Any]) -> dict[str, Any]:
    """The standard library refuses a field such as `name` or `module`, which its records already have."""
    return {f"{key}_" if key in _RESERVED else key: value for key, value in fields.items()}


def fields_of(record: logging.LogRecord) -> dict[str, object]:
    """The fields that a record was logged with."""
    return {key: value for key, value in vars(record).items() if key not in _STANDARD}


log = Log("ingest")
logging.getLogger("ingest").addHandler(logging.NullHandler())  # or Python would print our errors to stderr
