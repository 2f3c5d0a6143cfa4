"""The passes that a caller can turn on and off by name. docs/passes.md says what each does."""

from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from ingest.errors import Code, IngestError
from ingest.ir import Graph
from ingest.options import Options


class Pass(msgspec.Struct, frozen=True):
    """When a pass runs, unless the caller turns it on or off by name."""

    simplifies: bool = True
    """Whether turning `simplify` off turns it off."""
    default: bool = True
    relies_on_types: bool = True
    """Whether what it has done can be wrong for inputs of other sizes, ranks or dtypes."""


PASSES = {
    "identity": Pass(simplifies=False, relies_on_types=False),
    "fold": Pass(simplifies=False, relies_on_types=False),
    "remap": Pass(simplifies=False, relies_on_types=False),
    "no-op": Pass(simplifies=False),
    "linear": Pass(simplifies=False, relies_on_types=False),
    "attention": Pass(simplifies=False),
    "dead-code": Pass(simplifies=False, relies_on_types=False),
    "infer-again": Pass(simplifies=False, relies_on_types=False),
    "fold-large": Pass(relies_on_types=False),
    "fold-shapes": Pass(),
    "known-branch": Pass(),
    "reshape-target": Pass(),
    "reshape-as-transpose": Pass(),
    "shape-arithmetic": Pass(),
    "neutral": Pass(),
    "add-zero": Pass(),
    "broadcast": Pass(),
    "idempotent": Pass(relies_on_types=False),
    "chains": Pass(),
    "common-nodes": Pass(relies_on_types=False),
    "equal-constants": Pass(relies_on_types=False),
    "unused-outputs": Pass(relies_on_types=False),
    "fuse": Pass(default=False),
    "fold-into-conv": Pass(default=False, relies_on_types=False),
    "freeze-inputs": Pass(default=False, relies_on_types=False),
}


class UserPass(Protocol):
    """A pass that a program or a plugin has registered. It gives a new graph."""

    @property
    def name(self) -> str: ...

    @property
    def functions(self) -> Sequence[Callable[..., object]]:
        """The user's code, which a worker must get too."""

    def __call__(self, graph: Graph, options: Options) -> Graph: ...


_registered: dict[str, UserPass] = {}


def register(user_pass: UserPass) -> None:
    _registered[user_pass.name] = user_pass


def registered() -> list[UserPass]:
    return list(_registered.values())


def user_passes(options: Options) -> list[UserPass]:
    """Those that the options turn on, in their order."""
    return [_registered[name] for name in dict.fromkeys(options.enable) if name in _registered]


def check_options(options: Options) -> None:
    for name in (*options.enable, *options.disable):
        if name not in PASSES and name not in _registered:
            remedy = f"load the --plugin that has it, or choose from {', '.join([*PASSES, *_registered])}"
            raise IngestError(Code.INVALID_OPTION, f"there is no pass {name!r}: {remedy}")
        if name in options.enable and name in options.disable:
            raise IngestError(Code.INVALID_OPTION, f"the pass {name!r} is both enabled and disabled")
    for name, size in options.dims.items():
        if not 0 <= size < 1 << 63:
            raise IngestError(Code.INVALID_OPTION, f"{size} is no size for the dim {name!r}")


def active_passes(options: Options) -> frozenset[str]:
    usual = {name for name, one in PASSES.items() if one.default and (options.simplify or not one.simplifies)}
    return frozenset(usual.union(options.enable).difference(options.disable))
