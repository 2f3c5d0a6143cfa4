"""What passes between the pool and a worker, each as a pickle behind its length."""

import pickle
import struct
from importlib import import_module

import msgspec

HEADER = struct.Struct("<Q")


class Operators(msgspec.Struct, frozen=True):
    """The operator classes that the caller registered, and the import path that they need."""

    pickled: bytes = b""
    path: tuple[str, ...] = ()
    fingerprint: str = ""
    """Changes when the classes may have."""


class Named(msgspec.Struct, frozen=True):
    """A call of a function that only the worker imports. It gets the `Conversation` after its arguments."""

    module: str
    function: str
    arguments: tuple[object, ...]

    def __call__(self, conversation: object) -> object:
        return getattr(import_module(self.module), self.function)(*self.arguments, conversation)


# To a worker


class Request(msgspec.Struct, frozen=True):
    task: bytes
    """A pickled callable that takes a `Conversation`. It may name the classes of `operators`."""
    operators: Operators
    progress: bool
    """Whether anybody listens."""


class Grant(msgspec.Struct, frozen=True):
    granted: bool


class Answer(msgspec.Struct, frozen=True):
    ticket: int
    pickled: bytes


# From a worker


class Started(msgspec.Struct, frozen=True):
    """The worker has taken the request: from here on, its death is the model's failure."""


class Borrow(msgspec.Struct, frozen=True):
    """Is a worker free? `Grant` answers, and after a yes comes the `Errand`."""

    ticket: int


class Errand(msgspec.Struct, frozen=True):
    ticket: int
    task: bytes


class Done(msgspec.Struct, frozen=True):
    value: object
    """What the task returned, or an IngestError."""
    traceback: str = ""


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body
