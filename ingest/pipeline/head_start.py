"""Lets a program's workers load while the program itself still does."""

from ingest.processes.cores import usable_cores
from ingest.processes.launching import fork_ahead

WORK = "ingest.pipeline.work"
"""What a pipeline's workers import."""


def start_workers_ahead(jobs: int | None) -> None:
    """For a program that is about to open a `Pipeline`, and has loaded no code but ours."""
    fork_ahead(WORK, jobs or usable_cores())
