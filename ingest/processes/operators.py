"""Carries the operator classes and the passes that a user has registered to the workers.

A worker imports their module if it can. Code from `__main__`, a notebook or a function is pickled with the
globals that it uses.
"""

from __future__ import annotations

import inspect
import io
import marshal
import os
import pickle
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from types import CodeType, MemberDescriptorType
from typing import Any, get_type_hints

import msgspec
from blake3 import blake3

from ingest.errors import Code, IngestError
from ingest.processes.messages import Operators
from ingest.processes.paths import import_path

_CONFIG = ("frozen", "eq", "order", "forbid_unknown_fields")
_packing = threading.Lock()  # cloudpickle's list of modules to send by value is global


def packed() -> Operators:
    """The classes and the passes that are registered in this process."""
    if "ingest.ops" not in sys.modules:  # then there are none, and it need not be loaded
        return Operators()
    from ingest.ops import catalog

    passes = sys.modules.get("ingest.phases.passes")
    with _packing:
        return _pack(tuple[Any, ...](catalog.registered()), tuple(passes.registered() if passes else ()))


@lru_cache(maxsize=1)
def install(operators: Operators) -> None:
    """Register the classes and the passes of another process in this one."""
    if not operators.pickled:
        return
    from ingest.ops import catalog
    from ingest.phases import passes

    sys.path.extend(entry for entry in operators.path if entry not in sys.path)
    try:
        classes, user_passes = pickle.loads(operators.pickled)
        for cls in classes:
            catalog.register(cls)
        for user_pass in user_passes:
            passes.register(user_pass)
    except Exception as error:
        problem = f"a worker cannot load the registered operators and passes: {error!r}"
        raise IngestError(Code.INVALID_OPTION, problem) from error


@lru_cache(maxsize=1)
def _pack(classes: tuple[Any, ...], user_passes: tuple[Any, ...]) -> Operators:
    if not classes and not user_passes:
        return Operators()
    functions = [getattr(one, "func", one) for user_pass in user_passes for one in user_pass.functions]
    names = {getattr(code, "__module__", "") for code in (*classes, *functions)}
    modules = [sys.modules[name] for name in sorted(names & set(sys.modules))]
    try:
        by_value = [module for module in modules if not _importable(module.__name__)]
        pickled = _dumps((classes, user_passes), by_value)
    except Exception as error:
        problem = f"the registered operators and passes cannot be sent to the workers: {error}"
        raise IngestError(Code.INVALID_OPTION, problem) from error
    fingerprint = blake3(pickled)
    for module in modules:  # code that is sent by name can change while its pickle does not
        with suppress(OSError):
            status = os.stat(getattr(module, "__file__", None) or "")
            fingerprint.update(f"{status.st_size} {status.st_mtime_ns}".encode())
    return Operators(pickled, import_path(), fingerprint.hexdigest())


def _dumps(content: object, by_value: list[Any]) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, msgspec.StructMeta) and not _known_by_name(obj):
                return _reduce_struct(obj)
            if isinstance(obj, CodeType):  # cloudpickle would drop the file's name, which errors give
                return marshal.loads, (marshal.dumps(obj, 2),)  # later versions depend on reference counts
            return super().reducer_override(obj)

    added = [m for m in by_value if m.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        Pickler(buffer := io.BytesIO()).dump(content)
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue()


def _importable(module: str) -> bool:
    """Whether another process would find the module, unlike one that was loaded from a given file."""
    package = module.partition(".")[0]
    return package != "__main__" and any(finder.find_spec(package, None) for finder in sys.meta_path)


def _known_by_name(cls: Any) -> bool:
    found: Any = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is cls and _importable(cls.__module__)


def _reduce_struct(cls: Any) -> tuple[Any, ...]:
    """A Struct class by value: its fields make it, and its methods, which may refer to it, come afterwards.

    Annotations go resolved, since the globals that they name stay behind.
    """
    fields = msgspec.structs.fields(cls)
    head = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    config = {key: getattr(cls.__struct_config__, key) for key in _CONFIG}
    config["kw_only"] = len(cls.__match_args__) < len(fields)
    described = [
        (f.name, f.type, {"default": f.default, "default_factory": f.default_factory, "name": f.encode_name})
        for f in fields
    ]
    members = {
        name: member
        for name, member in vars(cls).items()
        if not isinstance(member, MemberDescriptorType)
        and (not name.startswith("__") or inspect.isfunction(member))
        and name != "__annotate_func__"
    }
    hints = get_type_hints(cls.infer, include_extras=True) if hasattr(cls, "infer") else None
    if "__post_init__" in members:
        head["__post_init__"] = _call_post_init
    arguments = type(cls), cls.__name__, cls.__bases__, head, described, config
    return _make_struct, arguments, (members, hints), None, None, _fill_struct


def _call_post_init(self: Any) -> None:
    """msgspec keeps the hook that it finds when the class is made, which is before the real one is there."""
    self.__post_init__()


def _make_struct(
    meta: Any, name: str, bases: tuple[type, ...], head: dict[str, Any], fields: list[Any], config: Any
) -> Any:
    namespace = {**head, "__annotations__": {field: kind for field, kind, _ in fields}}
    namespace |= {field: msgspec.field(**settings) for field, _, settings in fields}
    return meta(name, bases, namespace, **config)


def _fill_struct(cls: Any, state: tuple[dict[str, Any], dict[str, Any] | None]) -> None:
    members, hints = state
    for name, member in members.items():
        setattr(cls, name, member)
    if hints is not None:
        cls.infer.__annotations__ = hints
