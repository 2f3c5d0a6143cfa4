"""What one call of `add` or `add_many` asks for."""

import os
from collections.abc import Callable
from functools import cached_property

import msgspec

from ingest.errors import Code, IngestError
from ingest.events import Event
from ingest.job.job import Job
from ingest.job.source import Source
from ingest.logs import log
from ingest.options import Options, Policy, strings
from ingest.processes.messages import Operators
from ingest.registry.format.documents import digest_of
from ingest.registry.format.labels import NewLabels
from ingest.registry.registry import Registry
from ingest.sources.entries import Entry
from ingest.sources.selection import LeftOut
from ingest.version import VERSION

OnEvent = Callable[[Event], None]


class Call(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """The settings that all models of one call share."""

    registry: Registry
    options: Options
    compress: bool
    policy: Policy
    operators: Operators
    labels: NewLabels
    actor: str
    """It is decided here, since a cluster's workers may run as another user."""
    force: bool
    listeners: list[OnEvent]
    left_out: LeftOut

    def job(self, entry: Entry, source: Source) -> Job:
        return Job(
            registry=self.registry,
            source=source,
            name=entry.name,
            origin=entry.origin,
            options=self.options,
            compress=self.compress,
            policy=self.policy,
            labels=self.labels,
            actor=self.actor,
            operators=self.operators,
        )

    @cached_property
    def _settings(self) -> str:
        return ascii((VERSION, self.options, self.operators.fingerprint, self.policy))

    def settings_digest(self, entry: Entry) -> str:
        """Covers all that decides what becomes of this model, other than the content of its files."""
        return digest_of(ascii((self._settings, entry.chosen_files)).encode())

    def tell(self, event: Event) -> None:
        for listener in self.listeners:
            try:
                listener(event)
            except Exception:
                log.exception("on_event failed")


def checked_options(options: Options) -> Options:
    """`options` validated, and independent of the working directory, which a worker does not follow."""
    try:
        roots = tuple(os.path.abspath(root) for root in strings(options.data_roots))
        plain = msgspec.to_builtins(msgspec.structs.replace(options, data_roots=roots))
        options = msgspec.convert(plain, Options)
    except (msgspec.ValidationError, TypeError) as error:
        raise IngestError(Code.INVALID_OPTION, f"invalid options: {error}") from None
    if options.enable or options.disable:
        from ingest.phases import check_options

        check_options(options)
    return options
