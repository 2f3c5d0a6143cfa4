"""Runs a pipeline's jobs on a Dask cluster.

A worker reads a source itself if it has the client's files. Any other source is shipped.
A Dask worker keeps a `LocalRunner` of its own, so a model that crashes or hangs does not take it down.
"""

import asyncio
import logging
import pickle
import uuid
from collections import Counter
from concurrent.futures import CancelledError
from contextlib import AsyncExitStack, suppress
from typing import Any

import anyio
import distributed

from ingest import Code, IngestError, Outcome
from ingest.job.job import Job
from ingest.pipeline.local_runner import LocalRunner
from ingest.pipeline.runner import Runner, source_to_send
from ingest.pipeline.shipment import InPlace, Shipment, run_elsewhere
from ingest.processes.cores import usable_cores
from ingest.processes.pool import WorkerPool
from ingest.progress import OnProgress, PhaseBegun
from ingest.version import VERSION

_FIRST_WORKER_SECONDS = 60
_CHECK_SECONDS = 1
_CLOSE_SECONDS = 30

# On a Dask worker, by the fingerprint of the registered operators, which a process cannot forget again.
_runners: dict[str, LocalRunner] = {}
_running: Counter[str] = Counter()


async def _run_remotely(client_release: str, pickled: bytes) -> Outcome | IngestError | None:
    """None if the source must be shipped first."""
    if client_release != VERSION:
        problem = f"a Dask worker has onnx-ingest {VERSION}, and this machine has {client_release}"
        return IngestError(Code.CLUSTER_UNAVAILABLE, problem)
    sent: InPlace | Shipment = pickle.loads(pickled)
    key = sent.job.operators.fingerprint
    if key not in _runners:
        _runners[key] = LocalRunner(distributed.get_worker().state.nthreads)
    _running[key] += 1
    try:
        while unused := [other for other in _runners if not _running[other]]:
            await _runners.pop(unused[0]).aclose()
        # Without this, a worker that lacks the registry's folder would make one and publish there.
        await anyio.to_thread.run_sync(sent.job.registry.check)
        return await sent.run(_runners[key])
    except IngestError as error:
        return error
    finally:
        _running[key] -= 1


class ClusterRunner(Runner):
    """The runner on the Dask scheduler at `address`, or on a cluster of its own for the address `local`."""

    def __init__(self, address: str, jobs: int | None = None) -> None:
        self._address = address
        self._wanted = jobs
        self._stack = AsyncExitStack()
        self._scans = WorkerPool(usable_cores())  # to find the data files that each model names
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
        # Keep a second task queued for each thread, unless the user has set `jobs`.
        self._limit = anyio.Semaphore(self._wanted or 2 * self.jobs)

    async def run(self, job: Job, listener: OnProgress | None) -> Outcome:
        async with self._limit:
            if listener:
                listener(PhaseBegun("on the cluster"))
            return await run_elsewhere(job, await source_to_send(job, self._scans), self._outcome)

    async def _outcome(self, sent: InPlace | Shipment) -> Outcome | None:
        try:
            outcome = await self._submit(pickle.dumps(sent))
        except distributed.KilledWorker as error:
            raise IngestError(Code.WORKER_CRASHED, "each Dask worker that took the model died") from error
        except (CancelledError, OSError, RuntimeError, distributed.client.ClosedClientError) as error:
            raise self._unavailable(error) from error
        if isinstance(outcome, IngestError):
            raise outcome
        return outcome

    async def _submit(self, pickled: bytes) -> Outcome | IngestError | None:
        self._check_connected()
        key = f"onnx-ingest-{uuid.uuid4().hex}"
        future = self._client.submit(_run_remotely, VERSION, pickled, key=key, pure=False)
        waiting: asyncio.Future[Outcome | IngestError | None] = asyncio.ensure_future(future)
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
