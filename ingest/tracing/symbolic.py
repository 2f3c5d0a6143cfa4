"""A run-time value with its shape and dtype, and how a write to it reaches its views.

A graph's values never change, so a write points the Python object at a new value. Every name for that
object sees the write, and each of its views is computed again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

import numpy as np

from ingest import ops
from ingest.errors import Code
from ingest.ir import DType, Expr, Node, TensorType, Type, Value
from ingest.ir.dtypes import Array
from ingest.ir.tracer import TRACER
from ingest.phases.builder import Builder
from ingest.tracing.blame import blame


def _open_scopes() -> Sequence[Builder]:
    return tracer.scopes if (tracer := TRACER.get(None)) else ()


class Link(NamedTuple):
    """How a view relates to its base."""

    read: Callable[[Any], Any] | None = None
    """Gives the view of a base. None if NumPy makes a view or a copy, depending on the memory layout."""
    write: Callable[[Any, Any], Any] | None = None
    """Gives a base with new contents in the view's place. None if the view is read-only."""
    key: object = None
    """The index that selected the view, if one did."""


class Symbolic:
    """The state of a `Traced`, without NumPy's interface, which is written in terms of this class."""

    __slots__ = (
        "__weakref__",
        "_base",
        "_is_array",
        "_is_shared",
        "_link",
        "_views",
        "is_weak",
        "scope",
        "value",
    )

    def __init__(self, value: Value, scope: object, is_weak: bool = False) -> None:
        self.value = value
        self.scope = scope
        """The builder of the graph or body that has the value."""
        self.is_weak = is_weak
        """Whether it stands for a Python number, as a dim does, and so takes the dtype of what it meets."""
        self._is_array = False
        """Whether it can be written to even if its rank is 0."""
        self._is_shared = False
        """Whether `np.asarray` has given out its contents, which would miss a write."""
        self._base: Symbolic | None = None
        self._link = _UNCERTAIN
        self._views: WeakValueDictionary[int, Symbolic] | None = None

    @classmethod
    def _of(cls, array: Array) -> Self:
        """A constant that is traced, so that run-time values can be written to it. The passes fold it."""
        main, *_ = scopes = _open_scopes()
        is_uniform = array.size > 1 and not any(array.strides)
        inputs = [
            main.constant(array.flat[0] if is_uniform else array),
            main.constant(array.shape, DType.INT64),
        ]
        value = Value(main.names.claim("array"), TensorType(inputs[0].dtype, array.shape))
        main.nodes.append(Node(ops.Expand(), inputs, [value]))  # the builder would fold it at once
        return cls(value, scopes[-1])

    @property
    def type(self) -> Type | None:
        return self.value.type

    @property
    def dtype(self) -> np.dtype[Any]:
        if not (dtype := self.value.dtype):
            raise blame(f"the dtype of {self!r} is not known", Code.RUN_TIME_VALUE)
        return dtype.numpy

    @property
    def ndim(self) -> int:
        if self.value.rank is None:
            raise blame(f"the rank of {self!r} is not known: use ops.Shape", Code.RUN_TIME_VALUE)
        return self.value.rank

    @property
    def shape(self) -> tuple[Any, ...]:
        """An int for each static dim, and a traced scalar for each other."""
        return tuple(length(self, axis) for axis in range(self.ndim))

    @shape.setter
    def shape(self, _: object) -> None:
        raise blame("ndarray.shape: it cannot be set in a trace: use reshape")

    def __repr__(self) -> str:
        known = self.value.elements if self.value.rank == 0 else None
        return f"<{known[0]}>" if known and isinstance(known[0], Expr) else repr(self.value)

    def _is_scalar(self) -> bool:
        """Whether it stands for a number or a NumPy scalar, which never changes, and not for an array."""
        return self.value.rank == 0 and not self._is_array

    def _is_view(self, base: Symbolic, key: object) -> bool:
        """Whether it is the view that `base[key]` gave."""
        return self._base is base and self._link.key is key

    def _assign(self, new: Any) -> None:
        """Overwrite the contents with `new`, which has the same shape and dtype."""
        base, (read, write, _) = self._base, self._link
        if self._is_scalar():
            raise ValueError("a scalar cannot be written to")
        if self._root()._is_shared:
            raise ValueError("the result of np.asarray would miss the change: give it a copy")
        if base is not None and read is not None:
            if write is None:
                raise ValueError("the array is a read-only view")
            base._assign(write(base, new))
            return
        if any(owner.scope is not _open_scopes()[-1] for owner in (self, self._root())):
            raise ValueError("a body cannot change an array from outside: copy it, and return the copy")
        if base is not None:
            self._detach()
            base._root()._invalidate()
        self._replace(new)

    def _root(self) -> Symbolic:
        while self._base is not None:
            self = self._base
        return self

    def _replace(self, new: Any) -> None:
        """Take new contents, and pass them on to the views."""
        self.value = (new if isinstance(new, Symbolic) else self._of(np.asarray(new))).value
        for view in self._live_views():
            if view._link.read is None:
                view._invalidate()
            elif view.scope is self.scope:  # any other was made in a body that has ended
                view._replace(view._link.read(self))

    def _invalidate(self) -> None:
        """Make it and its views unreadable. `Traced.__getattr__` explains why to whoever tries."""
        del self.value
        for view in self._live_views():
            view._invalidate()
        self._detach()

    def _detach(self) -> None:
        if self._base is not None and self._base._views:
            del self._base._views[id(self)]
        self._base = None

    def _live_views(self) -> list[Symbolic]:
        return [*self._views.values()] if self._views else []


_UNCERTAIN = Link()
"""The link of a result that NumPy may or may not have copied."""


def length(x: Any, axis: int) -> Any:
    """`x.shape[axis]`, with no nodes for the other dims, and even if the rank is not known."""
    shape = x.value.shape if isinstance(x, Symbolic) else x.shape
    if shape is not None and isinstance(shape[axis], int):
        return shape[axis]
    return weakened(ops.Gather()(ops.Shape()(x), axis))


def weakened(result: Any) -> Any:
    """`result` as a Python number, or as the traced value that stands for one."""
    return type(result)(result.value, result.scope, True) if isinstance(result, Symbolic) else result.tolist()


def copied(x: Any) -> Any:
    """`x` as an array of its own, which the running body may change. It takes no node."""
    if not isinstance(x, Symbolic):
        return x.copy()
    scopes = _open_scopes()
    return type(x)(x.value, scopes[-1] if x.scope in scopes else x.scope)


def mutable(x: Any) -> Any:
    """Marks a new result as an array, even if its rank is 0."""
    if isinstance(x, Symbolic):
        x._is_array = True
    return x


def view(base: Any, link: Link = _UNCERTAIN, contents: Any = None) -> Any:
    """A view of `base`. Its `contents` are read through the link, unless they are given."""
    if contents is None:
        assert link.read is not None
        contents = link.read(base)
    if not isinstance(base, Symbolic) or base._is_scalar():
        return copied(contents) if isinstance(contents, Symbolic) else contents
    if not isinstance(contents, Symbolic):
        node = base.value.producer
        if not contents.size or (node is not None and isinstance(node.op, ops.Shape)):
            return contents  # the static dims of a shape stay plain, so that an attribute can take them
        contents = base._of(np.asarray(contents))
    result = mutable(copied(contents))
    if base._views is None:
        base._views = WeakValueDictionary()
    base._views[id(result)] = result
    result._base, result._link = base, link
    return result
