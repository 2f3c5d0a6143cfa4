"""Commits the drafts of several jobs together, on a thread, while the workers go on to other models."""

import asyncio
from collections.abc import Sequence
from contextvars import Context, copy_context
from functools import partial

import anyio

from ingest.errors import IngestError
from ingest.registry.commit import Draft, commit
from ingest.registry.outcome import Outcome
from ingest.registry.repository import WritableRepository
from ingest.tasks import outlasting, start_in_thread

_LOCAL_COMMITS = 1  # at once: more would only compete for the GIL
_REMOTE_COMMITS = 8


class _Group:
    """The drafts that go into one commit."""

    def __init__(self) -> None:
        self.drafts: dict[int, Draft] = {}
        """The keys are the drafts' `id`."""
        self.contexts: list[Context] = []
        """The context of each task that has handed drafts in."""
        self.outcomes: asyncio.Future[dict[int, Outcome | IngestError]] | None = None
        """None until the commit has begun."""


class Committer:
    """Commits to one registry. Drafts that arrive during a commit share the next one, and so its syncs."""

    def __init__(self, repository: WritableRepository) -> None:
        self._repository = repository
        self._turns = anyio.Semaphore(_REMOTE_COMMITS if repository.storage.is_remote else _LOCAL_COMMITS)
        self._next = _Group()

    async def commit(self, drafts: Sequence[Draft]) -> list[Outcome | IngestError]:
        """If the call is cancelled before its group's commit has begun, these drafts are not committed."""
        group, own = self._next, {id(draft): draft for draft in drafts}
        group.drafts |= own
        group.contexts.append(copy_context())
        try:
            async with self._turns:
                if group.outcomes is None:
                    self._next = _Group()
                    group.outcomes = start_in_thread(partial(self._commit, group), _common(group.contexts))
                    await outlasting(group.outcomes)
        finally:
            if group.outcomes is None:
                group.drafts = {key: draft for key, draft in group.drafts.items() if key not in own}
            else:
                await outlasting(group.outcomes)  # the caller's lease must last until then
        return [group.outcomes.result()[key] for key in own]

    def _commit(self, group: _Group) -> dict[int, Outcome | IngestError]:
        return dict(zip(group.drafts, commit(self._repository, [*group.drafts.values()]), strict=True))


def _common(contexts: Sequence[Context]) -> Context:
    """What all these contexts agree on, so that no log record about one call has the fields of another."""
    common = Context()
    for variable, value in contexts[0].items():
        if all(variable in other and other[variable] is value for other in contexts):
            common.run(variable.set, value)
    return common
