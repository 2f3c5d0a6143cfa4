"""`onnx-ingest rebuild`."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import aclosing
from typing import TYPE_CHECKING

import click
import msgspec

from ingest import IngestError, Options, Result
from ingest.events import log_result
from workers.cli.common import FAILED, command, option_flags
from workers.config import Settings

if TYPE_CHECKING:
    from ingest.pipeline.runner import Runner


@command()
@click.argument("refs", metavar="REF...", nargs=-1, required=True)
@option_flags
@click.option("--defaults", is_flag=True, help="Start from the default options, not from the version's.")
def rebuild(settings: Settings, as_json: bool, refs: tuple[str, ...], defaults: bool) -> int:
    """Ingest versions again from the registry alone."""
    import anyio

    from ingest.phases import check_options
    from workers.cli.reporter import Reporter

    settings.open_registry().backend.writable_repository("`rebuild`")
    check_options(settings.options())
    reporter = Reporter(settings, as_json)
    anyio.run(_rebuild_all, refs, settings, defaults, reporter.report)
    return FAILED if reporter.tally.failures else 0


async def _rebuild_all(
    refs: tuple[str, ...], settings: Settings, defaults: bool, report: Callable[[Result], None]
) -> None:
    from ingest.pipeline.local_runner import LocalRunner

    async with aclosing(LocalRunner(1)) as runner:
        for ref in refs:
            started = time.monotonic()
            log_result(result := await _rebuilt(runner, ref, settings, defaults), started)
            report(result)


async def _rebuilt(runner: Runner, ref: str, settings: Settings, defaults: bool) -> Result:
    import anyio

    from ingest.job.rebuild import rebuild_job

    try:
        registry = settings.open_registry()
        model = await anyio.to_thread.run_sync(registry.open, ref)
        options = _overridden(Options() if defaults else model.options, settings)
        job = await anyio.to_thread.run_sync(
            rebuild_job, registry, model, options, settings.compress, settings.policy
        )
        return (await runner.run(job, None)).result(ref)
    except IngestError as error:
        return Result.failure(ref, ref.partition("@")[0], error)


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
