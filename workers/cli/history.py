"""The commands that show and shorten a model's history."""

import click

from ingest import IngestError, LogEntry
from workers.cli.common import FAILED, command, status_after
from workers.cli.output import note, plural, report_error, say, say_json, say_table
from workers.config import Settings


@command()
@click.argument("name")
def log(settings: Settings, as_json: bool, name: str) -> int:
    """Show who changed a model, and when."""
    errors: list[IngestError] = []
    entries = settings.open_registry().log(name, on_error=errors.append)
    if as_json:
        for entry in entries:
            say_json(entry)
    else:
        say_table([_time(entry), entry.actor or "?", _deed(entry)] for entry in entries)
    return status_after(errors)


def _time(entry: LogEntry) -> str:
    return f"{entry.time:%Y-%m-%d %H:%M:%S} UTC" if entry.time else "?"


def _deed(entry: LogEntry) -> str:
    ref = f"{entry.name}@{entry.version}"
    match entry.action:
        case "alias" if entry.previous:
            return f"moved {entry.alias} from {entry.name}@{entry.previous} to {ref}"
        case "alias":
            return f"pointed {entry.alias} at {ref}"
        case "unalias":
            return f"deleted the alias {entry.alias} of {ref}"
        case "tag":
            tags = (f"{key} deleted" if to is None else f"{key}={to}" for key, to in entry.tags.items())
            return f"tagged {ref}: {', '.join(tags)}"
    if variant := entry.variant:
        error = variant.error_text and f": error {variant.error_text}"
        parent = f"{variant.parent.ref} {variant.parent.digest[:16]}"
        return f"published {ref}, from {parent} with {variant.steps}{error}"
    return f"{'published' if entry.action == 'publish' else 'removed'} {ref}"


@command()
@click.argument("pattern", required=False)
@click.option(
    "--keep", required=True, type=click.IntRange(0), metavar="N", help="Keep each model's N newest versions."
)
@click.option("--older-than", type=click.FloatRange(0), metavar="DAYS", help="Keep younger versions too.")
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
def prune(
    settings: Settings, as_json: bool, pattern: str | None, keep: int, older_than: float | None, dry_run: bool
) -> int:
    """Remove old versions, but no latest or aliased one."""
    errors: list[IngestError] = []
    status = "would-remove" if dry_run else "removed"

    def report(ref: str) -> None:
        name, _, version = ref.partition("@")
        if as_json:
            say_json({"name": name, "version": int(version), "status": status})
        else:
            say(f"{status.replace('-', ' ')} {ref}")

    refs = settings.open_registry().prune(
        pattern, keep=keep, older_than=older_than, dry_run=dry_run, on_removed=report, on_error=errors.append
    )
    for error in errors:
        report_error(error)
    advice = ": `gc` frees their tensors" if refs and not dry_run else ""
    note(f"{status.replace('-', ' ')} {plural(len(refs), 'version')}{advice}")
    return FAILED if errors else 0
