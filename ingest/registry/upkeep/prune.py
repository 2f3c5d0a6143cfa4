"""Removes old versions."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from ingest.cancellation import with_checkpoints
from ingest.errors import Code, IngestError
from ingest.registry.format.history import History
from ingest.registry.upkeep.accounts import account_of
from ingest.tensor_store.arrays import damaged


@dataclass
class Pruning:
    """The rule of one `prune`, and its way to remove versions."""

    keep: int
    older_than: float | None
    remove: Callable[[str, list[int]], object] | None
    """Removes all of these versions or none, and fails if one has an alias. A dry run has None."""
    one_by_one: bool
    suspects: set[str]
    """The arrays that were found damaged."""

    def __post_init__(self) -> None:
        for name, value in (("keep", self.keep), ("older_than", self.older_than or 0)):
            if not value >= 0:
                raise IngestError(Code.INVALID_OPTION, f"`{name}` must be 0 or more, not {value}")

    def run(
        self,
        histories: Iterable[History],
        on_removed: Callable[[str], None] | None,
        on_error: Callable[[IngestError], None] | None,
    ) -> list[str]:
        refs = []
        for history in with_checkpoints(histories):
            try:
                for number in self._removed(history):
                    refs.append(f"{history.name}@{number}")
                    if on_removed is not None:
                        on_removed(refs[-1])
            except IngestError as error:
                if on_error is None or error.code is not Code.DAMAGED:
                    raise
                on_error(error)
        return refs

    def _removed(self, history: History) -> Iterator[int]:
        waiting = self._expired(history)
        while waiting:
            some = waiting[:1] if self.one_by_one else waiting
            try:
                if self.remove is not None:
                    self.remove(history.name, some)
            except IngestError as error:
                if error.code is not Code.ALIASED:
                    raise
                waiting = self._expired(history)  # one of them has just got an alias
            else:
                yield from some
                waiting = waiting[len(some) :]

    def _expired(self, history: History) -> list[int]:
        """Oldest first. Damage or loss raises, as it may hide an alias or spoil the versions that stay."""
        if len(history.numbers()) <= (keep := max(self.keep, 1)):
            return []
        account = account_of(history)
        for problem in account.problems:
            raise IngestError(Code(problem.code), problem.message)
        live = [record.manifest for record in account.records]
        aliased, now = set(history.labels().aliases.values()), datetime.now(UTC)
        ages = {old.version: (now - old.provenance.time) / timedelta(days=1) for old in live[:-keep]}
        expired = {
            number
            for number, days in ages.items()
            if number not in aliased and (self.older_than is None or days > self.older_than)
        }
        for record in account.records if expired else ():
            if record.manifest.version not in expired and (found := self.suspects.intersection(record.holds)):
                raise damaged(min(found), f"of {record.manifest.ref} was found damaged")
        return sorted(expired)
