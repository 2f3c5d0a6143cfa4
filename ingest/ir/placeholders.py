"""Stands in for stored tensors in a trial export, which should not have to read them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from ingest.buffers import Buffer
from ingest.ir.data import TensorData
from ingest.ir.dtypes import DType


class Placeholder(TensorData):
    """A tensor that is known by its dtype, its shape and a key. If it is read, it gives the real bytes."""

    __slots__ = ("_real", "is_revealed", "is_wanted")

    def __init__(
        self, key: str, dtype: DType, shape: tuple[int, ...], real: Callable[[], TensorData]
    ) -> None:
        super().__init__(dtype, shape, key)
        self._real = real
        self.is_wanted = False
        """Whether a rule has asked for the values."""
        self.is_revealed = False
        """Whether rules may read the values, since a node would be refused without them."""

    def chunks(self) -> Iterator[Buffer]:
        return self._real().chunks()


def may_inspect(data: TensorData) -> bool:
    """Whether a rule may read the values. If not, it takes the form that holds for any."""
    if not isinstance(base := data.base, Placeholder):
        return True
    base.is_wanted = True
    return base.is_revealed


def reveal_wanted(tensors: Iterable[TensorData]) -> bool:
    """Let rules read those of these tensors that they have asked for in vain. False if there are none."""
    bases = (data.base for data in tensors)
    wanted = [
        base for base in bases if isinstance(base, Placeholder) and base.is_wanted and not base.is_revealed
    ]
    for placeholder in wanted:
        placeholder.is_revealed = True
    return bool(wanted)
