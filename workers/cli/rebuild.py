"""`onnx-ingest rebuild`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING

import click
import msgspec

from ingest import IngestError, Options, Result
from workers.cli.common import FAILED, command, option_flags
from workers.config import Settings

if TYPE_CHECKING:
    from ingest.toolkit import WorkerPool


@command()
@click.argument("refs", metavar="REF...", nargs=-1, required=True)
@option_flags
@click.option("--defaults", is_flag=True, help="Start from the default options, not from the version's.")
def rebuild(settings: Settings, as_json: bool, refs: tuple[str, ...], defaults: bool) -> int:
    """Ingest versions again from the registry alone."""
    import anyio

    from ingest.toolkit import check_options
    from workers.cli.reporter import Reporter

    settings.open_registry().check_direct("`rebuild`")
    check_options(settings.options())
    reporter = Reporter(settings, as_json)
    anyio.run(_rebuild_all, refs, settings, defaults, reporter.report)
    return FAILED if reporter.tally.failures else 0


async def _rebuild_all(
    refs: tuple[str, ...], settings: Settings, defaults: bool, report: Callable[[Result], None]
) -> None:
    from ingest.toolkit import WorkerPool

    async with aclosing(WorkerPool(1)) as pool:
        for ref in refs:
            report(await _rebuilt(pool, ref, settings, defaults))


async def _rebuilt(pool: WorkerPool, ref: str, settings: Settings, defaults: bool) -> Result:
    registry, name = settings.open_registry(), ref.partition("@")[0]
    try:
        options = _overridden(Options() if defaults else registry.open(ref).options, settings)
        async with pool.worker(name, options.limits) as call:
            outcome = await call(
                partial(registry.rebuild, ref, options, compress=settings.compress, policy=settings.policy)
            )
    except IngestError as error:
        return Result(source=ref, name=name, status="failed", error=error)
    return Result.of(ref, outcome)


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
