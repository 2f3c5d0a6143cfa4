"""Publishes the versions that workers have written, in groups, while the workers go on to other models."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

import anyio
import msgspec

from ingest.errors import IngestError
from ingest.pipeline import receipts
from ingest.pipeline.events import Result
from ingest.pipeline.orders import Unpublished
from ingest.registry.publishing import publish
from ingest.registry.registry import Registry
from ingest.tasks import outlasting

GROUP_SIZE = 32
_GATHER_SECONDS = 0.1


class _Group:
    def __init__(self) -> None:
        self.members: dict[int, Unpublished] = {}
        self.closed = anyio.Event()
        self.results: asyncio.Future[dict[int, Result | IngestError]]


class Publisher:
    """Gathers finished versions for a moment, and publishes each group with one round of syncs."""

    def __init__(self) -> None:
        self._gathering: dict[str, _Group] = defaultdict(_Group)

    async def publish(
        self, registry: Registry, written: Sequence[Unpublished], *, more_to_come: bool
    ) -> list[Result | IngestError]:
        """If the call is cancelled before its group closes, these versions are not published."""
        group, own = self._gathering[registry.url], {id(each): each for each in written}
        group.members |= own
        try:
            if more_to_come and len(group.members) < GROUP_SIZE:
                with anyio.move_on_after(_GATHER_SECONDS):
                    await group.closed.wait()
            if not group.closed.is_set():
                del self._gathering[registry.url]
                loop = asyncio.get_running_loop()
                group.results = loop.run_in_executor(None, _publish, registry, group.members)
                group.closed.set()
        finally:
            if group.closed.is_set():
                await outlasting(group.results)  # the job's lease must last until then
            else:
                group.members = {key: each for key, each in group.members.items() if key not in own}
        return [group.results.result()[key] for key in own]


def _publish(registry: Registry, members: dict[int, Unpublished]) -> dict[int, Result | IngestError]:
    results: dict[int, Result | IngestError] = {}
    places = publish(registry.catalog, [written.version for written in members.values()])
    for (key, written), placed in zip(members.items(), places, strict=True):
        if isinstance(placed, IngestError):
            results[key] = placed
        elif placed.is_new:
            receipts.keep(registry, written.receipt, written.version.name, placed.version, written.version)
            results[key] = msgspec.structs.replace(written.result, version=placed.version)
        else:
            results[key] = msgspec.structs.replace(
                written.result, version=placed.version, status="unchanged", saved_bytes=0
            )
    return results
