"""All that can change about a model, and how it came to be. docs/formats.md specifies it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias

import msgspec

from ingest.errors import Code, IngestError
from ingest.options import strings
from ingest.registry.format.manifest import local_user
from ingest.registry.format.names import check_alias, check_tag

Force: TypeAlias = bool | tuple[str, ...]
"""Which aliases a removal may delete with their version: any, none, or these."""
TagValues: TypeAlias = Mapping[str, str | None]
"""Values by key. None stands for no such tag."""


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


class Labels(msgspec.Struct):
    """A model's aliases, the tags of its versions, and every change of either."""

    aliases: dict[str, int] = {}
    tags: dict[int, dict[str, str]] = {}
    removing: list[int] = []
    """The versions whose removal has begun, and which so can get no label."""
    history: list[msgspec.Raw] = []
    offset: int = 0
    """Accepting a loss raises it above every earlier `revision`."""

    @property
    def revision(self) -> int:
        """It grows with each change, so that the journal can tell old labels from the current ones."""
        return self.offset + len(self.history)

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

    def check_tags(self, name: str, version: int, changes: TagValues, expect: TagValues) -> None:
        """Raise unless each tag in `expect` has that value, or already its new one, as after a retry."""
        for key, expected in expect.items():
            if (found := self.tags.get(version, {}).get(key)) not in (expected, changes[key]):
                change = f"deleted the tag {key}" if found is None else f"set the tag {key}={found}"
                raise IngestError(Code.TAG_CHANGED, f"someone has {change} of {name}@{version} meanwhile")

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


class NewLabels(msgspec.Struct, frozen=True):
    """The aliases and tags that a model gets as it is added, and who gives them."""

    aliases: tuple[str, ...] = ()
    tags: dict[str, str] = {}
    actor: str | None = None

    @classmethod
    def checked(cls, aliases: Iterable[str], tags: Mapping[str, str] | None, actor: str | None) -> NewLabels:
        labels = cls(strings(aliases), dict(tags or {}), actor)
        for alias in labels.aliases:
            check_alias(alias)
        for key, value in labels.tags.items():
            check_tag(key, value)
        return labels

    def __bool__(self) -> bool:
        return bool(self.aliases or self.tags)


NO_LABELS = NewLabels()


@contextmanager
def after_publishing(ref: str) -> Iterator[None]:
    """Makes a failure to label a version that was just published say that it is stored all the same."""
    try:
        yield
    except IngestError as error:
        raise IngestError(error.code, f"{ref} is stored, but not labelled: {error.message}") from None
