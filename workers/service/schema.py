"""The JSON that the API takes and gives."""

import re
from datetime import datetime
from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Struct

from ingest import IngestError, Manifest, ModelWarning
from workers.config import Role

Status: TypeAlias = Literal["queued", "running", "published", "unchanged", "failed", "cancelled"]
Form: TypeAlias = Literal["auto", "file", "tar", "graph"]


class Problem(Struct):
    code: str
    message: str

    @classmethod
    def of(cls, error: IngestError) -> "Problem":
        return cls(str(error.code), error.message.encode(errors="backslashreplace").decode())

    def hiding(self, registry: str) -> "Problem":
        """Where the server keeps its registry is for its log, not for its clients."""
        return Problem(self.code, re.sub(rf"{re.escape(registry)}(?![\w-])", "<registry>", self.message))


class Failure(Struct):
    error: Problem


class Health(Struct):
    status: str


class Caller(Struct, frozen=True):
    """Whose token a request has. If the service has no tokens, it is its own user, who may do all."""

    name: str
    role: Role


class Ticket(Struct):
    ticket: str


class JobRequest(Struct, forbid_unknown_fields=True):
    source: Annotated[str, msgspec.Meta(min_length=1, max_length=8192, description="A path or a URL.")]
    name: str | None = None
    bundle: bool = False


class Job(Struct, kw_only=True):
    """One model on its way into the registry."""

    id: str
    name: str
    source: str
    actor: str | None = None
    """The name of the token that started it."""
    status: Status = "queued"
    phase: str | None = None
    done_bytes: int = 0
    total_bytes: int | None = None
    version: int | None = None
    digest: str | None = None
    new_bytes: int = 0
    saved_bytes: int = 0
    warnings: list[ModelWarning] = []
    error: Problem | None = None
    created: datetime
    finished: datetime | None = None


class JobPage(Struct):
    jobs: list[Job]
    next: str | None


class Row(Struct):
    """A version in a list."""

    name: str
    version: int
    digest: str
    nodes: int
    logical_bytes: int
    warnings: int
    time: datetime
    aliases: list[str]
    tags: dict[str, str]


class ModelPage(Struct):
    models: list[Row]
    next: str | None
    errors: list[Problem]


class Version(Manifest, frozen=True, kw_only=True):
    """A version's manifest, with its aliases and tags."""

    aliases: list[str]
    tags: dict[str, str]


class Removal(Struct):
    removed: list[str]


class Tensor(Struct, omit_defaults=True):
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    part: str | None = None


class Sharer(Struct):
    ref: str
    tensors: int
    nbytes: int


class Sharing(Struct):
    """The weights that other versions have too."""

    shared_bytes: int
    versions: int
    largest: list[Sharer]
    users: dict[str, int]
