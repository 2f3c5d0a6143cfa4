"""What one call of `add` or `add_many` asks for, and the results that it gives."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Self

import msgspec
from anyio.streams.memory import MemoryObjectReceiveStream

from ingest.errors import Code, IngestError
from ingest.options import Options
from ingest.pipeline.events import Event, Result
from ingest.processes.messages import Operators
from ingest.registry.documents import digest_of
from ingest.registry.labels import labelling_new
from ingest.registry.names import check_alias, check_tag
from ingest.registry.registry import Registry
from ingest.sources.entries import Entry
from ingest.sources.inputs import Bundle
from ingest.sources.remote_files import RemoteBundle
from ingest.sources.selection import LeftOut, strings

log = logging.getLogger("ingest")

OnEvent = Callable[[Event], None]


class Labelling:
    """The aliases and tags that each resulting version gets."""

    def __init__(self, aliases: Iterable[str] = (), tags: Mapping[str, str] | None = None) -> None:
        self._aliases, self._tags = strings(aliases), dict(tags or {})
        for alias in self._aliases:
            check_alias(alias)
        for key, value in self._tags.items():
            check_tag(key, value)

    def __bool__(self) -> bool:
        return bool(self._aliases or self._tags)

    def apply(self, registry: Registry, result: Result, actor: str | None) -> None:
        """The tags come first, so that whoever follows an alias finds them. This blocks."""
        ref = f"{result.name}@{result.version}"
        with labelling_new(ref):
            if self._tags:
                registry.tag(ref, self._tags, actor=actor)
            for alias in self._aliases:
                registry.alias(ref, alias, actor=actor)


class Intake(msgspec.Struct, frozen=True):
    """What the models of one `add` or `add_many` share."""

    options: Options
    operators: Operators
    settings: str
    force: bool
    listeners: list[OnEvent]
    labelling: Labelling
    left_out: LeftOut
    actor: str
    """The actor is settled here, since a cluster's workers may run as another user."""

    def settings_for(self, entry: Entry) -> str:
        """All, other than the content of its files, that decides what becomes of this model."""
        if isinstance(entry.content, Bundle | RemoteBundle):
            return digest_of(ascii((self.settings, entry.content.files)).encode())
        return self.settings

    def tell(self, event: Event) -> None:
        for listener in self.listeners:
            try:
                listener(event)
            except Exception:
                log.exception("on_event failed")


class Results:
    """The results of `add_many`, failures too, in the order in which they are done."""

    def __init__(self, stream: MemoryObjectReceiveStream[Result], left_out: LeftOut) -> None:
        self._stream = stream
        self._left_out = left_out

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        return await anext(self._stream)

    @property
    def left_out(self) -> list[str]:
        """Once the results have ended, the files that lay with the models and were not stored."""
        return self._left_out.files()


def checked(options: Options) -> Options:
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
