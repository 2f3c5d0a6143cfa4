"""A module's constants: the small ones as literals, and the others as views of one mapped file."""

import numpy as np

from ingest.errors import Code, IngestError
from ingest.export.files import DataFile
from ingest.ir import DType, TensorData

WEIGHTS_FILE = "weights.bin"
NARROW = {DType.INT4: DType.INT8, DType.INT2: DType.INT8, DType.UINT4: DType.UINT8, DType.UINT2: DType.UINT8}
"""The integers that NumPy lacks, each with the dtype that holds it while a module runs."""

_MOST_LITERALS = 8


def dtype_source(dtype: DType) -> str:
    if dtype is DType.UNDEFINED:
        return "None"
    if not NARROW.get(dtype, dtype).is_native:
        raise IngestError(Code.UNSUPPORTED, f"NumPy cannot compute in {dtype}")
    return "object" if dtype is DType.STRING else f"np.{NARROW.get(dtype, dtype)}"


def _scalar_source(data: TensorData) -> str | None:
    """The expression for a number, which is written where it is used. None for any other tensor."""
    if data.shape or data.dtype is DType.STRING or (items := _literals(data)) is None:
        return None
    return f"{dtype_source(data.dtype)}({items[0]})"


def _literals(data: TensorData) -> list[str] | None:
    """The elements in their shortest form, if there are few and that gives the same bits."""
    if data.dtype is DType.STRING:
        return [*map(ascii, data.numpy().flat)]
    if data.size > _MOST_LITERALS or not data.dtype.is_native or data.dtype.numpy.kind == "c":
        return None if data.size else []
    if not data.dtype.is_float:
        return [*map(repr, data.numpy().ravel().tolist())]
    numbers = [float(np.format_float_scientific(item)) for item in data.numpy().flat]
    return [*map(repr, numbers)] if np.array(numbers, data.dtype.numpy).tobytes() == data.tobytes() else None


class Constants:
    """Gathers the module's global values, and lays out the file of weights."""

    def __init__(self) -> None:
        self.file = DataFile()
        self.definitions: dict[str, str] = {}
        self.kernels: set[str] = set()

    def read(self, name: str, data: TensorData) -> str:
        """The expression for a constant, which is defined as `name` unless it is a number."""
        if number := _scalar_source(data):
            return number
        if name not in self.definitions:
            self.definitions[name] = self._definition(data)
        if data.dtype in NARROW and data.size:  # at each use, so that the weights stay packed in memory
            self.kernels.add("unpacked")
            return f"unpacked({name}, {data.dtype.bits}, {dtype_source(data.dtype)}, {data.shape})"
        return name

    def _definition(self, data: TensorData) -> str:
        dtype = dtype_source(data.dtype)
        if (items := _literals(data)) is not None:
            self.kernels.add("constant")
            reshaped = "" if len(data.shape) == 1 else f".reshape({data.shape})"
            return f"constant([{', '.join(items)}], {dtype}){reshaped}"
        self.kernels.add("map_file")
        shape, dtype = ((data.nbytes,), "np.uint8") if data.dtype in NARROW else (data.shape, dtype)
        return f"np.ndarray({shape}, {dtype}, WEIGHTS, {self.file.offset(data)})"
