"""What passes between the pool and a worker, each as a pickle behind its length."""

import pickle
import struct

import msgspec

HEADER = struct.Struct("<Q")


class Operators(msgspec.Struct, frozen=True):
    """The operator classes that the caller registered, and the import path that they need."""

    pickled: bytes = b""
    path: tuple[str, ...] = ()
    fingerprint: str = ""
    """Changes when the classes may have."""


# To a worker


class Request(msgspec.Struct, frozen=True):
    """A task for the worker."""

    task: bytes
    """A pickled callable that takes a `Conversation`. It may name the classes of `operators`."""
    name: str
    """The model, for the log."""
    operators: Operators
    progress: bool
    """Whether anybody listens."""


class Turn(msgspec.Struct, frozen=True):
    """The answer to `Next`: an item of the latest offer that is not done with."""

    index: int
    result: bytes | None = None
    """What a helper made of it. None: nobody has taken it, so the worker does it itself."""


# From a worker


class Loaded(msgspec.Struct, frozen=True):
    """The worker's first message: it has done its imports."""


class Started(msgspec.Struct, frozen=True):
    """The worker has taken the request: from here on, its death is the model's failure."""


class Logged(msgspec.Struct, frozen=True):
    """A log record. It may come at any time after `Loaded`."""

    level: int
    event: str
    fields: dict[str, object]


class Subject(msgspec.Struct, frozen=True):
    """The worker turns to another part of its task, which has its own limits. Errors name it."""

    text: str


class Offer(msgspec.Struct, frozen=True):
    """Pickled items for a pickled function. The worker keeps the first, and others may take the rest."""

    function: bytes
    items: list[bytes]


class Next(msgspec.Struct, frozen=True):
    """The worker has nothing to do until it gets a `Turn`."""


class Done(msgspec.Struct, frozen=True):
    """The worker's last message about a task."""

    value: object
    """What the task returned, or an IngestError."""


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body
