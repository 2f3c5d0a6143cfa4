"""Element types."""

from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]


class DType(IntEnum):
    """An element type, numbered as in ONNX. UNDEFINED stands for one that is not known."""

    UNDEFINED = 0
    FLOAT32 = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    FLOAT64 = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8_E4M3FN = 17
    FLOAT8_E4M3FNUZ = 18
    FLOAT8_E5M2 = 19
    FLOAT8_E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4_E2M1FN = 23
    FLOAT8_E8M0FNU = 24
    UINT2 = 25
    INT2 = 26
    FLOAT6_E2M3FN = 27
    FLOAT6_E3M2FN = 28

    def __str__(self) -> str:
        return _NAMES[self]

    def __repr__(self) -> str:
        return f"DType.{self.name}"

    @property
    def bits(self) -> int:
        """The width of one element as stored; 0 for strings."""
        return _BITS[self]

    @property
    def is_code(self) -> bool:
        """Whether it is so narrow that a weight of this type is quantised, and has a scale."""
        return (self.is_integer or self.is_float) and self.bits <= 8

    @property
    def is_integer(self) -> bool:
        return self in _INTEGERS

    @property
    def is_float(self) -> bool:
        return self in _FLOATS

    @property
    def is_native(self) -> bool:
        """Whether plain NumPy has this type, without ml_dtypes."""
        return DType.UNDEFINED < self < DType.BFLOAT16

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type. Strings are objects, and a sub-byte element takes a byte."""
        return _numpy_dtype(self)

    @staticmethod
    def of(dtype: DTypeLike) -> "DType":
        return _from_numpy(np.dtype(dtype))


def _width(dtype: DType) -> int:
    digits = "".join(filter(str.isdigit, dtype.name.partition("_")[0]))
    return 8 if dtype is DType.BOOL else int(digits or 0)


_NAMES = {dtype: dtype.name.lower() for dtype in DType}
_BITS = {dtype: _width(dtype) for dtype in DType}
_INTEGERS = frozenset(dtype for dtype in DType if "INT" in dtype.name)
_FLOATS = frozenset(dtype for dtype in DType if "FLOAT" in dtype.name)


@cache
def _numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype is DType.UNDEFINED:
        raise ValueError("the element type is not known")
    if dtype.is_native:
        return np.dtype(object if dtype is DType.STRING else str(dtype))
    import ml_dtypes  # takes up to a second, and few models need it

    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, str(dtype)))
    return found


@cache
def _from_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype.kind in "OUST":
        return DType.STRING
    if dtype.name.upper() not in DType.__members__:
        raise ValueError(f"ONNX has no element type for {dtype}")
    return DType[dtype.name.upper()]
