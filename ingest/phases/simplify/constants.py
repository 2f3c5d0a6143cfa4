"""Finds constants with equal contents, and reads a large one only if another starts as it does."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

from ingest.ir import TensorData
from ingest.ir.data import INLINE_BYTES, START_BYTES

_Label = TypeVar("_Label")


class ConstantPool(Generic[_Label]):
    """Labelled constants, of which equal ones become one."""

    def __init__(self) -> None:
        self._first: dict[Hashable, tuple[_Label, TensorData]] = {}

    def first_like(self, label: _Label, data: TensorData) -> _Label:
        """The label of the first constant seen here with the type and the bits of `data`."""
        entry = label, data
        if data.nbytes <= INLINE_BYTES:
            return self._first.setdefault((data.dtype, data.shape, data.tobytes()), entry)[0]
        # Each test files both rivals one level down, so no tensor is compared with more than one other.
        key: Hashable = (data.dtype, data.shape)
        for mark in (_start, _head, _digest):
            first, rival = self._first.setdefault(key, entry)
            if rival.base is data.base:
                return first
            self._first.setdefault((key, mark(rival)), (first, rival))
            key = (key, mark(data))
        return self._first.setdefault(key, entry)[0]


def first_equals(*tensors: TensorData) -> tuple[int, ...]:
    """For each tensor, the position of the first that equals it."""
    return tuple(map(ConstantPool[int]().first_like, range(len(tensors)), tensors))


def _start(data: TensorData) -> bytes:
    return data.head(START_BYTES)


def _head(data: TensorData) -> bytes:
    return data.head(INLINE_BYTES)


def _digest(data: TensorData) -> str:
    return data.digest
