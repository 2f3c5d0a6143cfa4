"""The stand-in for a run-time value, which takes NumPy's and Python's protocols to their implementations."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ingest import ops
from ingest.errors import Code, IngestError
from ingest.ir import DType, SequenceType
from ingest.tracing.blame import TraceError, blame
from ingest.tracing.evaluation import contents_of
from ingest.tracing.numpy_api import FUNCTIONS, VIEWS, indexing, shapes, writing
from ingest.tracing.numpy_api.arguments import (
    UNSUPPORTED,
    as_array,
    as_dtype,
    cast,
    count,
    holds_symbolic,
    rank,
    require,
)
from ingest.tracing.numpy_api.creation import NEW_ARRAYS
from ingest.tracing.numpy_api.ufuncs import apply_operator, apply_ufunc
from ingest.tracing.symbolic import Symbolic, as_traced, copied, mutable, weakened

__all__ = ["Traced", "Weight", "as_dtype", "is_weak", "weakened"]

_NEVER_SCALAR = frozenset({"where", "select", "pad", "tile", "roll", "tensordot", "linalg.tensordot", "cov"})
"""Functions whose result is an array, which `+=` changes in place, even if its rank is 0."""
_CALL_NAME = re.compile(r"^(numpy|ndarray)\.[\w.]+: ")


class _UnsupportedAttribute(IngestError, AttributeError):
    """It is an AttributeError too, so that `hasattr` works."""


def _call(name: str, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Run an implementation. Whatever goes wrong in it is reported as an error of the call `name`."""
    try:
        return function(*arguments, **named)
    except IngestError as error:
        # It may name a function that the implementation called, and the user did not.
        problem = error.problem if isinstance(error, TraceError) else error.message
        raise blame(f"{name}: {_CALL_NAME.sub('', problem)}", error.code) from None
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise blame(f"{name}: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    """The error's text, without the name of an implementation that could not take the arguments."""
    if keyword := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
        return f"`{keyword[1]}` cannot be traced"
    if re.search(r"\(\) takes .* positional argument", str(error)):
        return "it cannot be traced with so many positional arguments: pass the later ones by name"
    return re.sub(r"^[\w.<>]+\(\) ", "it is ", str(error))


def _function(name: str, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
    """The function of this name below `numpy`."""
    if name in VIEWS:
        result = VIEWS[name](*arguments, **named)
    else:
        require(name in FUNCTIONS, UNSUPPORTED)
        result = _own(FUNCTIONS[name](*arguments, **named))
        if name in NEW_ARRAYS:
            result = as_traced(result)
        if name in NEW_ARRAYS or name in _NEVER_SCALAR:
            result = mutable(result)
    return result if out is None else writing.store(out, result)


def _own(result: Any) -> Any:
    """`result` as a new array, since an implementation may return an argument or a view of one."""
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(map(_own, result))
    return copied(result) if isinstance(result, Symbolic) else result


def _ufunc(ufunc: np.ufunc, method: str, /, *inputs: Any, out: Any = (), **options: Any) -> Any:
    where = True
    if method == "__call__" and ufunc.__name__ not in FUNCTIONS:
        where = options.pop("where", True)
        require(where is True or out, "`where` needs `out`, or the other elements would be undefined")
        results = _own(apply_ufunc(ufunc, *inputs, **options))
    elif method == "outer":
        a, b = map(as_array, inputs)
        results = ufunc(shapes.expand_dims(a, [*range(-b.ndim, 0)]), b, **options)
    else:
        results = _function(ufunc.__name__ + f".{method}" * (method != "__call__"), *inputs, **options)
    if not out:
        return results
    pairs = zip(out, results if ufunc.nout > 1 else [results], strict=True)
    casting = options.get("casting", "same_kind")
    stored = [new if old is None else writing.store(old, new, where, casting) for old, new in pairs]
    return tuple(stored) if ufunc.nout > 1 else stored[0]


def _updated(ufunc: np.ufunc, target: Traced, other: Any) -> Any:
    """`target += other`."""
    result = apply_operator(ufunc, target, other)
    if target._is_scalar():
        return result
    target._assign(writing.converted(result, target))  # it was an operand, so the result is no smaller
    return target


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    name = f"numpy.{ufunc.__name__}"

    def method(*operands: Any) -> Any:
        if getattr(operands[-1], "__array_ufunc__", True) is None:  # NumPy's sign to leave it to the other
            return NotImplemented
        return _call(name, apply_operator, ufunc, *(operands[::-1] if reflected else operands))

    return method


def _operators(ufunc: np.ufunc) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
    """A binary operator's plain, reflected and in-place methods."""
    name = f"numpy.{ufunc.__name__}"
    return _operator(ufunc), _operator(ufunc, True), lambda x, other: _call(name, _updated, ufunc, x, other)


def _method(name: str) -> Callable[..., Any]:
    """A method that is NumPy's function of the same name."""
    return lambda self, *given, **named: _call(f"ndarray.{name}", _function, name, self, *given, **named)


def _to_int(rounding: np.ufunc) -> Callable[..., Any]:
    """`round(x)`, `math.floor(x)` and the like, which give a Python int."""

    def apply(x: Traced) -> Any:
        require(x.ndim == 0, "only a scalar can become a Python int")
        return weakened(cast(x if x.dtype.kind in "biu" else rounding(x), np.int64))

    return lambda self: _call(f"numpy.{rounding.__name__}", apply, self)


class Traced(Symbolic):
    """A value that is known only at run time. A traced function sees any other as a NumPy array."""

    __slots__ = ()

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __divmod__, __rdivmod__ = _operator(np.divmod), _operator(np.divmod, True)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __neg__, __pos__ = _operator(np.negative), _operator(np.positive)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.invert)
    __floor__, __ceil__, __trunc__ = map(_to_int, (np.floor, np.ceil, np.trunc))

    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin, any, all = map(_method, ("max", "min", "argmax", "argmin", "any", "all"))
    cumsum, cumprod, clip, round, dot = map(_method, ("cumsum", "cumprod", "clip", "round", "dot"))
    ravel, squeeze, swapaxes, repeat, copy = map(_method, ("ravel", "squeeze", "swapaxes", "repeat", "copy"))
    take, nonzero, diagonal, trace = map(_method, ("take", "nonzero", "diagonal", "trace"))
    argsort, searchsorted = map(_method, ("argsort", "searchsorted"))
    conj = conjugate = lambda self: _call("ndarray.conj", shapes.real, self)

    device = "cpu"

    @property
    def size(self) -> Any:
        return count(self)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property
    def real(self) -> Any:
        return _call("ndarray.real", shapes.real, self)

    @property
    def imag(self) -> Any:
        return _call("ndarray.imag", _function, "imag", self)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return _call("ndarray.mT", shapes.swapaxes, self, -1, -2)

    def transpose(self, *axes: Any) -> Any:
        return _call("ndarray.transpose", shapes.transpose, self, _unpacked(axes) if axes else None)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return _call("ndarray.reshape", shapes.reshape, self, _unpacked(shape), **options)

    def flatten(self, order: str = "C") -> Any:
        return _call("ndarray.flatten", shapes.reshape, self, -1, order, copy=True)

    def astype(self, dtype: DType | DTypeLike, **options: Any) -> Any:
        return _call("ndarray.astype", shapes.astype, self, dtype, **options)

    def compress(self, condition: Any, *others: Any, **named: Any) -> Any:
        return _call("ndarray.compress", _function, "compress", condition, self, *others, **named)

    def sort(self, axis: int = -1, *others: Any, **named: Any) -> None:
        _call("ndarray.sort", _function, "sort", self, axis, *others, out=self, **named)

    def fill(self, value: Any) -> None:
        _call("ndarray.fill", writing.setitem, self, ..., value)

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None and self.is_weak:
            raise blame("round: Python's rounding to decimals cannot be traced: use np.round")
        return _to_int(np.rint)(self) if digits is None else self.round(digits)

    def __copy__(self, _memo: object = None) -> Any:
        return weakened(self) if self.is_weak else copied(self)

    __deepcopy__ = __copy__

    def __getitem__(self, key: Any) -> Any:
        if isinstance(self.type, SequenceType):
            return ops.SequenceAt()(self, key)
        return _call("ndarray.__getitem__", indexing.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _call("ndarray.__setitem__", writing.setitem, self, key, value)

    def __len__(self) -> int:
        kind = self.type
        size = kind.length if isinstance(kind, SequenceType) else next(iter(self.value.shape or ()), None)
        if not isinstance(size, int):
            problem = f"the length of {self!r} is not static: use ops.Loop, or shape[0] for len"
            raise blame(problem, Code.RUN_TIME_VALUE)
        return size

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def _contents(self, problem: str, remedy: str) -> Any:
        """The array, for Python to branch on or convert. This is where a rewrite reads a weight."""
        if (array := contents_of(self.value)) is not None:
            return array
        problem = f"Python cannot {problem} {self!r}, which is known only at run time"
        raise blame(f"{problem}: {remedy}", Code.RUN_TIME_VALUE)

    def __bool__(self) -> bool:
        return bool(self._contents("branch on", "use ops.If, np.where, or np.minimum for min"))

    def __index__(self) -> int:
        remedy = (
            "pass like=x to np.zeros or np.arange, index a NumPy array by ops.Gather, or loop by ops.Loop"
        )
        return operator.index(self._contents("read", remedy))

    def __int__(self) -> int:
        return int(self._contents("read", "use math.trunc or astype for int"))

    def __float__(self) -> float:
        return float(self._contents("read", "use NumPy's functions, and astype"))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        remedy = (
            "pass like=x to np.asarray, np.arange and the like, join a list by np.stack, multiply dims by"
            " math.prod, or index a NumPy array by ops.Gather"
        )
        contents = self._contents("read", remedy)
        array = np.array(contents, dtype, copy=copy)
        if array is contents and not self._is_scalar():  # NumPy would share the memory, so neither may change
            self._root()._is_shared = True
            array = array.view()
            array.flags.writeable = False
        return array

    def item(self, *index: Any) -> Any:
        return self._contents("read", "leave out ndarray.item").item(*index)

    def tolist(self) -> Any:
        return self._contents("read", "leave out ndarray.tolist").tolist()

    def __getattr__(self, name: str) -> Any:
        if name == "value":
            return self._recomputed()
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(
                f"neither a traced value nor a NumPy array has {name!r}", name=name, obj=self
            )
        error = blame(f"ndarray.{name}: {UNSUPPORTED}")
        raise _UnsupportedAttribute(error.code, error.message)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = f"numpy.{ufunc.__name__}" + f".{method}" * (method != "__call__")
        return _call(name, _ufunc, ufunc, method, *inputs, **options)

    def __array_function__(
        self, function: Any, types: Collection[type], arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> Any:
        name = f"{function.__module__}.{function.__name__}"
        return _call(name, _function, name.removeprefix("numpy."), *arguments, **named)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return _NAMESPACE


Symbolic._subclass = Traced


class Weight(np.ndarray[Any, Any]):
    """A weight or a view of one. Unlike a plain array, it takes a traced index, as in `table[ids]`."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array  # what is computed from a weight is plain

    def _is_traced_by(self, key: Any) -> bool:
        """False for a copy of a weight, since a traced view would miss a write to it."""
        parts = key if isinstance(key, tuple) else (key,)
        entries = [(part.start, part.stop, part.step) if isinstance(part, slice) else part for part in parts]
        return not self.flags.writeable and holds_symbolic(entries)

    def __getitem__(self, key: Any) -> Any:
        if self._is_traced_by(key):
            return _call("ndarray.__getitem__", indexing.getitem, self, key)
        return super().__getitem__(key)

    def take(self, indices: Any, *others: Any, **named: Any) -> Any:
        if holds_symbolic(indices):
            return _call("ndarray.take", _function, "take", self, indices, *others, **named)
        return super().take(indices, *others, **named)


class _Namespace:
    """NumPy as the array API's namespace. It also traces the calls that NumPy hands to no protocol."""

    def __getattr__(self, name: str) -> Any:
        original = getattr(np, name)
        if isinstance(original, np.ufunc) or (name not in FUNCTIONS and name not in VIEWS):
            return original

        def call(*arguments: Any, **named: Any) -> Any:
            if name in NEW_ARRAYS or holds_symbolic([*arguments, *named.values()]):
                return _call(f"numpy.{name}", _function, name, *arguments, **named)
            return original(*arguments, **named)

        return call


_NAMESPACE = _Namespace()


def is_weak(operand: object) -> bool:
    """Whether it has no dtype of its own in a call of an operator, where a list has none either."""
    return (
        operand.is_weak if isinstance(operand, Traced) else not isinstance(operand, np.ndarray | np.generic)
    )


def _unpacked(arguments: tuple[Any, ...]) -> Any:
    """NumPy takes `f(2, 3)` and `f((2, 3))` alike."""
    return arguments[0] if len(arguments) == 1 and not _is_int(arguments[0]) else arguments


def _is_int(argument: Any) -> bool:
    return isinstance(argument, int | np.integer) or (isinstance(argument, Traced) and rank(argument) == 0)
