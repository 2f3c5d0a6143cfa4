"""Tells a model's parameters from its other constants, by what reads them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple, TypeAlias, cast

from ingest import ops
from ingest.ir import DType, Graph, Node, TensorData, Value
from ingest.ir.data import INLINE_BYTES
from ingest.ir.summary import qualified_name
from ingest.ops import Op, Tensor
from ingest.tensor_store.stored_data import StoredData

Use: TypeAlias = tuple[Node, int]
"""A node, and the index of its input."""

# These hand on the elements of their first input, or of any, so what reads the result decides what they are.
_MOVES_FIRST = {
    *(ops.Cast, ops.Expand, ops.Flatten, ops.Gather, ops.GatherElements, ops.GatherND, ops.Identity),
    *(ops.Pad, ops.Reshape, ops.Slice, ops.Split, ops.Squeeze, ops.Tile, ops.Transpose, ops.Unsqueeze),
}
_COMPARISONS = (ops.Equal, ops.Greater, ops.Less)
_PRODUCTS = (ops.Mul, ops.MatMul, ops.Linear)
_SCALINGS, _SHIFTS = (ops.Mul, ops.Div), (ops.Add, ops.Sub)
_UNPACKINGS = (ops.BitShift, ops.BitwiseAnd, ops.Mod)
_CONTRACTIONS = (ops.MatMul, ops.Linear, ops.Gemm, ops.Einsum, ops.Conv, ops.MatMulInteger, ops.ConvInteger)
_MOST_MOVES = 12
_ATTRIBUTE_BYTES = 4


class CountedWeight(NamedTuple):
    """A distinct tensor, or the numbers in a node's attributes, with the parameters that it holds."""

    operator: str
    """The first that reads it."""
    parameters: int
    """As it stands, even if it repeats another tensor. `distinct_parameters` allows for that."""
    data: TensorData | None
    """None for those in a node's attributes."""

    @property
    def nbytes(self) -> int:
        return self.data.nbytes if self.data else self.parameters * _ATTRIBUTE_BYTES

    def shares(self) -> list[tuple[TensorData | str, int]]:
        """How many of its parameters come from each tensor of the source file."""
        if (data := self.data) is None or not self.parameters:
            return []
        if data.origins is None:
            return [(data, self.parameters)]
        # An element may be several packed parameters.
        return [(tensor, size * self.parameters // _size(data)) for tensor, size, _ in data.origins]


def known_identity(tensor: TensorData | str) -> str:
    """The identity of a tensor, or of an origin's, which may be given as that already."""
    return tensor if isinstance(tensor, str) else tensor.known_identity


def count_parameters(*graphs: Graph) -> int:
    """The parameters of these graphs, with a tensor that several hold counted once."""
    return sum(distinct_parameters(weights_of(graphs).values()))


def distinct_parameters(weights: Iterable[CountedWeight]) -> Iterator[int]:
    """The parameters that each weight adds to those before it. A tensor of the source file counts once."""
    counted: dict[str, int] = {}
    for weight in weights:
        added = weight.parameters if weight.data is None else 0
        for tensor, count in weight.shares():
            key = known_identity(tensor)
            added += (more := max(count - counted.get(key, 0), 0))
            counted[key] = counted.get(key, 0) + more
        yield added


def _size(data: TensorData) -> int:
    """A single element that was taken from a weight is no lone scalar, so it is judged as two would be."""
    return max(data.size, 2) if data.origins else data.size


def weights_of(graphs: Sequence[Graph]) -> dict[str, CountedWeight]:
    """Each distinct tensor that is more than a size or an axis, by its key."""
    found: dict[str, CountedWeight] = {}
    for graph in graphs:
        finder = _UseFinder(graph)
        for node in finder.nodes:
            if count := cast(Op, node.op).own_parameters:
                found[f"attributes {len(found)}"] = CountedWeight(qualified_name(node.op), count, None)
        for value, data in finder.constants:
            if data.dtype is DType.INT64 and data.nbytes <= INLINE_BYTES:
                continue
            # Finding the base of a stored tensor would open it.
            key = data.address if isinstance(data, StoredData) else data.base.key
            count = finder.parameters(value, data)
            if key not in found or count > found[key].parameters:
                name = qualified_name(uses[0][0].op) if (uses := finder.uses(value)) else "Constant"
                found[key] = CountedWeight(name, count, data)
    return found


class _UseFinder:
    """Follows each constant of a model to the nodes that compute with it."""

    def __init__(self, main: Graph) -> None:
        self.nodes = [*main.walk()]
        parents = [node for node in self.nodes if node.op.subgraphs()]
        graphs = [main, *(graph for node in parents for graph in node.op.subgraphs())]
        held = ((value, value.data or value.default) for g in graphs for value in (*g.inputs, *g.constants))
        self.constants = [(value, data) for value, data in held if data is not None]
        self._uses: dict[Value, list[Use]] = {}
        self._stand_ins: dict[Value, list[Value]] = {}
        for node in self.nodes:
            for index, value in enumerate(node.inputs):
                self._uses.setdefault(value, []).append((node, index))
        for node in parents:
            for graph, outer in node.bindings():
                for inner, value in zip(graph.captures, outer, strict=True):
                    self._stand_ins.setdefault(value, []).append(inner)
        self._ends: dict[Value, list[Use]] = {}
        self._counts: dict[tuple[int, Tensor], int] = {}
        """By the identity of the final uses, which all the parts of a Concat share."""

    def uses(self, value: Value) -> list[Use]:
        """In subgraphs too."""
        own = self._uses.get(value, [])
        if value not in self._stand_ins:
            return own
        return [*own, *(use for inner in self._stand_ins[value] for use in self.uses(inner))]

    def parameters(self, value: Value, data: TensorData) -> int:
        size = _size(data)
        constant = Tensor(data.dtype, data.shape if size == data.size else (size,))
        if not (ends := self._final_uses(value)):  # it only leaves the model, as from a table of embeddings
            return size if data.dtype.is_float and size > 1 else 0
        if (key := (id(ends), constant)) not in self._counts:
            self._counts[key] = self._count(ends, constant)
        return self._counts[key]

    def _count(self, ends: list[Use], constant: Tensor) -> int:
        most = 0
        for node, index in ends:
            count = cast(Op, node.op).parameter_count(index, constant)
            if count > most and not self._is_auxiliary(node, index, constant):
                most = count
        return most

    def _final_uses(self, value: Value, moves: int = 0) -> list[Use]:
        """The nodes that compute with the elements of `value`, past those that only move them."""
        if value not in self._ends:
            lists: list[list[Use]] = []
            for node, index in self.uses(value):
                if _moves(node, index) and moves < _MOST_MOVES:
                    for result in node.outputs:
                        leaves = result.is_output and not result.users
                        lists.append([(node, index)] if leaves else self._final_uses(result, moves + 1))
                else:
                    lists.append([(node, index)])
            self._ends[value] = lists[0] if len(lists) == 1 else [*dict.fromkeys(chain(*lists))]
        return self._ends[value]

    def _is_auxiliary(self, node: Node, index: int, constant: Tensor) -> bool:
        """Whether plain arithmetic uses the constant as a mask, a scale, a zero point or a position cache."""
        if isinstance(node.op, _COMPARISONS) or node.inputs[index].dtype is DType.BOOL:
            return True
        if _dequantizes(node, index, constant):
            return True
        if not isinstance(node.op, _PRODUCTS) or index > 1:
            return False
        other, readers = node.inputs[1 - index], self._final_uses(node.outputs[0])
        if other.producer and isinstance(other.producer.op, ops.DynamicQuantizeLinear):
            return True
        if {type(reader.op) for reader, _ in readers} == {ops.Sin, ops.Cos}:  # frequencies
            return True
        is_table = isinstance(node.op, ops.Mul) and sum(size != 1 for size in constant.shape) > 1
        return is_table and bool(readers) and all(_rotates(reader) for reader, _ in readers)


def _moves(node: Node, index: int) -> bool:
    return type(node.op) is ops.Concat or (index == 0 and type(node.op) in _MOVES_FIRST)


def _dequantizes(node: Node, index: int, constant: Tensor) -> bool:
    """Whether the input is `zero`, `scale` or `offset` in `(codes - zero) * scale + offset`.

    The scale may also follow a product with the codes.
    """
    if not isinstance(node.op, _SCALINGS + _SHIFTS):
        return False
    other, size = node.inputs[1 - index], _file_size(_origin(node.inputs[index])) or constant.size or 0
    if codes := _codes_in(other):  # of two tensors of codes, the smaller or the second is the zero point
        return size < codes or (size == codes and (index == 1 or not _codes_in(node.inputs[index])))
    if (source := _origin(other).producer) is None:
        return False
    if isinstance(node.op, _SCALINGS):
        return isinstance(source.op, _CONTRACTIONS) and any(map(_codes_in, source.inputs[:2]))
    if not isinstance(source.op, _SCALINGS):
        return False
    return any(
        size < _codes_in(codes) and size == _file_size(_origin(scale))
        for codes, scale in (source.inputs, source.inputs[::-1])
    )


def _codes_in(value: Value) -> int:
    """The size of the quantised weight that `value` is, perhaps unpacked or shifted but not scaled, or 0."""
    for _ in range(_MOST_MOVES):
        value = _origin(value)
        if data := value.data:
            is_code = data.dtype.is_code or any(origin.quantized == "codes" for origin in data.origins or ())
            return _file_size(value) if is_code else 0
        if (node := value.producer) is None or not isinstance(node.op, _SHIFTS + _UNPACKINGS):
            break
        value = node.inputs[0]
    return 0


def _file_size(value: Value) -> int:
    """The elements of a constant before any folding. 0 for any other value."""
    if (data := value.data) is None:
        return 0
    return sum(origin.size for origin in data.origins) if data.origins else data.size


def _rotates(node: Node) -> bool:
    """Whether the node is the sum in `x * cos + turned(x) * sin`, where both factors come from one value."""
    if not isinstance(node.op, ops.Add | ops.Sub):
        return False
    products = [
        value.producer for value in node.inputs if value.producer and isinstance(value.producer.op, ops.Mul)
    ]
    origins = [{_origin(factor) for factor in product.inputs} for product in products]
    return len(origins) == 2 and any(not value.is_constant for value in origins[0] & origins[1])


def _origin(value: Value) -> Value:
    for _ in range(_MOST_MOVES):
        if (node := value.producer) is None or not (_moves(node, 0) or isinstance(node.op, ops.Neg)):
            break
        value = node.inputs[0]
    return value
