"""All that can change about a model, and how it came to be. docs/formats.md specifies it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from ingest.errors import Code, IngestError
from ingest.registry.documents import unsealed
from ingest.registry.manifest import local_user


class LabelEvent(msgspec.Struct, frozen=True, omit_defaults=True):
    """One change of a model's aliases or tags."""

    time: datetime
    actor: str
    action: Literal["alias", "unalias", "tag"]
    version: int
    alias: str | None = None
    previous: int | None = None
    """The version from which the alias moved."""
    tags: dict[str, str | None] = {}
    """The tags that were set, or with None deleted."""


class _FirstFormat(msgspec.Struct, forbid_unknown_fields=True):
    aliases: dict[str, int]
    tags: dict[int, dict[str, str]]


class Labels(msgspec.Struct):
    """A model's aliases, the tags of its versions, and every change of either."""

    aliases: dict[str, int] = {}
    tags: dict[int, dict[str, str]] = {}
    removing: list[int] = []
    """The versions whose removal has begun, and which so can get no label."""
    history: list[msgspec.Raw] = []

    @classmethod
    def decode(cls, text: bytes) -> Labels:
        """Raises ValueError if `text` is damaged."""
        if text.startswith(b'{"checksum"'):
            return unsealed(text, cls)
        old = msgspec.json.decode(text, type=_FirstFormat)
        return cls(old.aliases, old.tags)

    def aliases_of(self, version: int) -> list[str]:
        return sorted(alias for alias, target in self.aliases.items() if target == version)

    def versions(self) -> set[int]:
        """All that have a label."""
        return {*self.aliases.values(), *self.tags}

    def events(self) -> list[LabelEvent]:
        """Oldest first."""
        return [msgspec.json.decode(event, type=LabelEvent) for event in self.history]

    def check_at(self, name: str, alias: str, expect: int | None) -> None:
        """Raise unless the alias points at the version `expect`, or with 0 does not exist."""
        if expect is not None and (found := self.aliases.get(alias, 0)) != expect:
            now, then = (f"at {name}@{number}" if number else "nowhere" for number in (found, expect))
            raise IngestError(
                Code.ALIAS_MOVED, f"{name}@{alias} points {now}, and was expected to point {then}"
            )

    def set_alias(self, alias: str, version: int, actor: str | None) -> None:
        if (previous := self.aliases.get(alias)) != version:
            self.aliases[alias] = version
            self._note(actor, "alias", version, alias=alias, previous=previous)

    def delete_alias(self, alias: str, actor: str | None) -> None:
        self._note(actor, "unalias", self.aliases.pop(alias), alias=alias)

    def set_tags(self, version: int, changes: dict[str, str | None], actor: str | None) -> None:
        before = self.tags.pop(version, {})
        if after := {key: value for key, value in (before | changes).items() if value is not None}:
            self.tags[version] = after
        if changed := {key: value for key, value in changes.items() if before.get(key) != value}:
            self._note(actor, "tag", version, tags=changed)

    def _note(self, actor: str | None, *fields: Any, **more: Any) -> None:
        event = LabelEvent(datetime.now(UTC), actor or local_user(), *fields, **more)
        self.history.append(msgspec.Raw(msgspec.json.encode(event)))


@contextmanager
def labelling_new(ref: str) -> Iterator[None]:
    """Has a failure to label the version that was just published say that it is stored all the same."""
    try:
        yield
    except IngestError as error:
        raise IngestError(error.code, f"{ref} is stored, but not labelled: {error.message}") from None
