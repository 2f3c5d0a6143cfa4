"""The commands that look after a registry."""

import click

from ingest import IngestError
from ingest.registry.format.names import check_alias
from ingest.registry.refs import resolve
from workers.cli.common import FAILED, command, parse_tags, part_flag
from workers.cli.output import note, plural, report_error, say, say_json, say_table, size
from workers.config import Settings


def _print(as_json: bool, row: object, line: str) -> None:
    if as_json:
        say_json(row)
    else:
        say(line)


@command()
@click.argument("ref")
@click.argument("aliases", metavar="[ALIAS]...", nargs=-1)
@click.option("--delete", is_flag=True, help="Delete these aliases of the model.")
@click.option("--rollback", is_flag=True, help="Move the alias back to where it was before.")
@click.option(
    "--expect",
    type=click.IntRange(0),
    metavar="N",
    help="Only if the alias points at version N now, or with 0 does not exist.",
)
def alias(
    settings: Settings,
    as_json: bool,
    ref: str,
    aliases: tuple[str, ...],
    delete: bool,
    rollback: bool,
    expect: int | None,
) -> None:
    """Point aliases at a version, and print all of its model's."""
    if delete and not aliases:
        raise click.UsageError("--delete needs an ALIAS")
    if expect is not None and len(aliases) != 1:
        raise click.UsageError("--expect needs exactly one ALIAS")
    if rollback and (delete or len(aliases) != 1 or "@" in ref):
        raise click.UsageError("--rollback takes a name without @, exactly one ALIAS, and no --delete")
    for label in aliases:  # before any is set
        check_alias(label)
    registry = settings.open_registry()
    history, number = resolve(registry.repository, ref)
    name = history.name
    for label in aliases:
        if delete:
            registry.unalias(name, label, expect=expect)
        elif rollback:
            registry.rollback(name, label, expect=expect, policy=settings.policy)
        else:
            registry.alias(f"{name}@{number}", label, expect=expect, policy=settings.policy)
    for label, version in registry.aliases(name).items():
        _print(
            as_json, {"name": name, "alias": label, "version": version}, f"{name}@{label} -> {name}@{version}"
        )


@command()
@click.argument("ref")
@click.argument("pairs", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--delete", "keys", multiple=True, metavar="KEY", help="Delete a tag.")
def tag(settings: Settings, as_json: bool, ref: str, pairs: tuple[str, ...], keys: tuple[str, ...]) -> None:
    """Set tags of a version, and print all that it has."""
    changes: dict[str, str | None] = {**dict.fromkeys(keys), **parse_tags(pairs)}
    registry = settings.open_registry()
    model = registry.open(ref)
    tags = registry.tag(model.manifest.ref, changes) if changes else model.tags
    if as_json:
        say_json({"name": model.name, "version": model.version, "tags": tags})
    else:
        for key, value in sorted(tags.items()):
            say(f"{key}={value}")


@command()
@click.argument("refs", metavar="REF...", nargs=-1, required=True)
@click.option("--all-versions", is_flag=True, help="Remove every version of each model.")
@click.option("--force", is_flag=True, help="Remove a version that has aliases, and them with it.")
@click.option("--labels", is_flag=True, help="Remove no version, but accept the loss of each model's labels.")
def rm(
    settings: Settings, as_json: bool, refs: tuple[str, ...], all_versions: bool, force: bool, labels: bool
) -> int:
    """Remove versions for good. `gc` then frees their tensors."""
    if all_versions and labels:
        raise click.UsageError("give --all-versions or --labels, not both")
    if (all_versions or labels) and any("@" in ref for ref in refs):
        raise click.UsageError(f"{'--labels' if labels else '--all-versions'} takes names, without @")
    registry, status = settings.open_registry(), 0
    for ref in dict.fromkeys(refs):
        try:
            if labels:
                registry.reset_labels(ref)
                _print(
                    as_json,
                    {"name": ref, "version": None, "status": "reset"},
                    f"accepted the loss of labels of {ref}",
                )
                continue
            for removed in registry.remove(ref, all_versions=all_versions, force=force):
                name, _, version = removed.partition("@")
                row = {"name": name, "version": int(version), "status": "removed"}
                _print(as_json, row, f"removed {removed}")
        except IngestError as error:
            report_error(error)
            status = FAILED
    return status


@command()
@click.option("--dry-run", is_flag=True, help="Only count what would be deleted.")
def gc(settings: Settings, as_json: bool, dry_run: bool) -> None:
    """Delete the tensors that no version needs."""
    report = settings.open_registry().gc(dry_run=dry_run)
    what = f"{plural(report.arrays, 'tensor')} and the files of {plural(report.dead_jobs, 'dead job')}"
    _print(as_json, report, f"{'would delete' if dry_run else 'deleted'} {what}: {size(report.freed_bytes)}")


@command()
def verify(settings: Settings, as_json: bool) -> int:
    """Hash everything again, and name the damaged versions."""
    report = settings.open_registry().verify()
    for problem in report.problems:
        _print(as_json, problem, f"{', '.join(problem.versions) or 'no version'}: {problem.message}")
    checked = f"{plural(report.versions, 'version')} and {plural(report.arrays, 'tensor')}"
    note(f"checked {checked}: {plural(len(report.problems), 'problem')}")
    return 0 if report.ok else FAILED


@command()
@click.argument("first", metavar="REF")
@click.argument("second", metavar="REF")
@part_flag
def diff(settings: Settings, as_json: bool, first: str, second: str, part: str | None) -> None:
    """Show what differs between two versions."""
    changes = settings.open_registry().diff(first, second, part=part)
    if as_json:
        for change in changes:
            say_json(change)
    elif changes:
        say_table(
            [
                c.section,
                f"{c.part}: {c.name}" if c.part else c.name,
                c.before or "(none)",
                "->",
                c.after or "(none)",
            ]
            for c in changes
        )
    else:
        note("no differences")
