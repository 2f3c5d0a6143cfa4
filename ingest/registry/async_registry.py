"""`ingest.AsyncRegistry`."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator
from pathlib import Path

import anyio

from ingest.registry.async_model import AsyncModel
from ingest.registry.awaiting import OnThreads, awaited, entered, listed
from ingest.registry.backend import Backend
from ingest.registry.following import INTERVAL, Follower
from ingest.registry.model import Model
from ingest.registry.registry import Registry
from ingest.registry.repository import Repository
from ingest.storage.parallel import Threads

_THREADS = 64  # its own, so that a bucket that hangs takes none from the rest of the program


class AsyncRegistry(OnThreads[Registry]):
    """`Registry` for asyncio, with the same arguments. It can also wrap one, which is then its `blocking`.

    Whatever may wait for a disk or a network is awaited, and can be cancelled.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Registry,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        token: str | None = None,
        verify: bool = True,
        timeout: float | None = None,
    ) -> None:
        if not isinstance(path, Registry):
            path = Registry(
                path,
                cache_dir=cache_dir,
                cache_bytes=cache_bytes,
                token=token,
                verify=verify,
                timeout=timeout,
            )
        elif (cache_dir, cache_bytes, token, timeout) != (None,) * 4 or not verify:
            raise TypeError("a Registry has its settings already, so AsyncRegistry takes none beside it")
        super().__init__(path, Threads(_THREADS, "registry"))

    @property
    def url(self) -> str:
        return self.blocking.url

    @property
    def path(self) -> Path:
        """The registry's folder."""
        return self.blocking.path

    @property
    def backend(self) -> Backend:
        """The blocking registry's own. It is internal, and its calls block."""
        return self.blocking.backend

    @property
    def repository(self) -> Repository:
        """The blocking registry's own. It is internal, and its calls block."""
        return self.blocking.repository

    async def open(self, ref: str) -> AsyncModel:
        """The version that `ref` names now. Only its manifest is read."""
        return AsyncModel(await self.run(self.blocking.open, ref), self._threads)

    async def follow(self, ref: str, *, interval: float = INTERVAL) -> AsyncGenerator[AsyncModel, None]:
        """`Registry.follow`, for `async for`. It takes no thread between two polls."""
        follower = Follower(self.repository, ref, interval)
        while True:
            if version := await self.run(follower.poll):
                yield AsyncModel(Model(version), self._threads)
            else:
                await anyio.sleep(follower.interval)

    create = awaited(Registry.create)
    check = awaited(Registry.check)
    temporary_folder = entered(Registry.temporary_folder)
    versions = awaited(Registry.versions)
    list = listed(Registry.list)
    rows = awaited(Registry.rows)
    fits = awaited(Registry.fits)
    related = awaited(Registry.related)
    usage = awaited(Registry.usage)
    catalogue = awaited(Registry.catalogue)
    labels = awaited(Registry.labels)
    aliases = awaited(Registry.aliases)
    log = awaited(Registry.log)
    alias = awaited(Registry.alias)
    rollback = awaited(Registry.rollback)
    unalias = awaited(Registry.unalias)
    tag = awaited(Registry.tag)
    remove = awaited(Registry.remove)
    reset_labels = awaited(Registry.reset_labels)
    prune = awaited(Registry.prune)
    gc = awaited(Registry.gc)
    compact = awaited(Registry.compact)
    verify = awaited(Registry.verify)
    diff = awaited(Registry.diff)
    rebuild = awaited(Registry.rebuild)
    copy = awaited(Registry.copy)
    mirror = awaited(Registry.mirror)
    restore = awaited(Registry.restore)
