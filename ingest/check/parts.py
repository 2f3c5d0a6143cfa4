"""Checks each part of a bundle."""

from collections.abc import Callable, Mapping

from ingest.check.report import Report
from ingest.check.trial import Checkable, check_model
from ingest.cost.sizes import dim_names
from ingest.errors import Code, IngestError, naming
from ingest.options import Opset


def check_parts(
    parts: Mapping[str, Checkable],
    sizes: Mapping[str, int],
    tolerance: float,
    seed: int,
    opset: Opset,
    on_error: Callable[[IngestError], None] | None,
) -> Report:
    """A size applies to the parts that have its dim. `on_error` hears of those that cannot be checked."""
    names = {path: dim_names(part.graph) for path, part in parts.items()}
    strangers = sizes.keys() - set().union(*names.values())
    reports = {}
    for path, part in parts.items():
        own = {name: size for name, size in sizes.items() if name in names[path] or name in strangers}
        try:
            with naming(path):
                reports[path] = check_model(part, sizes=own, tolerance=tolerance, seed=seed, opset=opset)
        except IngestError as error:
            if on_error is None or error.code is not Code.CANNOT_CHECK:
                raise
            on_error(error)
    return Report([run for report in reports.values() for run in report.runs], reports)
