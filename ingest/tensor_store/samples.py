"""Tells from a few spots of a tensor whether it descends from another, and how large its delta would be."""

from math import inf

import numpy as np

from ingest.ir import DType
from ingest.ir.dtypes import Array
from ingest.storage.parallel import cached_property
from ingest.tensor_store import planes
from ingest.tensor_store.deltas import Delta, Element
from ingest.tensor_store.stored_data import StoredData

_SHARE = 128
_FEWEST_SPOTS, _MOST_SPOTS = 2, 64
_LEAST_SPOT_BYTES, _MOST_SPOT_BYTES = 1 << 13, 1 << 15
_PROBE_BYTES = 1 << 12
_RELATED_BITS = 1.5
"""Between real models, the elements of a tuned tensor gain 3 bits or more, and unrelated ones up to 1."""
_FEWEST_COMPARED = 32
_METADATA_BYTES = 800
_FLOATS: dict[int, Element] = {8: "f1", 16: "f2", 32: "f4", 64: "f8"}
_INTEGERS: dict[int, Element] = {16: "i2", 32: "i4", 64: "i8"}


class Sample:
    """A few spots of a stored tensor, to be held against the same spots of possible bases."""

    def __init__(self, data: StoredData) -> None:
        self.data = data
        self.nbytes = data.nbytes
        count = min(max(self.nbytes >> 20, _FEWEST_SPOTS), _MOST_SPOTS)
        length = min(max(self.nbytes // (_SHARE * count), _LEAST_SPOT_BYTES), _MOST_SPOT_BYTES)
        self._length = min(length, self.nbytes // count) // 8 * 8
        step = self.nbytes // count
        self._starts = [(number * step + (step - self._length) // 2) // 8 * 8 for number in range(count)]

    @cached_property
    def _own(self) -> bytes:
        return self._spots(self.data)

    def _spots(self, data: StoredData) -> bytes:
        return b"".join(data.peek(start, self._length).ljust(self._length, b"\0") for start in self._starts)

    @cached_property
    def _elements(self) -> list[Element]:
        dtype = self.data.dtype
        if dtype is DType.UINT8:  # as a pack is, or a side file with weights
            return ["i1", "f2", "f4"]
        if str(dtype).startswith("complex"):
            return [_FLOATS[dtype.bits // 2]]
        return [(_FLOATS if "float" in str(dtype) else _INTEGERS).get(dtype.bits, "i1")]

    def estimate(self, base: StoredData | None) -> tuple[int, Element]:
        """The bytes of the delta, and the kind of element that gives the fewest."""
        other = self._spots(base) if base else b""
        return min((self._bytes(other, element), element) for element in self._elements)

    def _bytes(self, other: bytes, element: Element) -> int:
        width = int(element[1])
        chunks = planes.encode(self._own, other, element, 8 * -(-len(self._own) // (8 * width)))
        index_bytes = 16 * width * Delta.plan("", self.data.layout, "", element).blocks
        return sum(map(len, chunks)) * self.nbytes // max(len(self._own), 1) + index_bytes + _METADATA_BYTES

    def probe(self, data: StoredData) -> bytes:
        """A little of `data`, from the middle of this tensor: an embedding's first rows may be padding."""
        return data.glimpse(max(self.nbytes - _PROBE_BYTES, 0) // 16 * 8, _PROBE_BYTES)

    @cached_property
    def _probe(self) -> bytes:
        return self.probe(self.data)

    def distance(self, other: bytes) -> float:
        """From the tensor that gave this `probe`, in bits for each element."""
        length = min(len(self._probe), len(other)) // 8 * 8
        return planes.distance(self._probe[:length], other[:length], self._elements[-1]) if length else inf

    def resembles(self, other: bytes) -> bool:
        """Whether this `probe` is much closer to the tensor's own as it lies than when it is shifted.

        Shifting keeps the size of the numbers, so it is not enough that both are near 1, for example.
        """
        element = self._elements[-1]
        count = min(len(self._probe), len(other)) // int(element[1])
        both = [np.frombuffer(probe, f"<u{element[1]}", count) for probe in (self._probe, other)]
        telling = ~(_is_filler(both[0], element) | _is_filler(both[1], element))
        if np.count_nonzero(telling) < _FEWEST_COMPARED:
            return False
        own, theirs = (numbers[telling] for numbers in both)
        placed, shifted = (
            planes.distance(own.tobytes(), np.roll(theirs, by).tobytes(), element)
            for by in (0, len(own) // 3)
        )
        return placed + _RELATED_BITS < shifted


def _is_filler(bits: Array, element: Element) -> Array:
    """Zeros and the commonest number. Unrelated tensors have padding and masks in the same places."""
    values, counts = np.unique(bits, return_counts=True)
    magnitudes = bits << 1 if element[0] == "f" else bits
    is_filler: Array = (magnitudes == 0) | np.isin(bits, values[counts.argsort()[-1:]])
    return is_filler
