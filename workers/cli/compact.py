"""The command `compact`."""

import click

from workers.cli.common import FAILED, command
from workers.cli.output import note, plural, say, say_json, size
from workers.config import Settings


@command()
@click.argument("pattern", required=False)
@click.option("--base", metavar="REF", help="Take deltas against this version, not against newer ones.")
@click.option("--undo", is_flag=True, help="Restore plain arrays.")
@click.option("--dry-run", is_flag=True, help="Only estimate the saving, from samples.")
def compact(
    settings: Settings, as_json: bool, pattern: str | None, base: str | None, undo: bool, dry_run: bool
) -> int:
    """Store cold versions as lossless deltas. Cold is neither the latest nor aliased."""
    report = settings.open_registry().compact(pattern, base=base, undo=undo, dry_run=dry_run)
    for problem in report.problems:
        note(f"{', '.join(problem.versions) or 'no version'}: {problem.message}")
    verbs = ("would compact", "would restore") if dry_run else ("compacted", "restored")
    counts = zip(verbs, (report.compacted, report.restored), strict=True)
    if as_json:
        say_json(report)
    elif done := [f"{verb} {plural(count, 'tensor')}" for verb, count in counts if count]:
        about = "about " if dry_run and report.compacted else ""
        say(f"{' and '.join(done)}: {size(report.before_bytes)} -> {about}{size(report.after_bytes)}")
    elif undo:
        say("nothing to restore")
    else:
        say("nothing to compact: only versions that are neither the latest nor aliased can be")
    return 0 if report.ok else FAILED
