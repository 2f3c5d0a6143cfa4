"""What a caller asks of `derive`, and what a variant records of it. Importing this loads no NumPy."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec

from ingest.errors import Code, IngestError
from ingest.plain import Plain

COMPUTE = ("float16", "int8")
WEIGHTS = ("float16", "int8", "int4")
FLOAT16_BOUND = 0.02
SAMPLE_BYTES = 64 << 20
"""The most that a service takes, for all samples together."""


class Steps(Plain, msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What turns a parent into its variant, in the order in which it is done."""

    part: str | None = None
    """The one ONNX file of a bundle to change. The others stay as they are."""
    cut_from: tuple[str, ...] = ()
    cut_at: tuple[str, ...] = ()
    rename: dict[str, str] = {}
    dims: dict[str, int] = {}
    compute: str | None = None
    weights: str | None = None
    max_error: float | None = None

    @property
    def is_lossy(self) -> bool:
        return bool(self.compute or self.weights)

    @property
    def bound(self) -> float | None:
        """The error that the variant may have."""
        is_float16 = {self.compute, self.weights} - {None} == {"float16"}
        return FLOAT16_BOUND if self.max_error is None and is_float16 else self.max_error

    def __str__(self) -> str:
        """As the flags of `derive`."""
        flags = {
            "part": [self.part],
            "cut-from": self.cut_from,
            "cut-at": self.cut_at,
            "rename": [f"{old}={new}" for old, new in self.rename.items()],
            "dim": [f"{name}={size}" for name, size in self.dims.items()],
            "compute": [self.compute],
            "weights": [self.weights],
            "max-error": [self.max_error],
        }
        return " ".join(
            f"--{flag} {one}" for flag, given in flags.items() for one in given if one is not None
        )


class Parent(Plain, msgspec.Struct, frozen=True):
    """The version that a variant was derived from. It may since have been removed."""

    name: str
    version: int
    digest: str
    logical_bytes: int

    @property
    def ref(self) -> str:
        return f"{self.name}@{self.version}"


class KeptNode(Plain, msgspec.Struct, frozen=True, omit_defaults=True):
    """A node that has a higher precision than the steps ask for, so that the error meets its bound."""

    node: str
    """Its name, or else that of its output."""
    precision: str
    weight: str | None = None
    """The name of its largest weight."""
    part: str | None = None

    def __str__(self) -> str:
        weight, part = self.weight and f" ({self.weight})", self.part and f"{self.part}: "
        return f"{part or ''}{self.node}{weight or ''} in {self.precision}"


class Variant(Plain, msgspec.Struct, frozen=True, kw_only=True):
    """How a version was derived from another."""

    parent: Parent
    steps: Steps
    error: float | None = None
    """None if no step is lossy, or if it was not measured."""
    note: str = ""
    """On which inputs the error was measured, or why it was not."""
    kept: list[KeptNode] = []
    is_cut: bool = False
    """Whether it or an ancestor was cut."""
    first_names: dict[str, dict[str, str]] = {}
    """The name in the first ancestor of each input and output that has been renamed since.

    They are by the path of a bundle's part, which for a lone model is empty.
    """

    @property
    def error_text(self) -> str:
        """The error and the note, for people. Empty if no step is lossy."""
        return self.note if self.error is None else f"{self.error:.3g} {self.note}"


class Sample(msgspec.Struct, frozen=True):
    """One set of inputs to measure the error on."""

    label: str
    """What a message calls it."""
    npz: bytes


class Derivation(msgspec.Struct, frozen=True, kw_only=True):
    """A variant that has yet to be made."""

    parent: Parent
    steps: Steps
    samples: tuple[Sample, ...] = ()
    check: bool = True
    """Whether a lossy variant is run beside its parent."""


class DeriveRequest(Steps, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The arguments of `derive`, as a service takes them."""

    name: str
    inputs: list[bytes] = []
    """The contents of .npz files."""
    check: bool = True
    aliases: list[str] = []
    tags: dict[str, str] = {}

    @property
    def steps(self) -> Steps:
        return Steps(**{field: getattr(self, field) for field in Steps.__struct_fields__})


def checked_steps(steps: Steps, *, check: bool, has_samples: bool) -> Steps:
    """`steps` with plain types, unless they are wrong for any model."""
    try:
        plain = msgspec.to_builtins(steps, enc_hook=_plain)
        msgspec.json.encode(plain)  # refuses a name that is not Unicode
        steps = msgspec.convert(plain, Steps)
    except (ValueError, TypeError) as error:
        raise invalid_step(f"invalid steps: {error}") from None
    for flag, given, known in (("compute", steps.compute, COMPUTE), ("weights", steps.weights, WEIGHTS)):
        if given is not None and given not in known:
            raise invalid_step(f"`{flag}` must be one of {', '.join(known)}, not {given!r}")
    if not (steps.is_lossy or steps.cut_from or steps.cut_at or steps.rename or steps.dims):
        raise invalid_step("there is no step: give a cut, a new name, a dim or a precision")
    if steps.max_error is not None and not 0 <= steps.max_error < math.inf:
        raise invalid_step(f"the largest error must be a number from 0 up, not {steps.max_error}")
    if not check and (has_samples or steps.max_error is not None):
        raise invalid_step("without the check no error is measured, so it takes neither inputs nor a bound")
    for name, size in steps.dims.items():
        if size < 0:
            raise invalid_step(f"the size of {name!r} must be 0 or more, not {size}")
    for name, count in Counter(steps.rename.values()).items():
        if not name or count > 1:
            raise invalid_step(f"two values would be named {name!r}" if name else "a new name is empty")
    return steps


def _plain(given: Any) -> object:
    """A mapping as a dict, and a number of NumPy as Python's."""
    if isinstance(given, Mapping):
        return dict(given)
    if not hasattr(given, "tolist"):
        raise TypeError(f"{given!r:.60} is neither a text nor a number")
    return given.tolist()


def invalid_step(problem: str) -> IngestError:
    return IngestError(Code.INVALID_OPTION, problem)
