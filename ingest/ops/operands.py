"""Reads sizes out of the inputs that configure an operator."""

from ingest.ir import Dim, Shape
from ingest.ops.base import Tensor
from ingest.ops.movement import as_size
from ingest.ops.rules import require, unknown_shape


def given_shape(tensor: Tensor, name: str, count: int) -> Shape:
    """The `count` sizes that an integer tensor holds, with unknown dims for those that are not known."""
    require(tensor.size in (None, count), f"{name} must have {count} elements, not {tensor.size}")
    if tensor.elements is None:
        return unknown_shape(count)
    return tuple(as_size(entry, name) for entry in tensor.elements)


def given_size(tensor: Tensor, name: str) -> Dim:
    return given_shape(tensor, name, 1)[0]
