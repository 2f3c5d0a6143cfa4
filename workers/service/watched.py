"""Runs the watcher, and shows its work as jobs."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from ingest import Pipeline, events
from ingest.errors import printable
from ingest.tasks import background
from workers.config import Settings
from workers.logs import log
from workers.service.board import Board, ended, new_job
from workers.service.jobs import Jobs
from workers.service.schema import Job, Status
from workers.watch import watch

_REPORT_SECONDS = 2
_LOOK_SECONDS = 2  # between checks of whether the files of failed jobs still exist


@asynccontextmanager
async def watching(
    folder: str, settings: Settings, pipeline: Pipeline, board: Board, jobs: Jobs
) -> AsyncIterator[None]:
    """A file known to be unchanged makes no job. Work that the watcher discards shows as cancelled."""
    sources: dict[int, str] = {}
    under_way: dict[int, Job] = {}
    unreported: dict[str, Job] = {}
    unsuccessful: dict[str, dict[Status, str]] = {}
    """By source, the ids of its last failed and its last cancelled job."""

    def job_for(name: str, source: str) -> Job:
        return new_job(printable(name), printable(source), "watched", bundle=settings.bundle)

    def on_event(event: events.Event) -> None:
        if isinstance(event, events.Queued):
            sources[event.job] = event.source
            return
        if isinstance(event, events.Phase) and event.job not in under_way:
            under_way[event.job] = job_for(event.name, sources[event.job])
        if job := under_way.get(event.job):
            board.advance(job, event)
        if isinstance(event, events.Finished):
            source = sources.pop(event.job)
            if job := under_way.pop(event.job, None):
                unreported[source] = job
                if event.result.error:
                    tasks.start_soon(cancel_unless_reported, source, job)

    async def cancel_unless_reported(source: str, job: Job) -> None:
        await anyio.sleep(_REPORT_SECONDS)
        if unreported.get(source) is job:
            del unreported[source]
        if job.id in board.jobs and not board.jobs[job.id].finished:
            await finish(source, ended(job, None))

    async def finish(source: str, job: Job) -> None:
        if job.status in ("failed", "cancelled"):
            earlier = unsuccessful.setdefault(source, {})
            board.outdate(earlier.get(job.status, ""))
            earlier[job.status] = job.id
        await jobs.finish(job)

    def outdate(source: str) -> None:
        for identity in unsuccessful.pop(source, {}).values():
            board.outdate(identity)

    async def outdate_deleted() -> None:
        def deleted(paths: list[str]) -> list[str]:
            return [path for path in paths if not os.path.lexists(path)]

        while True:
            await anyio.sleep(_LOOK_SECONDS)
            for source in await anyio.to_thread.run_sync(deleted, [*unsuccessful]) if unsuccessful else ():
                outdate(source)

    async def report() -> None:
        async for result in watcher:
            if result.error:  # nobody waits for this job, as the sender of an upload does
                log.warning(result.error.message, model=result.name, code=str(result.error.code))
            outdate(result.source)
            if not result.skipped:
                job = unreported.pop(result.source, None) or job_for(result.name, result.source)
                await finish(result.source, ended(job, result))

    async with (
        background() as tasks,
        watch(
            pipeline,
            folder,
            settings.watch,
            prefix=settings.prefix,
            include=settings.include,
            exclude=settings.exclude,
            on_event=on_event,
            bundle=settings.bundle,
        ) as watcher,
        background() as reporting,
    ):
        reporting.start_soon(report)
        reporting.start_soon(outdate_deleted)
        yield
