"""Finds constants with equal contents, and reads a large one only if another starts as it does."""

from __future__ import annotations

from collections.abc import Hashable

from ingest.ir import TensorData, Value
from ingest.ir.data import INLINE_BYTES, START_BYTES


class ConstantPool:
    """The constants of a graph, of which equal ones become one."""

    def __init__(self) -> None:
        self._first: dict[Hashable, Value] = {}

    def first_like(self, value: Value, data: TensorData) -> Value:
        """The first constant seen here with the type and the bits of `value`, which holds `data`."""
        key: Hashable = (data.dtype, data.shape)
        if data.nbytes <= INLINE_BYTES:
            return self._first.setdefault((key, data.tobytes()), value)
        # Each test files both rivals one level down, so no tensor is compared with more than one other.
        for mark in (_start, _head, _digest):
            rival = self._first.setdefault(key, value)
            if rival is value or rival.data is None or rival.data.base is data.base:
                return rival
            self._first.setdefault((key, mark(rival.data)), rival)
            key = (key, mark(data))
        return self._first.setdefault(key, value)


def _start(data: TensorData) -> bytes:
    return data.head(START_BYTES)


def _head(data: TensorData) -> bytes:
    return data.head(INLINE_BYTES)


def _digest(data: TensorData) -> str:
    return data.digest
