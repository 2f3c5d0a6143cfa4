"""Checks each part of a bundle."""

from collections.abc import Callable, Mapping

from ingest.check.report import Difference, Report, Run
from ingest.cost.sizes import dim_names
from ingest.errors import Code, IngestError, naming
from ingest.ir import Graph


def check_parts(
    graphs: Mapping[str, Graph],
    check: Callable[[str, dict[str, int]], Report],
    sizes: Mapping[str, int],
    on_error: Callable[[IngestError], None] | None,
) -> Report:
    """`check` gets each path, with the sizes of the dims that its graph has.

    `on_error` hears of the parts that cannot be checked.
    """
    names = {path: dim_names(graph) for path, graph in graphs.items()}
    strangers = sizes.keys() - set().union(*names.values())
    reports = {}
    for path in graphs:
        own = {name: size for name, size in sizes.items() if name in names[path] or name in strangers}
        try:
            with naming(path):
                reports[path] = check(path, own)
        except IngestError as error:
            if on_error is None or error.code is not Code.CANNOT_CHECK:
                raise
            on_error(error)
    return Report([run for report in reports.values() for run in report.runs], reports)


def with_unpaired(report: Report, owners: Mapping[str, str]) -> Report:
    """The report of two bundles, with a failure for each part that only one has. `owners` names that one."""
    lone = {
        path: Report([Run({}, outputs=[Difference(path, False, mismatch=f"only in {owner}")])])
        for path, owner in owners.items()
    }
    return Report([*report.runs, *(each.runs[0] for each in lone.values())], report.parts | lone)
