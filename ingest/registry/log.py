"""Who changed a model, and when. It follows from the versions, tombstones and labels alone."""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Literal

import msgspec

from ingest.derivation import Variant
from ingest.errors import Code, IngestError
from ingest.plain import Plain
from ingest.registry.format.history import History
from ingest.registry.format.labels import LabelEvent
from ingest.registry.format.records import Act, Record, Tombstone

_LONG_AGO = datetime.min.replace(tzinfo=UTC)


class LogEntry(Plain, msgspec.Struct, frozen=True, kw_only=True):
    """One change of a model."""

    name: str
    action: Literal["publish", "remove", "alias", "unalias", "tag"]
    version: int
    time: datetime | None = None
    """None, as is the actor, if it was not recorded."""
    actor: str | None = None
    digest: str | None = None
    """The digest of a version that was published or removed."""
    alias: str | None = None
    previous: int | None = None
    """The version from which the alias moved."""
    tags: dict[str, str | None] = {}
    """The tags that were set, or with None deleted."""
    variant: Variant | None = None
    """How `derive` made a version that is still there, if it did."""


def whole_log(
    history: History, numbers: list[int], on_error: Callable[[IngestError], None] | None
) -> list[LogEntry]:
    def report(error: IngestError) -> None:
        if on_error is None or error.code is not Code.DAMAGED:
            raise error
        on_error(error)

    try:
        events = history.labels().events()
    except IngestError as error:
        report(error)
        events = []
    return log_of(history, numbers, events, lambda _, error: report(error))


def log_of(
    history: History,
    numbers: Iterable[int],
    events: Iterable[LabelEvent],
    on_damage: Callable[[int, IngestError], None],
) -> list[LogEntry]:
    """What became of these versions, among these changes of labels, oldest first."""

    def head(number: int) -> Record | Tombstone | None:
        if isinstance(found := history.head_or_damage(number), IngestError):
            on_damage(number, found)
            return None
        return found

    heads = filter(None, history.storage.map(head, numbers))
    entries = [entry for found in heads for entry in _life_of(history.name, found)]
    entries += [LogEntry(name=history.name, **msgspec.structs.asdict(event)) for event in events]
    return _in_order(entries)


def _life_of(name: str, head: Record | Tombstone) -> Iterator[LogEntry]:
    digest: str | None
    variant = None
    acts: dict[Literal["publish", "remove"], Act | None]
    if isinstance(head, Record):
        origin, number, digest = head.manifest.provenance, head.manifest.version, head.manifest.digest
        variant = None if origin.rebuilt_from else origin.variant
        acts = {"publish": Act(origin.time, origin.actor)}
    else:
        number, digest, acts = head.version, head.digest, {"publish": head.published, "remove": head.removed}
    for action, act in acts.items():
        known = msgspec.structs.asdict(act) if act else {}
        yield LogEntry(name=name, action=action, version=number, digest=digest, variant=variant, **known)


def _in_order(entries: list[LogEntry]) -> list[LogEntry]:
    """By time, except that no writer's clock puts a change before one that it must have followed."""
    last: dict[object, datetime] = {}
    placed = []
    for entry in sorted(entries, key=lambda entry: entry.action == "remove"):
        chains: list[object] = [entry.version]
        if entry.action != "remove":
            chains.append("versions" if entry.action == "publish" else "labels")
        moment = max(entry.time or _LONG_AGO, *(last.get(chain, _LONG_AGO) for chain in chains))
        last |= dict.fromkeys(chains, moment)
        placed.append((moment, entry))
    return [entry for _, entry in sorted(placed, key=lambda pair: pair[0])]
