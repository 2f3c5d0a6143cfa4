"""The command `onnx-ingest`."""

import io
import sys
from pkgutil import resolve_name

import click

# `--help` imports all these modules, so each imports what is slow inside its commands.
_COMMANDS = {
    "add": "workers.cli.add:add",
    "derive": "workers.cli.derive:derive",
    "list": "workers.cli.listing:list_models",
    "fits": "workers.cli.fits:fits",
    "related": "workers.cli.related:related",
    "show": "workers.cli.show:show",
    "export": "workers.cli.export:export",
    "follow": "workers.cli.follow:follow",
    "check": "workers.cli.check:check",
    "cost": "workers.cli.cost:cost",
    "operators": "workers.cli.operators:operators",
    "diff": "workers.cli.upkeep:diff",
    "alias": "workers.cli.upkeep:alias",
    "tag": "workers.cli.upkeep:tag",
    "rm": "workers.cli.upkeep:rm",
    "log": "workers.cli.history:log",
    "prune": "workers.cli.history:prune",
    "gc": "workers.cli.upkeep:gc",
    "compact": "workers.cli.compact:compact",
    "verify": "workers.cli.upkeep:verify",
    "rebuild": "workers.cli.rebuild:rebuild",
    "copy": "workers.cli.copies:copy",
    "mirror": "workers.cli.copies:mirror",
    "restore": "workers.cli.copies:restore",
    "watch": "workers.cli.watch:watch",
    "serve": "workers.cli.serve:serve",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return resolve_name(_COMMANDS[cmd_name]) if cmd_name in _COMMANDS else None


@click.group("onnx-ingest", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="onnx-ingest")
def main() -> None:
    """Stream ONNX models into a typed, opset-unified IR and a zarr-backed registry."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's names may be in any script
