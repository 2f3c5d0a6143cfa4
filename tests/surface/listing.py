"""Lists what programs can rely on: names, arguments, attributes, flags, settings, JSON fields and routes.

`python -m tests.surface.listing > tests/surface/VERSION.txt` keeps the list of a release. A line is a thing,
and for some things ` = ` and a default or the parameters.
"""

import enum
import inspect
import json
import re
import tempfile
from importlib import import_module
from pathlib import Path

import click
import msgspec
from starlette.testclient import TestClient

import ingest
from ingest.errors import Code
from tests.support.commands import invoke_cli
from tests.support.running import ROOT, add_model, rows_of
from workers.cli import main
from workers.config import Settings, load_settings
from workers.service.app import Service
from workers.service.metrics import Metrics

_PLAIN = (str, int, float, bool, type(None), tuple)
_LOOKALIKES = re.compile(r"Registry.*\.staging|Result\.of")
"""No page shows these, though the pages have the words `staging` and `of` with other meanings."""
_KEYED_BY_DATA = {"operators", "passes", "opsets", "tags", "dims"}
_MODULES = ["ingest", *(f"ingest.{name}" for name in ("ir", "ops", "events", "codegen", "testing"))]
_MODULES += ["ingest.ir.dims", "ingest.ops.microsoft", "workers.watch", "workers.service.app"]


def surface(folder, is_promised=lambda name: True):
    """`is_promised` chooses among the names that no `__all__` and no list of fields declares."""
    add_model(folder / "m.onnx", external=True)
    registry = ingest.Registry(folder / "registry")
    return dict(
        [
            *_printed(folder, registry.path),
            *_python(registry, is_promised),
            *_commands(),
            *_settings(Settings()),
            *_routes(),
            *((f"code {code}", "") for code in Code),
        ]
    )


def _python(registry, is_promised):
    for path in _MODULES:
        module = ingest.events if path == "ingest.events" else import_module(path)
        for name in _names(module, is_promised):
            yield from _described(f"{path}.{name}", getattr(module, name), is_promised)
    for name in ("Settings", "ServiceSettings", "WatchSettings", "load_settings"):
        thing = getattr(import_module("workers.config"), name)
        yield from _described(f"workers.config.{name}", thing, is_promised)
    for label, result in _results(registry).items():
        names = [name for name in dir(result) if name[0] != "_"]
        yield from _members(label, result, names, is_promised)


def _names(module, is_promised):
    """Those of `__all__`, and for a module of operators or dims, also what it defines or gathers."""
    yield from getattr(module, "__all__", ())
    if (is_dims := module is ingest.ir.dims) or module.__name__.startswith("ingest.ops"):
        for name, thing in inspect.getmembers(module, inspect.isfunction if is_dims else callable):
            is_operator = isinstance(thing, type) and issubclass(thing, ingest.ops.Op)
            if (
                name[0] != "_"
                and thing.__module__.startswith("ingest")
                and (is_operator or is_promised(name))
            ):
                yield name


def _results(registry):
    """What users receive, by the way in which they get it."""
    model = registry.open("m")
    return {
        "Registry()": registry,
        "Pipeline()": ingest.Pipeline(registry),
        "Service()": Service(Settings()),
        "IngestError()": ingest.IngestError(Code.INTERNAL, ""),
        "Registry.open()": model,
        "Registry.gc()": registry.gc(dry_run=True),
        "Registry.verify()": registry.verify(),
        "Registry.diff()[0]": registry.diff("m@1", "m@2")[0],
        "Registry.usage()": registry.usage(),
        "Registry.rebuild()": registry.rebuild("m"),
        "Model.manifest": model.manifest,
        "Model.manifest.provenance": model.manifest.provenance,
        "Model.manifest.inputs[0]": model.manifest.inputs[0],
        "Model.manifest.weights[0]": model.manifest.weights[0],
        "Model.graph": model.graph,
        "Model.graph.nodes[0]": model.graph.nodes[0],
        "Model.graph.inputs[0]": model.graph.inputs[0],
    }


def _described(path, thing, is_promised):
    if not isinstance(thing, type):
        yield path, _parameters(thing) if inspect.isfunction(thing) else ""
    elif issubclass(thing, enum.Enum):
        yield from ((f"{path}.{member.name}", "") for member in thing)
    elif issubclass(thing, ingest.ops.Op) and thing is not ingest.ops.Op:
        yield path, ""
        yield from ((f"{path}.{field}", "") for field in thing.__struct_fields__)
    else:
        is_received = thing.__name__ in ("Model", "Watcher", "Traced", "Expr", "Draft", "Tensor", "Usage")
        is_made = thing.__module__.startswith(("ingest", "workers")) and not issubclass(
            thing, Exception | dict
        )
        yield path, _parameters(thing) if is_made and not is_received else ""
        yield from _members(path, thing, [name for name in dir(thing) if name[0] != "_"], is_promised)


def _members(path, owner, names, is_promised):
    for name in names:
        if name in getattr(owner, "__struct_fields__", ()) or is_promised(name):
            member = inspect.getattr_static(owner, name)
            yield f"{path}.{name}", _parameters(member) if inspect.isfunction(member) else ""


def _parameters(function):
    """As in a signature, with `...` for a default that is no plain value."""
    shown = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(each[0] == "*" for each in shown):
            shown.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = repr(parameter.default) if type(parameter.default) in _PLAIN else "..."
        shown.append(stars + parameter.name + f"={default}" * (parameter.default is not parameter.empty))
    return f"({'; '.join(shown)})"


def _commands():
    for name in main.list_commands(click.Context(main)):
        yield f"command {name}", ""
        for option in main.get_command(click.Context(main), name).params:
            if isinstance(option, click.Option):
                kind = "switch" if option.is_flag else "values" if option.multiple else "value"
                yield from ((f"flag {name} {flag}", kind) for flag in (*option.opts, *option.secondary_opts))


def _settings(table, lead=()):
    for key, value in msgspec.structs.asdict(table).items():
        if isinstance(value, msgspec.Struct):
            yield from _settings(value, (*lead, key))
            continue
        yield f"key {'.'.join((*lead, key))}", json.dumps(value)
        if _is_read(variable := "_".join(("onnx_ingest", *lead, key)).upper()):
            yield f"variable {variable}", ""


def _is_read(variable):
    for text in ("7", "0"):
        try:
            if load_settings(environ={variable: text}) != load_settings(environ={}):
                return True
        except ingest.IngestError as error:
            return variable in error.message
    return False


def _printed(folder, registry):
    """The fields of what each command prints with `--json`."""
    model, other = folder / "m.onnx", add_model(folder / "other.onnx", 1)
    for label, *arguments in [
        ("add", model),
        ("add", other, "--name", "m"),
        ("add", folder / "absent.onnx"),
        ("list",),
        ("show", "m"),
        ("show --graph", "m"),
        ("export", "m", folder / "out.onnx"),
        ("check", "m"),
        ("diff", "m@1", "m@2"),
        ("alias", "m@1", "prod"),
        ("tag", "m", "a=b"),
        ("rebuild", "m", "--dim", "batch=2"),
        ("rm", "m"),
        ("gc",),
    ]:
        rows = rows_of(invoke_cli(*label.split(), *arguments, "--registry", registry, "--json").stdout)
        yield from ((f"field {label} {path}", "") for path in _fields(rows))


def _fields(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in _KEYED_BY_DATA and f"{path}.{key}" != ".runs.inputs":
                yield from _fields(item, f"{path}.{key}")


def _routes():
    document = TestClient(Service(Settings()).app, "http://localhost").get("/openapi.json").json()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (route := f"route {method.upper()} {path}"), ""
            for parameter in operation.get("parameters", ()):
                if parameter["in"] == "query":
                    yield f"{route} ?{parameter['name']}", "required" * parameter["required"]
            for status, answer in operation["responses"].items():
                schema = answer.get("content", {}).get("application/json", {}).get("schema", {})
                if status != "422":
                    yield from ((f"{route} {status} {field}", "") for field in _properties(schema, document))
    yield from (
        (f"metric {metric.name}", "") for metric in Metrics().registry.collect() if "onnx" in metric.name
    )


def _properties(schema, document, path=""):
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for inner in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from _properties(inner, document, path)
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _properties(inner, document, f"{path}.{name}")


if __name__ == "__main__":
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    code = re.findall(r"```.*?```|`[^`]+`", "".join(page.read_text() for page in pages), re.DOTALL)
    shown = set(re.findall(r"\w+", " ".join(code))) - {"store"}  # a package, not `Registry.store`
    with tempfile.TemporaryDirectory() as scratch:
        for thing, detail in sorted(surface(Path(scratch), shown.__contains__).items()):
            if not _LOOKALIKES.search(thing):
                print(f"{thing} = {detail}" if detail else thing)
