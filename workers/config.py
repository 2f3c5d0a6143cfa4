"""The programs' settings: flags over `ONNX_INGEST_*` variables over a TOML file.

A field of `Settings` is a key of the file and a variable. A field that is a Struct is a table of the file.
"""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec.structs import fields

from ingest import Code, IngestError, Options
from ingest.toolkit import Positive, check_local, check_name, checked_opset, registry_scheme

if TYPE_CHECKING:
    from ingest import Registry

_PREFIX = "ONNX_INGEST_"

Location = Annotated[str, msgspec.Meta(min_length=1, description="a path")]
"""It may start with `~`. In a file, it is relative to the file's folder."""
LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["console", "json"]
CHOICES = {"log_level": get_args(LogLevel), "log_format": get_args(LogFormat)}


class WatchSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    settle: Annotated[float, msgspec.Meta(ge=0, le=86400)] = 2.0
    """The seconds for which a model's files must be still."""
    poll: bool = False
    """Use no change events."""
    interval: Annotated[float, msgspec.Meta(gt=0)] | None = None
    """The seconds between two scans of the folder: by default 30, or 2 when polling."""


class ServiceSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    host: str = "127.0.0.1"
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 8000
    host_names: tuple[str, ...] = ()
    """What a request's Host may be, beside loopback, when there is no token."""
    roots: tuple[Location, ...] = ()
    """The folders whose files a job may name."""
    url_hosts: tuple[str, ...] = ()
    """The hosts that a job's URL, and its redirects, may name."""
    watch: Location | None = None
    queue: Positive = 1000
    upload_bytes: Positive = 64 << 30
    stall_seconds: Annotated[float, msgspec.Meta(gt=0)] = 60.0


class Settings(Options, frozen=True, kw_only=True, forbid_unknown_fields=True):
    registry: Location = "registry"
    cache_dir: Location | None = None
    cache_bytes: Positive | None = None
    plugins: tuple[str, ...] = ()
    log_level: LogLevel | None = None
    log_format: LogFormat = "console"
    jobs: Positive | None = None
    compress: bool = False
    data_roots: tuple[Location, ...] = ()
    bundle: bool = False
    prefix: str = ""
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    scheduler: str | None = None
    export_opset: int | str | None = None
    watch: WatchSettings = WatchSettings()
    token: Annotated[str, msgspec.Meta(pattern=r"\A[!-~]+\Z")] | None = None
    service: ServiceSettings = ServiceSettings()

    def open_registry(self, location: str | None = None, token: str | None = None) -> "Registry":
        """The settings' own registry, or another one."""
        from ingest import Registry

        return Registry(
            self.registry if location is None else location,
            cache_dir=self.cache_dir,
            cache_bytes=self.cache_bytes,
            token=token or self.token,
        )

    def __post_init__(self) -> None:
        try:
            checked_opset(self.export_opset)
        except IngestError as error:
            raise ValueError(f"bad value for `export_opset`: {error.message}") from None

    def options(self) -> Options:
        return Options(**{name: getattr(self, name) for name in Options.__struct_fields__})


def load_settings(
    file: Path | None = None, flags: Mapping[str, Any] | None = None, environ: Mapping[str, str] = os.environ
) -> Settings:
    """`flags` has the shape of the file."""
    if file is None and (named := environ.get(f"{_PREFIX}CONFIG")):
        file = Path(named)
    merged = _from_file(file) if file else {}
    for variable, layer in _from_environment(Settings, _PREFIX, environ):
        merged = _merged(merged, msgspec.to_builtins(_given(layer, _checked(layer, variable, strict=False))))
    merged = _merged(merged, flags or {})
    if prefix := _checked(merged, "the flags").prefix:
        check_name(prefix)
    return msgspec.convert(_anchored(merged, Settings, Path()), Settings)


def parse_dims(pairs: list[str] | tuple[str, ...], where: str) -> dict[str, int]:
    found = [(pair, re.fullmatch(r"\s*(.+?)\s*=\s*([0-9]{1,18})\s*", pair)) for pair in pairs]
    for pair, match in found:
        if match is None:
            raise _invalid(where, f"{pair!r} is not NAME=SIZE")
    return {match[1]: int(match[2]) for _, match in found if match}


def _invalid(where: object, problem: object) -> IngestError:
    return IngestError(Code.INVALID_OPTION, f"{where}: {problem}")


def _is_table(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _checked(layer: Mapping[str, Any], where: object, *, strict: bool = True) -> Settings:
    try:
        return msgspec.convert(layer, Settings, strict=strict)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        if choices := CHOICES.get(key.rstrip("`")):
            problem = f"choose from {', '.join(choices)}"
        raise _invalid(where, f"bad value for `{key}: {problem}" if key else problem) from None


def _given(layer: Mapping[str, Any], typed: Any) -> dict[str, Any]:
    """The keys of `layer`, with the values that they have in `typed`."""
    values = {key: getattr(typed, key) for key in layer}
    return {k: _given(layer[k], v) if isinstance(v, msgspec.Struct) else v for k, v in values.items()}


def _merged(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    tables = {
        key: _merged(lower.get(key, {}), value) for key, value in upper.items() if isinstance(value, dict)
    }
    return {**lower, **upper, **tables}


def _from_file(file: Path) -> dict[str, Any]:
    check_local(file, "the configuration")
    try:
        table = tomllib.loads(text := file.read_text("utf-8-sig"))
    except OSError as error:
        raise _invalid(file, f"cannot read the configuration: {error.strerror}") from None
    except UnicodeDecodeError:
        raise _invalid(file, "the configuration must be saved as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise _invalid(file, f"invalid TOML: {error}{_culprit(text, error)}") from None
    _check_keys(table, Settings, file, "")
    _checked(table, file)
    return dict(_anchored(table, Settings, file.absolute().parent))


def _culprit(text: str, error: tomllib.TOMLDecodeError) -> str:
    """The character at fault, which may look like another. The rest of its line may be a secret."""
    if (place := re.search(r"line (\d+), column (\d+)", str(error))) is None:
        return ""
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
    if not found.isascii():
        return f": it has {found!r} there"
    return ": text needs quotes, and true and false are in lower case" * str(error).startswith(
        "Invalid value"
    )


def _check_keys(table: dict[str, Any], kind: Any, file: Path, lead: str) -> None:
    known = {field.name: field.type for field in fields(kind)}
    for key, value in table.items():
        if key not in known:
            hint = "".join(f": did you mean `{near}`?" for near in get_close_matches(key.lower(), known, 1))
            raise _invalid(file, f"unknown key `{lead}{key}`{_home(key) or hint}")
        if _is_table(known[key]) and isinstance(value, dict):
            _check_keys(value, known[key], file, f"{lead}{key}.")
        elif key == "dims" and isinstance(value, dict):
            _check_dims(value, file)


def _check_dims(dims: dict[str, Any], file: Path) -> None:
    """msgspec would not name the key."""
    for name, size in dims.items():
        if type(size) is not int or size < 0:
            hint = ": a name with dots needs quotes" if isinstance(size, dict) else _home(name)
            raise _invalid(file, f"`dims.{name}` is no size{hint}")


def _home(key: str) -> str:
    """Where a key belongs that is in the wrong table, if anywhere."""
    if key in Settings.__struct_fields__:
        return ": it belongs above the first table"
    tables = (field for field in fields(Settings) if _is_table(field.type))
    return next((f": it belongs in [{t.name}]" for t in tables if key in t.type.__struct_fields__), "")


def _anchored(value: Any, kind: Any, folder: Path, key: str = "") -> Any:
    if _is_table(kind):
        return {
            f.name: _anchored(value[f.name], f.type, folder, f.name) for f in fields(kind) if f.name in value
        }
    if kind != Location and Location not in get_args(kind):
        return value
    if not isinstance(value, str):
        return [_anchored(each, Location, folder, key) for each in value]
    if key == "registry" and registry_scheme(value):
        return value.strip()
    check_local(value, f"`{key}`")
    return str(folder / os.path.expanduser(value))


def _from_environment(
    kind: Any, prefix: str, environ: Mapping[str, str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each variable that is set, with the part of a file that it stands for."""
    for field in fields(kind):
        variable = prefix + field.name.upper()
        if _is_table(field.type):
            for inner, layer in _from_environment(field.type, f"{variable}_", environ):
                yield inner, {field.name: layer}
        elif text := environ.get(variable):
            items = [item.strip() for item in text.split(",") if item.strip()]
            if get_origin(field.type) is dict:
                yield variable, {field.name: parse_dims(items, variable)}
            else:
                yield variable, {field.name: items if get_origin(field.type) is tuple else text}
