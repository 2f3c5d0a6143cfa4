"""`onnx-ingest rebuild`."""

import click
import msgspec

from ingest.errors import IngestError
from ingest.options import Options
from ingest.pipeline.events import Result
from ingest.registry import Registry
from workers.cli.common import FAILED, command, option_flags
from workers.config import Settings


@command()
@click.argument("refs", metavar="REF...", nargs=-1, required=True)
@option_flags
@click.option("--defaults", is_flag=True, help="Start from the default options, not from the version's.")
def rebuild(settings: Settings, as_json: bool, refs: tuple[str, ...], defaults: bool) -> int:
    """Ingest versions again from the registry alone."""
    from ingest.phases import check_options
    from workers.cli.reporter import Reporter

    check_options(settings.options())
    reporter = Reporter(settings, as_json)
    for ref in refs:
        reporter.report(_rebuilt(ref, settings, defaults))
    return FAILED if reporter.tally.failures else 0


def _rebuilt(ref: str, settings: Settings, defaults: bool) -> Result:
    registry, name = Registry(settings.registry), ref.partition("@")[0]
    try:
        base = Options() if defaults else registry.open(ref).options
        outcome = registry.rebuild(ref, _overridden(base, settings), compress=settings.compress)
    except IngestError as error:
        return Result(source=ref, name=name, status="failed", error=error)
    manifest = outcome.manifest
    return Result(
        source=ref,
        name=name,
        status=outcome.status,
        version=manifest.version,
        digest=manifest.digest,
        warnings=manifest.warnings,
    )


def _overridden(base: Options, settings: Settings) -> Options:
    """`base`, with each option that a flag gives or that the settings move from its default.

    Passes and dims are overridden one by one.
    """
    flags, default = click.get_current_context().params, Options()
    chosen = {
        name: getattr(settings, name)
        for name in Options.__struct_fields__
        if flags.get(name) not in (None, ()) or getattr(settings, name) != getattr(default, name)
    }
    named = {*settings.enable, *settings.disable}
    chosen["enable"] = (*(name for name in base.enable if name not in named), *settings.enable)
    chosen["disable"] = (*(name for name in base.disable if name not in named), *settings.disable)
    chosen["dims"] = base.dims | settings.dims
    return msgspec.structs.replace(base, **chosen)
