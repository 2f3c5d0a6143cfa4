"""A run-time value with its shape and dtype, and how a write to it reaches its views.

A graph's values never change, so a write points the Python object at a new value. Every name for that
object sees the write. Its views lose their values, and each is computed again when it is next read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ingest import ops
from ingest.errors import Code
from ingest.ir import Expr, Node, TensorType, Type, Value
from ingest.ir.tracer import TRACER
from ingest.phases.builder import Builder
from ingest.phases.folding import MOST_GROWTH_BYTES
from ingest.tracing.blame import blame

MOST_EVALUATED = MOST_GROWTH_BYTES // 8
"""A range or a broadcast constant with more elements stays a node, so that the model does not store it."""


def _open_scopes() -> list[Builder]:
    return tracer.scopes if (tracer := TRACER.get(None)) else []


@contextmanager
def _reopened(scope: Any) -> Iterator[None]:
    """Sends new nodes to the graph or body of `scope`, even while a body inside it is running."""
    if scope not in (scopes := _open_scopes()):
        raise blame("this view belongs to a body or a trace that has ended: return it from there")
    inner = scopes[(depth := scopes.index(scope) + 1) :]
    del scopes[depth:]
    try:
        yield
    finally:
        scopes += inner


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

    _subclass: ClassVar[type[Symbolic]]
    """`Traced`, whose module imports this one."""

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
        """Those whose values are up to date."""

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
        if self._is_scalar():
            raise ValueError("a scalar cannot be written to")
        if (root := self._root())._is_shared:
            raise ValueError("the result of np.asarray would miss the change: give it a copy")
        owner = self
        while owner._base is not None and owner._link.read is not None:
            if (write := owner._link.write) is None:
                raise ValueError("the array is a read-only view")
            owner, new = owner._base, write(owner._base, new)
        if any(array.scope is not _open_scopes()[-1] for array in (owner, root)):
            raise ValueError("a body cannot change an array from outside: copy it, and return the copy")
        root._drop_values()  # if it is not the owner, NumPy may or may not change it, so it stays unreadable
        owner.value = as_traced(new).value

    def _root(self) -> Symbolic:
        while self._base is not None:
            self = self._base
        return self

    def _drop_values(self) -> None:
        """Take the value from it and from its views. A view that may be a copy loses its base too."""
        pending = [self]
        while pending:
            array = pending.pop()
            del array.value
            pending += array._views.values() if array._views else ()
            array._views = None
            if array._link.read is None:
                array._base = None

    def _attach(self, base: Symbolic) -> None:
        """Make it a view that the next write to `base` reaches."""
        if base._views is None:
            base._views = WeakValueDictionary()
        base._views[id(self)], self._base = self, base

    def _recomputed(self) -> Value:
        """The value of an array that a write has left without one."""
        stale, array = [], self
        while array._base is not None and id(array) not in (array._base._views or ()):
            stale.append((array, array._base))
            array = array._base
        if not stale:
            raise blame(
                "this array may share memory with one that was changed in place, as `reshape` may or may not"
                " copy: call `copy` on one of them"
            )
        for array, base in reversed(stale):
            read = array._link.read
            assert read is not None
            with _reopened(array.scope):
                array.value = as_traced(read(base)).value
            array._attach(base)
        return self.value


_UNCERTAIN = Link()
"""The link of a result that NumPy may or may not have copied."""


def unevaluated(op: ops.Op, inputs: Iterable[Any], shape: tuple[int, ...]) -> Any:
    """`op` on constants as a traced value, with the first one's dtype. The passes fold it if it is small."""
    main, *_ = scopes = _open_scopes()
    constants = [main.constant(np.asarray(given)) for given in inputs]
    value = Value(main.names.claim("array"), TensorType(constants[0].dtype, shape))
    main.nodes.append(Node(op, constants, [value]))  # the tracer would evaluate it at once
    return Symbolic._subclass(value, scopes[-1])


def as_traced(x: Any) -> Any:
    """`x` as a traced value, even if it is constant. It can be written to, and its results stay nodes."""
    if isinstance(x, Symbolic):
        return x
    array = np.asarray(x)
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    return unevaluated(ops.Expand(), [distinct, np.array(array.shape, np.int64)], array.shape)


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
    if isinstance(base, np.ndarray) and isinstance(contents, Symbolic):  # no write could reach the array
        base, link = mutable(copied(contents)), Link(read=copied)
    if not isinstance(base, Symbolic) or base._is_scalar():
        return copied(contents) if isinstance(contents, Symbolic) else contents
    if not isinstance(contents, Symbolic):
        node = base.value.producer
        if not contents.size or (node is not None and isinstance(node.op, ops.Shape)):
            return contents  # the static dims of a shape stay plain, so that an attribute can take them
        contents = as_traced(contents)
    result = mutable(copied(contents))
    result._link = link
    result._attach(base)
    return result
