"""`onnx-ingest check`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ingest import IngestError
from ingest.options import checked_opset
from workers.cli.common import FAILED, command, dialect_flags, inputs_flag, part_flag
from workers.cli.output import note, plural, report_error, say, say_json, say_table
from workers.config import Settings, parse_dims

if TYPE_CHECKING:
    from ingest import Report
    from ingest.check.report import Difference, Run

_SHOWN_INPUTS = 4


@command()
@click.argument("ref")
@part_flag
@click.option("--against", metavar="REF", help="Compare with this version, and not with the original.")
@inputs_flag
@click.option(
    "--size", "sizes", multiple=True, metavar="NAME=SIZE", help="Fix a dim of the generated inputs."
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    default=1e-3,
    show_default=True,
    help="The difference allowed, as a share of an output's magnitude.",
)
@click.option("--seed", type=click.IntRange(0), default=0, help="For the generated inputs.")
@dialect_flags
def check(
    settings: Settings,
    as_json: bool,
    ref: str,
    part: str | None,
    against: str | None,
    inputs: tuple[str, ...],
    sizes: tuple[str, ...],
    tolerance: float,
    seed: int,
    opset: str | None,
    standard: bool,
    operators: Path | None,
) -> int:
    """Run a version's IR in onnxruntime, and compare it with its original or another version."""
    from ingest.check import read_feed

    if inputs and sizes:
        raise click.UsageError("--size applies only to generated inputs, not to --inputs")
    registry = settings.open_registry()
    model, other = registry.open(ref), None if against is None else registry.open(against)
    feeds, errors = [*map(read_feed, inputs)], list[IngestError]()
    arguments: dict[str, Any] = {
        "sizes": parse_dims(sizes, "--size"),
        "tolerance": tolerance,
        "seed": seed,
        "opset": checked_opset(settings.export_opset if opset is None else opset),
        "standard": standard,
        "operators": operators,
        "against": other,
    }
    if part is None and len(model.parts) > 1:
        reports = model.check(feeds, on_error=errors.append, **arguments).parts
    else:
        if other and len(model.parts) == 1 < len(other.parts) and part is not None:
            arguments["against"], part = other.part(part), None
        one = model.part(part)
        reports = {one.path: one.check(feeds, **arguments)}
    for path, report in reports.items():
        named = {"part": path} if model.manifest.is_bundle else {}
        if as_json:
            row = {"name": model.name, "version": model.version, **named, "passed": report.passed}
            compared = {"against": other.manifest.ref, "error": report.error} if other else {}
            say_json({**row, **compared, "outputs": report.outputs, "runs": report.runs})
        else:
            _print(
                report, " ".join([model.manifest.ref, *named.values()]), other.manifest.ref if other else None
            )
    for error in errors:
        report_error(error)
    return 0 if all(reports.values()) and not errors else FAILED


def _print(report: Report, ref: str, against: str | None) -> None:
    for run in report.runs:
        _print_run(run, against)
    if report.outputs:
        rows = [[one.name, *_amounts(one), "ok" if one.agrees else "DIFFERS"] for one in report.outputs]
        say_table([["OUTPUT", "DIFFERENCE", "RELATIVE", ""], *rows])
    count = plural(sum(run.refusal is None for run in report.runs), "run")
    verdict = "agrees with" if report.passed else "does not agree with"
    error = "" if report.error is None else f": its error is {report.error:.3g}"
    say(f"{ref} {verdict} {against or 'its original'} in {count}{error}")


def _print_run(run: Run, against: str | None) -> None:
    shapes = [f"{name}{list(shape)}" for name, shape in run.inputs.items()]
    if len(shapes) > _SHOWN_INPUTS + 1:
        shapes[_SHOWN_INPUTS:] = [f"and {len(shapes) - _SHOWN_INPUTS} more"]
    inputs = ", ".join(shapes) or "no inputs"
    if run.refusal:
        note(f"skipped {inputs}: the original does not run on it")
        return
    say(f"{'ok' if run.passed else 'FAILED'} on {inputs}")
    if run.failure:
        say(f"  {run.failure}" if against else f"  the IR does not run: {run.failure}")
    if run.default_failure:
        say(f"  the IR does not run in a default session: {run.default_failure}")
    if differing := [one.name for one in run.default_outputs if not one.agrees]:
        say(f"  in a default session, these differ: {', '.join(differing)}")
    for wrong in run.contradictions:
        say(f"  {wrong.name} is stated as {wrong.stated}, but has the shape {list(wrong.found)}")
    if run.divergence:
        first, maker = run.divergence.difference, run.divergence.operator or "a constant"
        say(f"  the first value that differs is {first.name} ({maker}): {_amounts(first)[0]}")


def _amounts(difference: Difference) -> tuple[str, str]:
    if difference.mismatch:
        return difference.mismatch, ""
    return f"{difference.largest:.3g}", f"{difference.relative:.3g}"
