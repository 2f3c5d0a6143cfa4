"""What passes between the pipeline and a worker, each as a pickle behind its length."""

import pickle
import struct
from typing import Literal, TypeAlias

import msgspec

from ingest.errors import IngestError
from ingest.options import Options
from ingest.pipeline.events import Result
from ingest.registry.publishing import Pending
from ingest.wire.stamp import Stamp

HEADER = struct.Struct("<Q")


class Input(msgspec.Struct, frozen=True):
    """Where a worker finds a model."""

    path: str
    form: Literal["files", "lone-file", "graph"] = "files"
    """A model with its data files around it, one that can have none, or a folder from `save_graph`."""
    stamps: frozenset[Stamp] | None = None
    """If given, a file whose stamp is none of these has changed since the caller saw it complete."""
    versions: dict[str, str] | None = None
    """For a download that a later run may skip, the version of each remote file by its location."""


class Operators(msgspec.Struct, frozen=True):
    """The operator classes that the caller registered, and the import path that they need."""

    pickled: bytes = b""
    path: tuple[str, ...] = ()
    fingerprint: str = ""
    """Changes when the classes may have."""


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """One model to ingest. It names everything by absolute path and holds no tensor."""

    registry: str
    input: Input
    source: str
    """As the caller wrote it."""
    origin: str
    """As the manifest records it."""
    name: str
    options: Options
    compress: bool
    operators: Operators
    receipt: str | None
    """The settings under which a later run may skip the model, if its files outlast the job."""
    progress: bool
    """Whether anybody listens. Reports cost the pipeline more than all else about a small model."""


# To a worker


class Ingest(msgspec.Struct, frozen=True):
    job: Job
    staging: str
    """The job's folder, whose lease the pipeline holds."""


class Help(msgspec.Struct, frozen=True):
    """Call a task of another worker's job."""

    task: bytes
    operators: Operators


class Grant(msgspec.Struct, frozen=True):
    granted: bool


class Answer(msgspec.Struct, frozen=True):
    ticket: int
    pickled: bytes


# From a worker


class Started(msgspec.Struct, frozen=True):
    """The worker has taken the request: from here on, its death is the model's failure."""


class PhaseBegun(msgspec.Struct, frozen=True):
    phase: str


class BytesDone(msgspec.Struct, frozen=True):
    done: int
    total: int | None


class Borrow(msgspec.Struct, frozen=True):
    """Is a worker free? `Grant` answers, and after a yes comes the `Errand`."""

    ticket: int


class Errand(msgspec.Struct, frozen=True):
    ticket: int
    task: bytes


class Written(msgspec.Struct, frozen=True):
    """A new version that the pipeline has yet to publish."""

    version: Pending
    result: Result
    """What to report, unless another publisher takes the number first."""
    receipt: str | None
    """Its path in the job's folder."""


class Done(msgspec.Struct, frozen=True):
    value: Result | Written | bytes | IngestError
    traceback: str = ""


Progress: TypeAlias = PhaseBegun | BytesDone


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body
