"""What a caller can choose about one ingestion."""

from typing import Annotated

import msgspec

from ingest.errors import Code, IngestError

Positive = Annotated[int, msgspec.Meta(gt=0)]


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
