"""Runs a pipeline's jobs on a Dask cluster.

With a registry in a folder, that and the sources must have the same paths on every machine.
A Dask worker keeps a `LocalRunner` of its own, so a model that crashes or hangs does not take it down.
"""

import asyncio
import logging
import pickle
import time
import uuid
from collections import Counter
from concurrent.futures import CancelledError
from contextlib import AsyncExitStack, nullcontext, suppress
from typing import Any

import anyio
import distributed

from ingest import Code, IngestError, Result
from ingest.toolkit import (
    VERSION,
    LocalRunner,
    OnProgress,
    Order,
    Parcel,
    PhaseBegun,
    WorkerPool,
    shipping,
    usable_cores,
)

_FIRST_WORKER_SECONDS = 60
_CHECK_SECONDS = 1
_CLOSE_SECONDS = 30

# On a Dask worker, by the fingerprint of the registered operators, which a process cannot forget again.
_pools: dict[str, LocalRunner] = {}
_running: Counter[str] = Counter()


async def _run_remotely(client_release: str, pickled: bytes) -> Result | IngestError | None:
    """None if the source must be shipped first."""
    if client_release != VERSION:
        problem = f"a Dask worker has onnx-ingest {VERSION}, and this machine has {client_release}"
        return IngestError(Code.CLUSTER_UNAVAILABLE, problem)
    order, source = pickle.loads(pickled)
    if source is not None and not isinstance(source, Parcel) and source != shipping.likeness(order):
        return None
    key = order.operators.fingerprint
    if key not in _pools:
        _pools[key] = LocalRunner(distributed.get_worker().state.nthreads)
    _running[key] += 1
    try:
        while unused := [other for other in _pools if not _running[other]]:
            await _pools.pop(unused[0]).aclose()
        async with (
            shipping.unpacked(order, source) if isinstance(source, Parcel) else nullcontext(order) as local
        ):
            return await _pools[key].run(local, lambda _: None)
    except IngestError as error:
        return error
    finally:
        _running[key] -= 1


class ClusterRunner:
    """A `Runner` on the scheduler at `address`, or on a cluster of its own for the address `local`."""

    def __init__(self, address: str, jobs: int | None = None) -> None:
        self._address = address
        self._wanted = jobs
        self._stack = AsyncExitStack()
        self._scans = WorkerPool(usable_cores())  # it starts a process only for a source that is shipped
        self._stack.push_async_callback(self._scans.aclose)

    async def start(self) -> None:
        _quieten_dask()
        dask: Any = distributed  # its functions are only partly annotated
        try:
            target = self._address
            if target == "local":
                cluster = dask.LocalCluster(
                    n_workers=self._wanted or usable_cores(),
                    threads_per_worker=1,
                    memory_limit=0,
                    silence_logs=logging.CRITICAL,
                    preload=["import os\nos.setpgrp()\n"],  # out of reach of the terminal's Ctrl-C
                    asynchronous=True,
                    # Dask's defaults listen on every interface.
                    processes=True,
                    host="127.0.0.1",
                    dashboard_address=None,
                    scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                )
                target = await self._stack.enter_async_context(cluster)
            client = dask.Client(target, asynchronous=True, set_as_default=False)
            self._client = await self._stack.enter_async_context(client)
            await client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
            threads: int = sum((await client.nthreads()).values())
        except ValueError as error:
            raise IngestError(Code.INVALID_OPTION, f"the scheduler {self._address!r}: {error}") from error
        except (OSError, RuntimeError) as error:
            raise self._unavailable(error) from error
        self.jobs = self._wanted or max(threads, 1)
        # One more task for each thread waits on the scheduler, unless the user has set a number.
        self._places = anyio.Semaphore(self._wanted or 2 * self.jobs)

    async def run(self, order: Order, on_progress: OnProgress) -> Result:
        async with self._places:
            on_progress(PhaseBegun("on the cluster"))
            started_ns, parcel = time.time_ns(), None
            is_shared = order.registry.catalog.storage.path is not None
            if (result := await self._result(order, None if is_shared else shipping.likeness(order))) is None:
                async with shipping.shipped(order, self._scans) as parcel:
                    result = await self._result(order, parcel)
        assert result is not None
        if is_shared:
            return result
        return await anyio.to_thread.run_sync(shipping.received, order, result, parcel, started_ns)

    async def _result(self, order: Order, source: object) -> Result | None:
        try:
            outcome = await self._outcome(pickle.dumps((order, source)))
        except distributed.KilledWorker as error:
            raise IngestError(Code.WORKER_CRASHED, "each Dask worker that took the model died") from error
        except (CancelledError, OSError, RuntimeError, distributed.client.ClosedClientError) as error:
            raise self._unavailable(error) from error
        if isinstance(outcome, IngestError):
            raise outcome
        return outcome

    async def _outcome(self, pickled: bytes) -> Result | IngestError | None:
        self._check_connected()
        key = f"onnx-ingest-{uuid.uuid4().hex}"
        future = self._client.submit(_run_remotely, VERSION, pickled, key=key, pure=False)
        waiting: asyncio.Future[Result | IngestError | None] = asyncio.ensure_future(future)
        try:
            while not (await asyncio.wait([waiting], timeout=_CHECK_SECONDS))[0]:
                self._check_connected()
            return waiting.result()
        finally:
            waiting.cancel()
            future.release()

    def _check_connected(self) -> None:
        """A task that is submitted while the client tries to reconnect may never be answered."""
        if self._client.status != "running":
            raise ConnectionError("the connection to the scheduler is lost")

    async def aclose(self) -> None:
        with suppress(OSError), anyio.move_on_after(_CLOSE_SECONDS):  # the scheduler may be gone
            await self._stack.aclose()

    def _unavailable(self, error: BaseException) -> IngestError:
        return IngestError(Code.CLUSTER_UNAVAILABLE, f"cannot use the cluster at {self._address}: {error}")


def _quieten_dask() -> None:
    """Dask gives its logger a handler and a level of its own when it is imported."""
    logger = logging.getLogger("distributed")
    logger.handlers.clear()
    logger.propagate = True
    logger.setLevel(logging.WARNING)
