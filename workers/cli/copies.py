"""The commands that work between two registries."""

import os
from collections import Counter
from functools import partial

import click

from ingest import IngestError, MirrorStep, Registry, Result
from ingest.registry.format.names import check_alias, check_name
from workers.cli.common import FAILED, command
from workers.cli.output import note, plural, report_error, say, say_json, size
from workers.config import Settings

_to = click.option(
    "--to", required=True, metavar="REGISTRY", help="A folder, or the URL of another registry."
)


def _other(settings: Settings, place: str) -> Registry:
    return settings.open_registry(os.path.expanduser(place), os.environ.get("ONNX_INGEST_TO_TOKEN"))


@command()
@click.argument("refs", metavar="REF...", nargs=-1, required=True)
@_to
@click.option("--name", metavar="N", help="The model's name there.")
@click.option("--alias", "aliases", multiple=True, metavar="A", help="Point this alias at each copy.")
def copy(
    settings: Settings,
    as_json: bool,
    refs: tuple[str, ...],
    to: str,
    name: str | None,
    aliases: tuple[str, ...],
) -> int:
    """Publish versions in another registry, with their tags."""
    from workers.cli.reporter import Reporter

    if name is not None:
        check_name(name)
        if len({ref.partition("@")[0] for ref in refs}) > 1:
            raise click.UsageError("--name takes versions of one model")
    for alias in aliases:
        check_alias(alias)
    source, target, reporter = settings.open_registry(), _other(settings, to), Reporter(settings, as_json)
    source.check()
    for ref in dict.fromkeys(refs):
        try:
            outcome = source.copy(ref, target, name=name, aliases=aliases, policy=settings.policy)
        except IngestError as error:
            reporter.report(Result.failure(ref, name or ref.partition("@")[0], error))
        else:
            reporter.report(outcome.result(ref))
    reporter.summarize()
    return FAILED if reporter.tally.failures else 0


@command()
@_to
def mirror(settings: Settings, as_json: bool, to: str) -> int:
    """Bring a whole copy of the registry up to date."""
    target, counts = _other(settings, to), Counter[str]()
    settings.open_registry().mirror(target, on_step=partial(_report, as_json, counts))
    state = f"lacks {plural(counts['failed'], 'change')}" if counts["failed"] else "is up to date"
    note(
        f"{target.url} {state}: {plural(counts['copied'], 'version')} copied, {size(counts['bytes'])} stored"
    )
    return FAILED if counts["failed"] else 0


@command()
@click.option("--from", "backup", required=True, metavar="DIR|URL", help="A mirror of the registry.")
def restore(settings: Settings, as_json: bool, backup: str) -> int:
    """Repair what is damaged or lost, from a mirror."""
    counts = Counter[str]()
    steps = settings.open_registry().restore(
        _other(settings, backup), on_step=partial(_report, as_json, counts)
    )
    repairs = plural(len(steps) - counts["failed"], "repair")
    note(f"made {repairs}, and left {plural(counts['failed'], 'problem')}")
    return FAILED if counts["failed"] else 0


def _report(as_json: bool, counts: Counter[str], step: MirrorStep) -> None:
    counts.update({step.status: 1, "bytes": step.new_bytes})
    if as_json:
        error = step.error and {"code": str(step.error.code), "message": step.error.message}
        row = {"name": step.name, "version": step.version, "status": step.status}
        say_json({**row, "new_bytes": step.new_bytes, "error": error})
    elif step.error:
        report_error(step.error)
    else:
        say(f"{step.status:<9} {step.name}{f'@{step.version}' if step.version else ''}")
