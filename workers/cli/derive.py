"""`onnx-ingest derive`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from ingest import IngestError, Result
from ingest.derivation import COMPUTE, FLOAT16_BOUND, WEIGHTS
from ingest.events import Event, Finished
from ingest.pipeline.head_start import start_workers_ahead
from workers.cli.common import WRONG_CALLS, command, inputs_flag, label_flags, parse_tags, part_flag
from workers.config import Settings, parse_dims

if TYPE_CHECKING:
    from ingest import Pipeline
    from ingest.pipeline.call import OnEvent


@command()
@click.argument("ref")
@click.option("--name", required=True, metavar="N", help="The variant's own name.")
@part_flag
@click.option("--cut-from", multiple=True, metavar="VALUE", help="Make this value an input.")
@click.option("--cut-at", multiple=True, metavar="VALUE", help="Make this value an output.")
@click.option("--rename", "renames", multiple=True, metavar="OLD=NEW", help="Rename an input or an output.")
@click.option("--dim", "sizes", multiple=True, metavar="NAME=SIZE", help="Give a symbolic input dim a size.")
@click.option("--compute", type=click.Choice(COMPUTE), help="The precision of products, and of weights.")
@click.option("--weights", type=click.Choice(WEIGHTS), help="How weights are stored.")
@click.option(
    "--max-error",
    type=click.FloatRange(0),
    metavar="E",
    help=f"Keep nodes at a higher precision until this holds.  [default: {FLOAT16_BOUND} for float16]",
)
@inputs_flag
@click.option("--check/--no-check", default=True, help="Measure the error before publishing.  [default: yes]")
@label_flags
def derive(
    settings: Settings,
    as_json: bool,
    ref: str,
    name: str,
    renames: tuple[str, ...],
    sizes: tuple[str, ...],
    tags: tuple[str, ...],
    **arguments: Any,
) -> int:
    """Publish a variant of a version: cut, renamed, with fixed dims or at a lower precision."""
    arguments |= {
        "rename": _parse_renames(renames),
        "dims": parse_dims(sizes, "--dim"),
        "tags": parse_tags(tags),
    }
    if not settings.scheduler and not settings.plugins:
        start_workers_ahead(settings.jobs)
    import anyio

    from workers.cli.reporter import Reporter
    from workers.cli.run import run_pipeline

    async def work(pipeline: Pipeline, on_event: OnEvent | None) -> None:
        def listen(event: Event) -> None:
            if on_event:
                on_event(event)
            if isinstance(event, Finished):
                reporter.report(event.result)

        try:
            await pipeline.derive(ref, name, on_event=listen, **arguments)
        except IngestError as error:
            if reporter.tally.failures:  # its job has reported it
                return
            if error.code in WRONG_CALLS:
                raise
            reporter.report(Result.failure(ref, name, error))

    reporter = Reporter(settings, as_json)
    return anyio.run(run_pipeline, settings, reporter, work, "interrupted")


def _parse_renames(pairs: tuple[str, ...]) -> dict[str, str]:
    names: dict[str, str] = {}
    for old, equals, new in (pair.partition("=") for pair in pairs):
        if not equals:
            raise click.UsageError(f"{old!r} is not OLD=NEW")
        if names.setdefault(old, new) != new:
            raise click.UsageError(f"{old!r} is given two new names")
    return names
