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

from ingest import Code, IngestError, Options, Policy
from ingest.net.urls import check_local, registry_scheme
from ingest.options import Positive, Seconds, checked_opset
from ingest.registry.format.names import check_name

if TYPE_CHECKING:
    from ingest import Registry

_PREFIX = "ONNX_INGEST_"

Location = Annotated[str, msgspec.Meta(min_length=1, description="a path")]
"""A path, which may start with `~`. In a file, it is relative to the file's folder."""
LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["console", "json"]
Role = Literal["read", "write", "admin"]
_Variable = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]*\Z")]
CHOICES = {"log_level": get_args(LogLevel), "log_format": get_args(LogFormat), "role": get_args(Role)}


class WatchSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The table `[watch]`."""

    settle: Annotated[float, msgspec.Meta(ge=0, le=86400)] = 2.0
    """The seconds for which a model's files must be still."""
    poll: bool = False
    """Use no change events."""
    interval: Annotated[float, msgspec.Meta(gt=0)] | None = None
    """The seconds between two scans of the folder: by default 30, or 2 when polling."""


class TokenSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One table `[[service.tokens]]`."""

    name: Annotated[str, msgspec.Meta(min_length=1)]
    """What the log calls whoever has it. Two tokens may share a name while one replaces the other."""
    role: Role
    env: _Variable
    """The variable that holds it."""


class WebhookSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One table `[[service.webhooks]]`."""

    url: str
    env: _Variable
    """The variable that holds the secret with which its messages are signed."""


class ServiceSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The table `[service]`."""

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
    tokens: tuple[TokenSettings, ...] = ()
    webhooks: tuple[WebhookSettings, ...] = ()


class Settings(Options, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """All that a flag, a variable or the configuration file can set."""

    registry: Location = "registry"
    cache_dir: Location | None = None
    cache_bytes: Positive | None = None
    timeout: Seconds | None = None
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
    policy: Policy = Policy()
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
            timeout=self.timeout,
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
    _check_policy_variables(environ)
    for variable, layer in _from_environment(Settings, _PREFIX, _without_service_links(environ)):
        merged = _overlaid(
            merged, msgspec.to_builtins(_given(layer, _checked(layer, variable, strict=False)))
        )
    merged = _overlaid(merged, flags or {})
    if prefix := _checked(merged, "the flags").prefix:
        check_name(prefix)
    return msgspec.convert(_anchored(merged, Settings, Path()), Settings)


def secret_of(variable: str, what: str) -> str:
    """A secret that was read from a file often ends in a line break."""
    secret = os.environ.get(variable, "").strip()
    if not re.fullmatch("[!-~]+", secret):
        raise _invalid(
            what, f"{variable} {'may have only printable ASCII, and no blank' if secret else 'is not set'}"
        )
    return secret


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


def _member_table(kind: Any) -> Any:
    """The kind of each table, if `kind` is an array of tables."""
    return next(filter(_is_table, get_args(kind)), None) if get_origin(kind) is tuple else None


def _checked(layer: Mapping[str, Any], where: object, *, strict: bool = True) -> Settings:
    try:
        return msgspec.convert(layer, Settings, strict=strict)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        if choices := CHOICES.get(key.rstrip("`").rpartition(".")[2]):
            problem = f"choose from {', '.join(choices)}"
        elif key.endswith(".env`"):
            problem = "give the name of the variable that holds the secret"
        raise _invalid(where, f"bad value for `{key}: {problem}" if key else problem) from None


def _given(layer: Mapping[str, Any], typed: Any) -> dict[str, Any]:
    """The keys of `layer`, with the values that they have in `typed`."""
    values = {key: getattr(typed, key) for key in layer}
    return {k: _given(layer[k], v) if isinstance(v, msgspec.Struct) else v for k, v in values.items()}


def _overlaid(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """A pass that `upper` turns on is no longer off by `lower`, and the other way round."""
    kept = {
        key: [name for name in lower[key] if name not in upper.get(opposite, ())]
        for key, opposite in (("enable", "disable"), ("disable", "enable"))
        if key in lower
    }
    return _merged({**lower, **kept}, upper)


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
    if str(error).startswith("Invalid value"):
        return ": text needs quotes, and true and false are in lower case"
    return ""


def _check_keys(table: dict[str, Any], kind: Any, file: Path, lead: str) -> None:
    known = {field.name: field.type for field in fields(kind)}
    for key, value in table.items():
        if key not in known:
            hint = "".join(f": did you mean `{near}`?" for near in get_close_matches(key.lower(), known, 1))
            if "env" in known and key in ("token", "secret", "value"):
                hint = ": keep the secret in a variable, and give its name as `env`"
            else:
                hint = _home(key) or hint
            raise _invalid(file, f"unknown key `{lead}{key}`{hint}")
        if _is_table(known[key]) and isinstance(value, dict):
            _check_keys(value, known[key], file, f"{lead}{key}.")
        elif member := _member_table(known[key]):
            if not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
                raise _invalid(
                    file, f"give each of `{lead}{key}` as a table, in double brackets: [[{lead}{key}]]"
                )
            for each in value:
                _check_keys(each, member, file, f"{lead}{key}.")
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


def _without_service_links(environ: Mapping[str, str]) -> dict[str, str]:
    """Kubernetes describes a Service NAME as NAME_PORT=tcp://HOST:PORT, and NAME_SERVICE_HOST and _PORT."""
    links: dict[str, str] = {}
    for variable, text in environ.items():
        if variable.endswith("_PORT") and (
            link := re.fullmatch(r"(?:tcp|udp|sctp)://\[?(.*?)]?:([0-9]+)", text)
        ):
            name = variable.removesuffix("_PORT")
            links |= {variable: text, f"{name}_SERVICE_HOST": link[1], f"{name}_SERVICE_PORT": link[2]}
    return {variable: text for variable, text in environ.items() if links.get(variable) != text}


def _check_policy_variables(environ: Mapping[str, str]) -> None:
    """Other unknown variables are ignored, but a misspelt rule would silently not apply."""
    known = [f"{_PREFIX}POLICY_{field.name.upper()}" for field in fields(Policy)]
    for variable, text in environ.items():
        if text and variable.startswith(f"{_PREFIX}POLICY_") and variable not in known:
            [near] = get_close_matches(variable, known, 1, 0)
            raise _invalid(variable, f"the policy has no such rule: did you mean `{near}`?")


def _from_environment(
    kind: Any, prefix: str, environ: Mapping[str, str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each variable that is set, with the part of a file that it stands for."""
    for field in fields(kind):
        variable = prefix + field.name.upper()
        if _is_table(field.type):
            for inner, layer in _from_environment(field.type, f"{variable}_", environ):
                yield inner, {field.name: layer}
        elif (text := environ.get(variable)) and not _member_table(field.type):
            items = [item.strip() for item in text.split(",") if item.strip()]
            if get_origin(field.type) is dict:
                yield variable, {field.name: parse_dims(items, variable)}
            else:
                is_list = any(get_origin(each) is tuple for each in (field.type, *get_args(field.type)))
                yield variable, {field.name: items if is_list else text}
