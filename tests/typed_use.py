"""What a user's type checker must accept. `make lint` runs mypy on it."""

from ingest import ops


def first_step(op: ops.Conv2d | ops.MaxPool1d | ops.ConvTranspose3d) -> int:
    return op.strides[0] * op.dilations[0]
