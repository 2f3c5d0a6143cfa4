"""What a worker is asked to do for a job.

The caller's process imports this too, and starts much sooner without NumPy and the phases. So each task
imports them only when it runs, in a worker that has loaded them in advance.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from ingest.processes.host import Host
from ingest.progress import Progress

if TYPE_CHECKING:
    from ingest.job.job import Job
    from ingest.job.source import Source
    from ingest.registry.commit import Draft

_BATCH_SECONDS = 0.25  # what a batch has not reached by then is better shared out among the workers


def draft_job(job: Job, lease: str, host: Host) -> Draft:
    from ingest.job.drafts import make_draft

    return make_draft(job, lease, host)


def list_files(job: Job, host: Host) -> Source:
    """The job's source with all its data files listed, so that it can be sent to another machine."""
    from ingest.job.files import with_all_files

    return with_all_files(job.source, job.options)


class Recorder(Host):
    """Keeps the progress of a job in a batch, which is reported only if the job succeeds there."""

    def __init__(self) -> None:
        self.progress: list[Progress] = []

    def report(self, progress: Progress) -> None:
        self.progress.append(progress)


def draft_batch(
    jobs: Sequence[Job], lease: str, with_progress: bool, host: Host
) -> dict[int, tuple[Draft, list[Progress]]]:
    """The drafts of those small jobs that succeed in time, by index, each with its reports."""
    deadline, drafts = time.monotonic() + _BATCH_SECONDS, {}
    for index, job in enumerate(jobs):
        # Without a local path, a model with data files fails here and runs alone, as those may be large.
        small = msgspec.structs.replace(job, source=msgspec.structs.replace(job.source, local_path=None))
        with suppress(Exception):  # the error is reported when the job is run again alone
            draft = draft_job(small, lease, recorder := Recorder())
            drafts[index] = draft, recorder.progress if with_progress else []
        if time.monotonic() > deadline:
            break
    return drafts
