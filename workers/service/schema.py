"""The JSON that the API takes and gives."""

import re
from datetime import datetime
from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Struct

from ingest import IngestError, Labels, Manifest, ModelWarning
from ingest.derivation import Variant
from workers.config import Role

Status: TypeAlias = Literal["queued", "running", "published", "unchanged", "failed", "cancelled"]
JobKind: TypeAlias = Literal["upload", "source", "watched", "variant"]
Form: TypeAlias = Literal["auto", "file", "tar", "graph"]
SortKey: TypeAlias = Literal[
    "name", "aliases", "version", "nodes", "parameters", "logical_bytes", "opset", "dtype", "time"
]
Mode: TypeAlias = Literal["models", "bundles", "whole"]


class Problem(Struct):
    code: str
    message: str

    @classmethod
    def of(cls, error: IngestError) -> "Problem":
        return cls(str(error.code), error.message.encode(errors="backslashreplace").decode())

    def hiding(self, registry: str) -> "Problem":
        """The problem without the registry's location, which clients must not learn."""
        return Problem(self.code, re.sub(rf"{re.escape(registry)}(?![\w-])", "<registry>", self.message))


class Failure(Struct):
    error: Problem


class Health(Struct):
    status: str


class Caller(Struct, frozen=True):
    """The owner of a request's token. Without tokens, it is the user who runs the service, as admin."""

    name: str
    role: Role


class Ticket(Struct):
    ticket: str


class JobRequest(Struct, forbid_unknown_fields=True):
    source: Annotated[str, msgspec.Meta(min_length=1, max_length=8192, description="A path or a URL.")]
    name: str | None = None
    bundle: bool = False
    aliases: list[str] = []
    tags: dict[str, str] = {}


class Job(Struct, kw_only=True):
    """One model on its way into the registry."""

    id: str
    name: str
    source: str
    actor: str | None = None
    """The name of the token that started it."""
    kind: JobKind = "upload"
    bundle: bool = False
    aliases: list[str] = []
    tags: dict[str, str] = {}
    """The aliases and tags that its version is to get."""
    mark: str | None = None
    """A text from the upload's sender, by which it finds its job among the events."""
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
    variant: Variant | None = None
    created: datetime
    finished: datetime | None = None
    outdated: bool = False
    """True for a watched file's failed or cancelled job, once the file is deleted or has a newer result."""


class PlannedUpload(Struct, forbid_unknown_fields=True):
    name: str
    nbytes: int = 0


class UploadCheck(Struct):
    """The latest version of the model that an upload names, or the reason to refuse the upload."""

    latest: int | None = None
    error: Problem | None = None


class ChosenFile(Struct, forbid_unknown_fields=True):
    """A file on the sender's machine. `path` starts with the name of the chosen folder, if there is one."""

    path: Annotated[str, msgspec.Meta(pattern="^[^/]+(/[^/]+)*$", max_length=4096)]
    nbytes: Annotated[int, msgspec.Meta(ge=0, le=1 << 53)] = 0
    step: int = 0
    """Files that were dropped or picked together have the same step."""
    unreadable: bool = False
    is_model: bool = False
    """Its content is an ONNX model, or the user says so, whatever its name."""
    locations: list[str] = []
    """The data files that it names."""


class ChosenFiles(Struct, forbid_unknown_fields=True):
    files: list[ChosenFile]
    mode: Mode = "models"


class UploadGroup(Struct):
    """The files of one upload, by their index in the request. `members` has their paths in the upload.

    The upload cannot be sent while any file is `missing`, `ambiguous`, or `outside` its model's folder.
    """

    name: str
    source: str
    step: int
    bundle: bool = False
    archive: bool = False
    file: int | None = None
    """The model's own file or archive. A bundle of chosen files has none."""
    members: dict[str, int] = {}
    nbytes: int = 0
    missing: list[str] = []
    ambiguous: list[str] = []
    outside: list[str] = []


class LeftOutFile(Struct):
    file: int
    reason: str


class Groups(Struct):
    uploads: list[UploadGroup]
    left_out: list[LeftOutFile]
    modes: list[Mode]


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
    parameters: int | None
    opset: int | None
    dtype: str | None
    warnings: int
    time: datetime
    aliases: list[str]
    tags: dict[str, str]

    @classmethod
    def of(cls, manifest: Manifest, labels: Labels) -> "Row":
        return cls(
            name=manifest.name,
            version=manifest.version,
            digest=manifest.digest,
            nodes=manifest.nodes,
            logical_bytes=manifest.logical_bytes,
            parameters=manifest.parameters,
            opset=manifest.provenance.opsets.get(""),
            dtype=manifest.dtype,
            warnings=len(manifest.warnings),
            time=manifest.provenance.time,
            aliases=labels.aliases_of(manifest.version),
            tags=labels.tags.get(manifest.version, {}),
        )


class ModelHistory(Struct):
    """`numbers` has the damaged versions too, and `versions` only the sound ones."""

    numbers: list[int]
    versions: list[Row]
    aliases: dict[str, int]
    errors: list[Problem]


class PlacedTag(Struct):
    key: str
    value: str
    version: int


class Match(Struct):
    """The version of a model that a search found, with the labels of all its versions."""

    found: Row
    latest: int
    aliases: dict[str, int]
    tags: list[PlacedTag]


class Matches(Struct, kw_only=True):
    """A page of a search."""

    matches: list[Match] = []
    offset: int
    total: int = 0
    is_whole: bool = True
    """Whether `total` is exact, which it always is."""
    unfit: int = 0
    """The models that match, but are left out since they would not export as asked."""
    errors: list[Problem] = []


class ConditionalTag(Struct, forbid_unknown_fields=True):
    """A tag's new `value`, which is set only if it now has the value `expect`. null stands for no tag."""

    value: str | None
    expect: str | None


class DerivedVersion(Struct):
    ref: str
    logical_bytes: int
    variant: Variant


class Family(Struct):
    """A version's parent, siblings and variants. They are found by digest, so a renamed copy counts."""

    parent: str | None
    """The ref of the version that it was derived from, if the registry has that."""
    siblings: list[DerivedVersion]
    """The variants of its parent, itself among them."""
    variants: list[DerivedVersion]


class DryRun(Struct):
    """A download's file name and size, and the error that would end it early."""

    name: str
    nbytes: int
    error: Problem | None = None


class ModelPage(Struct):
    models: list[Row]
    next: str | None
    total: int
    """The models that match, on all pages."""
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
