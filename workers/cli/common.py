"""What every command has: the shared flags, the settings, logging, and errors without tracebacks."""

import functools
import os
import signal
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn, TypedDict, TypeVar, get_args

import click

from ingest import Code, IngestError
from ingest.options import ServingLayout
from workers.cli.output import report_error
from workers.config import CHOICES, Settings, load_settings, parse_dims
from workers.logs import configure_logging, log

_Function = TypeVar("_Function", bound=Callable[..., Any])

FAILED = 1
WRONG_CALL = 2
SIGNALLED = 128
"""The signal's number is added."""
WRONG_CALLS = (Code.INVALID_OPTION, Code.INVALID_NAME, Code.INVALID_URL)


class Choices(TypedDict):
    """The arguments of `add_many` that only flags can give."""

    name: str | None
    force: bool
    aliases: tuple[str, ...]
    tags: dict[str, str]


def parse_tags(pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise click.UsageError(f"{pair!r} is not KEY=VALUE")
    return {key: value for key, _, value in (pair.partition("=") for pair in pairs)}


def status_after(errors: list[IngestError]) -> int:
    """Report the errors that a command has gone on past."""
    for error in errors:
        report_error(error)
    return FAILED if errors else 0


def _flags(*options: Any) -> Callable[[_Function], _Function]:
    return lambda function: functools.reduce(lambda inner, option: option(inner), reversed(options), function)


_SHARED_FLAGS = (
    click.option(
        "--registry",
        metavar="DIR|URL",
        help="A folder, bucket or service.  [default: ./registry]",
    ),
    click.option(
        "--config", type=click.Path(path_type=Path), metavar="FILE", help="A TOML file of settings."
    ),
    click.option("--json", "as_json", is_flag=True, help="Print JSON Lines."),
    click.option("--plugin", "plugins", multiple=True, metavar="MODULE", help="Import operators and passes."),
    click.option("--log-level", type=click.Choice(CHOICES["log_level"]), help="The least level to log."),
    click.option("--log-format", type=click.Choice(CHOICES["log_format"]), help="The form of stderr."),
)

option_flags = _flags(
    click.option("--strict/--no-strict", default=None, help="Refuse a model that needs a repair."),
    click.option(
        "--simplify/--no-simplify", default=None, help="Run the simplifying passes.  [default: yes]"
    ),
    click.option("--enable", multiple=True, metavar="PASS", help="Run a pass that is off by default."),
    click.option("--disable", multiple=True, metavar="PASS", help="Leave a pass out."),
    click.option(
        "--dim",
        "dims",
        multiple=True,
        metavar="NAME=SIZE",
        help="Give a symbolic input dim a size.",
    ),
    click.option("--compress/--no-compress", default=None, help="Compress new tensors."),
)
"""How a model becomes IR and is stored."""

part_flag = click.option("--part", metavar="PATH", help="One ONNX file of a bundle.")

inputs_flag = click.option(
    "--inputs", multiple=True, metavar="FILE.npz", help="Arrays by input name. Repeat it for more runs."
)

dialect_flags = _flags(
    click.option(
        "--opset",
        metavar="N|source",
        help="The opset: from 11 up, or the source's, as is best for deployment.",
    ),
    click.option("--standard", is_flag=True, help="Use only ONNX's own operators."),
    click.option(
        "--operators", type=Path, metavar="FILE", help="Use only the operators that this file names."
    ),
)

export_flags = _flags(
    part_flag,
    click.option("--original", is_flag=True, help="The source's files, byte for byte."),
    dialect_flags,
    click.option("--single-file", is_flag=True, help="Keep large weights in the ONNX file too."),
    click.option(
        "--layout",
        type=click.Choice(get_args(ServingLayout)),
        help="Write a folder for this model server, or a NumPy module.",
    ),
)
"""The arguments of `Export.checked`."""

label_flags = _flags(
    click.option("--alias", "aliases", multiple=True, metavar="A", help="Point this alias at each version."),
    click.option("--tag", "tags", multiple=True, metavar="KEY=VALUE", help="Give each version this tag."),
)

source_flags = _flags(
    click.option(
        "--bundle/--no-bundle",
        default=None,
        help="Take a model's folder, with all its files, as one version.",
    ),
    click.option("--prefix", metavar="P", help="Put P/ before each name."),
    click.option("--include", multiple=True, metavar="PATTERN", help="In folders, take only what matches."),
    click.option("--exclude", multiple=True, metavar="PATTERN", help="In folders, skip what matches."),
    click.option(
        "--data-root", "data_roots", multiple=True, metavar="DIR", help="Allow external data in DIR."
    ),
    click.option(
        "--jobs", "-j", type=click.IntRange(1), metavar="N", help="Workers.  [default: one per core]"
    ),
)
"""Which models are taken, under what names, and how many at once."""


def command(name: str | None = None) -> Callable[[Callable[..., int | None]], click.Command]:
    """Like `click.command`, with the shared flags.

    The function gets `settings`, `as_json` and its own parameters, and may return an exit status.
    A flag that is named as a field of `Settings`, or as `table__key`, goes there instead: give it no default.
    """

    def decorate(function: Callable[..., int | None]) -> click.Command:
        @functools.wraps(function)
        def run(config: Path | None, **given: Any) -> None:
            try:
                settings = load_settings(config, _take_settings(given))
                configure_logging(settings)
                _import_plugins(settings.plugins)
                status = function(settings=settings, **given)
                sys.stdout.flush()
            except IngestError as error:
                _fail(error)
            except KeyboardInterrupt:
                status = SIGNALLED + signal.SIGINT
            except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
                raise
            except Exception as error:
                log.exception("internal error")
                _fail(IngestError(Code.INTERNAL, f"unexpected {type(error).__name__}: {error}"))
            sys.exit(status or 0)

        made = click.command(name or function.__name__)(run)
        for flag in _SHARED_FLAGS:  # last in the help, after the command's own
            flag(made)
        return made

    return decorate


def _take_settings(given: dict[str, Any]) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for name in list(given):
        field, _, key = name.partition("__")
        if field not in Settings.__struct_fields__ or (value := given.pop(name)) in (None, ()):
            continue
        if key:
            flags.setdefault(field, {})[key] = value
        else:
            flags[field] = parse_dims(value, "--dim") if field == "dims" else value
    return flags


def _import_plugins(modules: tuple[str, ...]) -> None:
    if modules:
        sys.path.append(os.getcwd())
    for module in modules:
        try:
            import_module(module)
        except Exception as error:
            raise IngestError(Code.INVALID_OPTION, f"cannot import the plugin {module!r}: {error}") from error


def _fail(error: IngestError) -> NoReturn:
    report_error(error)
    sys.exit(WRONG_CALL if error.code in WRONG_CALLS else FAILED)
