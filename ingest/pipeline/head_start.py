"""Starts workers early, so that they import their modules while the program imports its own."""

from ingest.processes.cores import usable_cores
from ingest.processes.launch import fork_ahead

WORKER_IMPORTS = "ingest.job.drafts"
"""The module that a pipeline's workers import before they take a job."""


def start_workers_ahead(jobs: int | None) -> None:
    """Call this before opening a `Pipeline`. It forks, so the process must have run no code but ours."""
    fork_ahead(WORKER_IMPORTS, jobs or usable_cores())
