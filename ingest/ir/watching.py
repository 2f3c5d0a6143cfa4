"""Notes all that the phases learn from a model's weights, so that their graph can serve other weights.

A phase that needs one fact puts it as a question to `ask`. One that reads a tensor in any other way is still
right: the graph then serves only weights in which that tensor is the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import methodcaller
from typing import Any, TypeAlias, TypeVar

from ingest.buffers import Buffer
from ingest.ir.data import INLINE_BYTES, MemoryData, TensorData
from ingest.ir.dtypes import DType

_MOST_READ_BYTES = 4 << 20

_Answer = TypeVar("_Answer", bound=bytes | str | tuple[int, ...] | None)
"""No float, since 0.0 equals -0.0."""
_Asked: TypeAlias = tuple[Callable[..., object], tuple[TensorData, ...]]


class Watch:
    """The weights of one model, and the answers that they have given."""

    def __init__(self, weights: Sequence[TensorData]) -> None:
        self.weights = weights
        self.answers: dict[_Asked, Any] = {}
        self.is_complete = True
        """False once a weight has been read in a way that `answers` does not tell."""

    def holds_for(self, weights: Sequence[TensorData]) -> bool:
        """Whether other weights, with the same dtypes and shapes, give the same answers."""
        return all(
            question(*[actual(data, weights) for data in tensors]) == answer
            for (question, tensors), answer in self.answers.items()
        )


class WatchedData(TensorData):
    """Stands for the weight at `index` of whichever model the graph serves."""

    __slots__ = ("_base", "_key", "_nbytes", "index", "watch")

    def __init__(
        self, watch: Watch, index: int, key: str, shape: tuple[int, ...], base: WatchedData | None = None
    ) -> None:
        super().__init__((weight := watch.weights[index]).dtype, shape)
        self.watch = watch
        self.index = index
        self._key = key
        self._base = base
        self._nbytes = None if weight.dtype is DType.STRING else weight.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        """What another process reads is not seen."""
        self.watch.is_complete = False
        return actual, (actual(self, self.watch.weights), ())

    @property
    def nbytes(self) -> int:
        return super().nbytes if self._nbytes is None else self._nbytes

    @property
    def key(self) -> str:
        return self._key

    @property
    def base(self) -> TensorData:
        return self._base or self

    def _reshaped(self, shape: tuple[int, ...]) -> TensorData:
        if self._nbytes is not None and self._nbytes <= INLINE_BYTES:  # like a MemoryData, it is its own base
            return WatchedData(self.watch, self.index, f"{self._key}{shape}", shape)
        base = self._base or self
        return base if shape == base.shape else WatchedData(self.watch, self.index, base.key, shape, base)

    def head(self, count: int) -> bytes:
        return ask(_head_of(count), self)

    def chunks(self) -> Iterator[Buffer]:
        watch, weight = self.watch, self.watch.weights[self.index]
        if self._nbytes is None or self._nbytes > _MOST_READ_BYTES:
            watch.is_complete = False
            return weight.chunks()
        # The digest is of the very copy that is handed out, since a file can change between two reads.
        copy = MemoryData(self.dtype, self.shape, weight.tobytes())
        if watch.answers.setdefault((_digest, (self,)), copy.digest) != copy.digest:
            watch.is_complete = False
        self._digest = copy.digest
        return copy.chunks()


@cache
def _head_of(count: int) -> Callable[[TensorData], bytes]:
    return methodcaller("head", count)


def _digest(data: TensorData) -> str:
    return data.digest


def actual(data: TensorData, weights: Sequence[TensorData]) -> TensorData:
    """The tensor that `data` stands for among `weights`, or else itself."""
    if type(data) is not WatchedData:
        return data
    weight = weights[data.index]
    return weight if weight.shape == data.shape else weight.reshaped(data.shape)


def ask(question: Callable[..., _Answer], *tensors: TensorData) -> _Answer:
    """`question(*tensors)`, which must depend on nothing but their dtypes, shapes and contents."""
    for data in tensors:
        if type(data) is WatchedData:
            answers, weights = data.watch.answers, data.watch.weights
            if (question, tensors) not in answers:
                answers[question, tensors] = question(*[actual(each, weights) for each in tensors])
            answer: _Answer = answers[question, tensors]
            return answer
    return question(*tensors)
