"""What the pool is given to run. It stands apart from the pool, which workers need not import."""

from collections.abc import Callable

import msgspec

from ingest.options import Limits
from ingest.processes import messages
from ingest.processes.conversation import Conversation
from ingest.progress import OnProgress


class Task(msgspec.Struct, frozen=True):
    """Something for a worker to do, and the limits that it is held to."""

    call: Callable[[Conversation], object]
    name: str
    """The model, for the log."""
    limits: Limits
    operators: messages.Operators
    on_progress: OnProgress | None = None
