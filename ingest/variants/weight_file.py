"""The scratch file into which a variant's weights are converted."""

from __future__ import annotations

import os
import time
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

from ingest.ir import DType, TensorData
from ingest.progress import REPORT_SECONDS, BytesDone, OnProgress
from ingest.storage.files import writing
from ingest.storage.parallel import on_all_cores
from ingest.variants.encodings import Encoded, Encoding, Task
from ingest.wire.files import SourceFile
from ingest.wire.tensors import RangeData

_ALIGNMENT = 64
_LARGEST_REUSED_BYTES = 30 << 20

_Key = tuple[Hashable, Encoding]
"""A weight's `identity`, and one of its encodings."""


def identity(data: TensorData) -> Hashable:
    """Equal for the same weight, wherever it is used. It takes no read of the weight."""
    return data.base.key, data.shape


class ScratchFile(SourceFile):
    """A file of our own, which only grows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0

    def read(self, offset: int, length: int) -> bytes:
        with open(self.path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), length, offset)


class WeightFile:
    """Holds each weight once in each encoding that is asked for.

    Every candidate that is measured maps its weights from here, and so does the variant as it is stored.
    """

    def __init__(self, folder: Path) -> None:
        self.file = ScratchFile(folder / "weights")
        self._encoded: dict[_Key, list[RangeData]] = {}
        self._peaks: dict[_Key, float] = {}
        self._copies: dict[str, RangeData] = {}
        with writing(folder):
            self.file.path.touch()

    def convert(
        self,
        wanted: Iterable[tuple[TensorData, Encoding]],
        report: OnProgress = lambda progress: None,
    ) -> None:
        """Write those that are not here yet, on all cores."""
        new = {key: data for data, form in wanted if (key := (identity(data), form)) not in self._encoded}
        if not new:
            return
        for key, data in new.items():
            self._encoded[key] = [self._reserve(*tensor) for tensor in key[1].tensors(data.shape)]
            self._peaks[key] = 0
        ends = {key: [tensor.offset for tensor in self._encoded[key]] for key in new}
        next_report = 0.0
        done, total = 0, sum(tensor.nbytes for key in new for tensor in self._encoded[key])

        def tasks() -> Iterator[tuple[_Key, Task]]:
            return ((key, task) for key, data in new.items() for task in key[1].tasks(data))

        def run(entry: tuple[_Key, Task]) -> tuple[_Key, Encoded]:
            return entry[0], entry[1]()

        # Once glibc has freed so large a block, it reuses smaller ones. Mapping each anew costs a third.
        bytes(_LARGEST_REUSED_BYTES)
        with writing(self.file.path.parent), open(self.file.path, "r+b") as file:
            for key, piece in on_all_cores(run, tasks()):
                self._peaks[key] = max(self._peaks[key], piece.peak)
                for index, content in enumerate(piece.tensors):
                    file.seek(ends[key][index])
                    ends[key][index] += file.write(content)
                done += sum(map(len, piece.tensors))
                if (now := time.monotonic()) >= next_report or done == total:
                    next_report = now + REPORT_SECONDS
                    report(BytesDone(done, total))

    def tensors(self, data: TensorData, encoding: Encoding) -> list[RangeData]:
        self.convert([(data, encoding)])
        return self._encoded[identity(data), encoding]

    def peak(self, data: TensorData, encoding: Encoding) -> float:
        """The weight's largest magnitude, as it shows in this encoding."""
        self.convert([(data, encoding)])
        return self._peaks[identity(data), encoding]

    def locate(self, data: TensorData) -> tuple[str, int]:
        """Where a tensor lies in the file. One from elsewhere is copied here."""
        data = data.base
        if isinstance(data, RangeData) and data.source is self.file:
            return self.file.path.name, data.offset
        if data.key not in self._copies:
            copy = self._copies[data.key] = self._reserve(data.dtype, data.shape)
            with writing(self.file.path.parent), open(self.file.path, "r+b") as file:
                file.seek(copy.offset)
                file.writelines(data.chunks())
        return self.locate(self._copies[data.key])

    def _reserve(self, dtype: DType, shape: tuple[int, ...]) -> RangeData:
        tensor = RangeData(dtype, shape, self.file, -1, self.file.size + -self.file.size % _ALIGNMENT)
        self.file.size = tensor.offset + tensor.nbytes
        return tensor
