"""Notes which tensors of the file a constant repeats, so that its parameters are counted once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import product

from ingest import ops
from ingest.ir import DType, Graph, MemoryData, TensorData, Value
from ingest.ir.data import INLINE_BYTES, Origin, small_identity
from ingest.ir.watching import ask
from ingest.ops import Op, Tensor

_MOST_ORIGINS = 64  # more become one, or a chain of folds would note a quadratic number
_SAMPLES = 64
_FEWEST_DISTINCT_SAMPLES = 4  # sparse matrices agree in most places without being related


def with_origins(op: Op, inputs: Sequence[Value], results: list[TensorData]) -> list[TensorData]:
    """The results of folding a node, each with the tensors of the file whose parameters it holds."""
    if not any(_may_be_learned(data.dtype) for data in results):
        return results
    origins = _origins(op, inputs)
    noted: list[TensorData] = []
    for data in results:
        if _may_be_learned(data.dtype) and (origins or data.size > 1):
            data = MemoryData(data.dtype, data.shape, data.tobytes())  # inference shares its results
            data.origins = origins
        noted.append(data)
    return noted


def _may_be_learned(dtype: DType) -> bool:
    return dtype.is_float or (dtype.is_integer and dtype.bits <= 16)


def _origins(op: Op, inputs: Sequence[Value]) -> tuple[Origin, ...]:
    if isinstance(op, ops.Sin | ops.Cos):  # a table of positions
        return ()
    found: list[Origin] = []
    for index, value in enumerate(inputs):
        if (data := value.data) is None or value.is_unread:
            continue
        if data.origins is not None:  # its size says nothing of theirs
            found += data.origins if op.parameter_count(index, Tensor(data.dtype, (2,))) else ()
        elif op.parameter_count(index, Tensor(data.dtype, data.shape)):
            found.append(Origin(data.identity, data.size, "codes" if data.dtype.is_code else ""))
    codes = max((origin.size for origin in found if origin.quantized), default=0)
    if isinstance(op, ops.Add | ops.Sub | ops.Mul | ops.Div):
        found = [origin for origin in found if origin.size >= codes]  # the rest are scales and zero points
    if isinstance(op, ops.Mul | ops.Div | ops.DequantizeLinear):
        found = [origin._replace(quantized="scaled") if origin.quantized else origin for origin in found]
    distinct = tuple(dict.fromkeys(found))
    if len(distinct) <= _MOST_ORIGINS:
        return distinct
    together = small_identity(DType.STRING, "".join(str(origin.tensor) for origin in distinct).encode())
    return (Origin(together, sum(origin.size for origin in distinct)),)


def note_transposed_copies(graph: Graph) -> None:
    """Give each matrix that the file also holds transposed, as for a tied weight, the other as its origin."""
    matrices = [
        data
        for data in dict.fromkeys(value.data for value in graph.constants if value.data)
        if len(data.shape) == 2 and min(data.shape) > 1 and data.origins is None
        if data.dtype.bits >= 8 and _may_be_learned(data.dtype)
    ]
    shapes = Counter(data.shape for data in matrices)
    matrices = [data for data in matrices if shapes[data.shape[::-1]] > (data.shape[0] == data.shape[1])]
    for data, place in zip(matrices, ask(_first_transposed, *matrices), strict=True):
        if (first := matrices[place]) is not data:
            tensor = first.base if first.nbytes > INLINE_BYTES else first.identity
            data.origins = (Origin(tensor, first.size, "codes" if data.dtype.is_code else ""),)


def _first_transposed(*matrices: TensorData) -> tuple[int, ...]:
    """For each matrix, the position of an earlier one that is its transpose, or else its own.

    A matrix is sampled only if another has its first element, which is at hand and which transposing keeps.
    """
    kinds = [(data.dtype, *sorted(data.shape), data.head(data.dtype.bits // 8)) for data in matrices]
    rivals = Counter(kinds)
    places = [*range(len(matrices))]
    seen: dict[object, int] = {}
    for place, (data, kind) in enumerate(zip(matrices, kinds, strict=True)):
        if rivals[kind] > 1:
            places[place] = seen.get((kind, data.shape[::-1], _sample(data, transposed=True)), place)
            if places[place] == place and len({*(own := _sample(data))}) >= _FEWEST_DISTINCT_SAMPLES:
                seen.setdefault((kind, data.shape, own), place)
    return tuple(places)


def _sample(matrix: TensorData, *, transposed: bool = False) -> tuple[bytes, ...]:
    """Elements from all over the matrix, or its transpose. All of them, if it is small."""
    width = matrix.shape[1]
    rows, columns = matrix.shape[::-1] if transposed else matrix.shape
    if matrix.nbytes <= INLINE_BYTES:
        spots = [*product(range(rows), range(columns))]
    else:  # 37 shuffles the columns, since a transpose keeps the diagonal
        spots = [
            (n * rows // _SAMPLES, (n * 37 + 1) % _SAMPLES * columns // _SAMPLES) for n in range(_SAMPLES)
        ]
    return matrix.elements_at([j * width + i if transposed else i * width + j for i, j in spots])
