"""Errors and warnings, with the stable codes that docs/errors.md lists."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Any

import msgspec

from ingest.logs import log
from ingest.plain import Plain


class Code(StrEnum):
    """The stable codes of errors and warnings."""

    # The source
    NOT_FOUND = "not-found"
    UNREADABLE = "unreadable"
    EMPTY_FILE = "empty-file"
    LFS_POINTER = "lfs-pointer"
    NOT_ONNX = "not-onnx"
    TRUNCATED = "truncated"
    MALFORMED = "malformed"
    SOURCE_CHANGED = "source-changed"
    DATA_MISSING = "external-data-missing"
    DATA_TOO_SHORT = "external-data-too-short"
    DATA_OUTSIDE = "external-data-outside"
    INVALID_URL = "invalid-url"
    URL_REFUSED = "url-refused"
    ACCESS_DENIED = "access-denied"
    DOWNLOAD_FAILED = "download-failed"
    # The model
    INVALID_TENSOR = "invalid-tensor"
    INVALID_GRAPH = "invalid-graph"
    INVALID_NODE = "invalid-node"
    RECURSIVE_FUNCTION = "recursive-function"
    UNSUPPORTED = "unsupported"
    LIMIT_EXCEEDED = "limit-exceeded"
    POLICY = "policy"
    # Repairs: warnings, or errors under `strict`
    UNSORTED_NODES = "unsorted-nodes"
    SHADOWED_NAME = "shadowed-name"
    NEGATIVE_DIM = "negative-dim"
    STALE_TYPE = "stale-type"
    NEWER_OPSET = "newer-opset"
    MISSING_OPSET = "missing-opset"
    UNKNOWN_FORM = "unknown-form"
    UNKNOWN_OPERATOR = "unknown-operator"
    TRAINING_DROPPED = "training-dropped"
    UNUSED_DIM = "unused-dim"
    UNUSED_TENSOR = "unused-tensor"
    LEFT_OUT = "left-out"
    # The call
    INVALID_OPTION = "invalid-option"
    INVALID_NAME = "invalid-name"
    NAME_CONFLICT = "name-conflict"
    RUN_TIME_VALUE = "run-time-value"
    CANNOT_CHECK = "cannot-check"
    INACCURATE = "inaccurate"
    # The registry
    UNKNOWN_MODEL = "unknown-model"
    NOT_A_REGISTRY = "not-a-registry"
    NEWER_FORMAT = "newer-format"
    NO_ORIGINAL = "no-original"
    ALIASED = "aliased"
    ALIAS_MOVED = "alias-moved"
    TAG_CHANGED = "tag-changed"
    DIVERGED = "diverged"
    OTHER_DIGEST = "other-digest"
    OTHER_RECORD = "other-record"
    DAMAGED = "damaged"
    DISK_FULL = "disk-full"
    UNWRITABLE = "unwritable"
    # The cluster
    CLUSTER_UNAVAILABLE = "cluster-unavailable"
    # The service
    INVALID_REQUEST = "invalid-request"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    UNKNOWN_JOB = "unknown-job"
    QUEUE_FULL = "queue-full"
    UNAVAILABLE = "unavailable"
    # Ours
    WORKER_CRASHED = "worker-crashed"
    INTERNAL = "internal"


class IngestError(Exception):
    """A failure with a stable `code`, and a `message` that names the cause."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.message)


def unreadable(path: object, error: OSError) -> IngestError:
    return IngestError(Code.UNREADABLE, f"cannot read {path}: {error.strerror}")


def as_ingest_error(error: Exception, model: str) -> IngestError:
    """What to report for an exception. Any other than an IngestError is our fault, and is logged."""
    if isinstance(error, IngestError):
        return error
    log.error("internal error", model=model, exc_info=error)
    internal = IngestError(Code.INTERNAL, f"unexpected {type(error).__name__}: {error}")
    internal.__cause__ = error
    return internal


@contextmanager
def tolerating(*codes: Code) -> Iterator[None]:
    """Like `contextlib.suppress`, for the errors with these codes."""
    try:
        yield
    except IngestError as error:
        if error.code not in codes:
            raise


@contextmanager
def naming(part: str) -> Iterator[None]:
    """Puts the path of a bundle's part before the message of an error. A lone model's path is empty."""
    try:
        yield
    except IngestError as error:
        if not part:
            raise
        raise IngestError(error.code, f"{part}: {error.message}") from error.__cause__


class ModelWarning(Plain, msgspec.Struct, frozen=True):
    """Something in a model that was repaired or set aside."""

    code: str
    message: str


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name from a model cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
