"""What a caller can choose about one ingestion."""

from collections.abc import Iterable
from typing import Annotated, Literal, TypeAlias

import msgspec

from ingest.errors import Code, IngestError

_DAY = 86400

Positive = Annotated[int, msgspec.Meta(gt=0)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=_DAY)]

Opset: TypeAlias = int | Literal["source"] | None
"""The opset of an export. None is the default: the lowest from 21 up that holds the graph."""

ServingLayout: TypeAlias = Literal["triton", "mlflow", "numpy"]
"""The folder that an export is written as: a model server's, or a NumPy module."""

LOWEST_CHOSEN_OPSET = 11


class Dialect(msgspec.Struct, frozen=True):
    """The ONNX that an export is written in."""

    opset: Opset = None
    standard: bool = False
    """Whether it has only ONNX's own operators."""
    operators: frozenset[str] | None = None
    """The only operators that it has, as `qualified_name` gives them. None for any."""

    @property
    def limits_operators(self) -> bool:
        return self.standard or self.operators is not None


ANY_DIALECT = Dialect()


def strings(given: Iterable[str]) -> tuple[str, ...]:
    """An argument that takes several strings. A lone string counts as one, not as its characters."""
    return (given,) if isinstance(given, str) else tuple(given)


def checked_seconds(given: object, name: str) -> float:
    """The argument or variable `name`, which is a span of time."""
    try:
        seconds: float = msgspec.convert(str(given).strip(), Seconds, strict=False)
    except msgspec.ValidationError:
        problem = f"{name} must be a number of seconds above 0 and up to {_DAY}, not {given!r}"
        raise IngestError(Code.INVALID_OPTION, problem) from None
    return seconds


def checked_opset(given: object, newest: int | None = None) -> Opset:
    """An export's opset as a caller typed it. How high it may be depends on the model."""
    if isinstance(given, str) and given.isascii() and given.isdigit() and len(given) < 20:
        given = int(given)
    if given is None:
        return None
    if given == "source":
        return "source"
    if type(given) is not int or not LOWEST_CHOSEN_OPSET <= given <= (newest or given):
        choice = f"'source' or a number from {LOWEST_CHOSEN_OPSET} to {newest or 'the newest'}"
        raise IngestError(Code.INVALID_OPTION, f"the opset must be {choice}, not {given!r:.40}")
    return given


class Limits(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Bounds on one model, set above what real models bring."""

    depth: Positive = 30  # protobuf itself stops at 33 nested subgraphs
    nodes: Positive = 5_000_000
    rank: Positive = 64  # NumPy's own limit
    graph_bytes: Positive = 1 << 30
    sparse_bytes: Positive = 4 << 30
    seconds: Annotated[float, msgspec.Meta(gt=0)] = 3600.0
    memory_bytes: Positive = 16 << 30

    def check(self, limit: str, amount: int, what: str) -> None:
        """Refuse `amount` of `what` if it is past the limit with the name `limit`."""
        if amount > (allowed := getattr(self, limit)):
            raise IngestError(Code.LIMIT_EXCEEDED, f"{what} is over the limit of {allowed} (limits.{limit})")


class Policy(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a model must be like to be published. The default allows all."""

    max_opset: Positive | None = None
    domains: tuple[str, ...] | None = None
    """Those, beside ONNX's default one, whose operators it may use."""
    denied_operators: tuple[str, ...] = ()
    allow_opaque: bool = True
    max_bytes: Positive | None = None
    keep_signature: bool = False
    """Refuse a version that would break the callers of the one before it."""
    check: bool = False
    """Refuse a version whose IR does not agree with its original in onnxruntime."""

    @property
    def reads_source(self) -> bool:
        return self.max_opset is not None or self.domains is not None or bool(self.denied_operators)


NO_POLICY = Policy()


class Options(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a model becomes IR."""

    strict: bool = False
    """Refuse a model that needs a repair, instead of warning."""
    simplify: bool = True
    enable: tuple[str, ...] = ()
    """Passes to run that are off by default."""
    disable: tuple[str, ...] = ()
    dims: dict[str, Annotated[int, msgspec.Meta(ge=0)]] = {}
    """Sizes for symbolic input dims."""
    data_roots: tuple[str, ...] = ()
    """Folders, beside the model's own, where external data may lie."""
    limits: Limits = Limits()
