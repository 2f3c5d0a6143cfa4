"""Follows a ref, and switches the link to each version that it names."""

import gc
from collections.abc import Callable
from functools import partial

import anyio

from ingest import AsyncRegistry, Code, IngestError, Manifest
from ingest.errors import as_ingest_error
from ingest.tasks import background
from workers.exports import Export
from workers.follow.link import Link

_FINAL = (Code.UNSUPPORTED, Code.INVALID_OPTION, Code.LIMIT_EXCEEDED, Code.NO_ORIGINAL, Code.DATA_OUTSIDE)
"""The failures that follow from the version and the flags alone. All others are tried again."""
_LONGEST_PAUSE = 240


async def keep_link(
    registry: AsyncRegistry,
    ref: str,
    link: Link,
    export: Export,
    interval: float,
    on_ready: Callable[[Manifest, bool], None],
    on_error: Callable[[IngestError], None],
) -> None:
    """Run until cancelled. `on_ready` is told, on a thread, where the link is and whether it has moved."""

    def switch(manifest: Manifest) -> None:
        # Anew for each try, since a model keeps what it has read.
        model = registry.blocking.open(manifest.ref)
        write = partial(export.write_into, model)
        on_ready(manifest, link.switch(str(manifest.version), export.key(manifest), write))

    async def deploy(manifest: Manifest) -> None:
        reported, pause = None, 1
        while True:
            try:
                return await registry.run(switch, manifest)
            except BrokenPipeError:
                raise
            except Exception as failure:
                error = as_ingest_error(failure, manifest.name)
            finally:
                gc.collect()  # a graph has cycles, and an idle process would keep it for ever
            if error.code is not reported:
                reported, pause = error.code, 1
                on_error(IngestError(error.code, f"cannot switch to {manifest.ref}: {error.message}"))
            if error.code in _FINAL:
                return None
            # A try of a damaged version may download all of it again.
            await anyio.sleep(interval if error.code is Code.UNAVAILABLE else pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    models = registry.follow(ref, interval=interval)
    model = await anext(models)
    while True:
        async with background() as tasks:  # so a rollback need not wait for the download of what it undoes
            tasks.start_soon(deploy, model.manifest)
            model = await anext(models)
