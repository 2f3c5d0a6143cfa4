"""What can be done to each node of a graph, from the lowest precision that the steps allow up."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import msgspec

from ingest.cost.parameters import weights_of
from ingest.derivation import WEIGHTS, KeptNode, Steps
from ingest.ir import DType, Graph, Node, TensorData, Value
from ingest.ir.summary import summarize
from ingest.progress import OnProgress
from ingest.variants.encodings import HALF, Encoding, Quantized
from ingest.variants.float16 import PRODUCTS, half_nodes, sensitive_nodes
from ingest.variants.opsets import OPSET_OF_BLOCKS
from ingest.variants.roles import (
    Role,
    graphs_in,
    is_dense_layer,
    is_parameter,
    role_of,
    value_projections,
    weight_behind,
    widened_from,
)
from ingest.variants.weight_file import WeightFile, identity

_BLOCK = 32
_LARGE_MATRIX = 1 << 16  # in elements. A smaller one has int8 blocks of twice the size
_NEGLIGIBLE_SHARE, _NEGLIGIBLE_BYTES = 0.005, 64 << 10
_SHORTEST_CHANNEL = 8  # a scale and a zero point would take most of what a shorter one saves


class Precision(NamedTuple):
    """In what a node computes, and how its weights are stored. None is as in the parent."""

    compute: str | None
    weights: str | None


class Weight(msgspec.Struct, eq=False):
    """A large float tensor, with what its readers make of it."""

    name: str
    data: TensorData
    role: Role | None = None
    """That of the first reader that has one, unless another reads it as a table."""
    product_axis: int | None = None
    """Its axis of output channels, if a dense layer reads it."""
    needs_8_bits: bool = False
    """Whether it gives the values of an attention."""


class Unit(msgspec.Struct, eq=False):
    """Nodes that change their precision together: one node, or all that share a matrix."""

    nodes: list[Node]
    weights: list[Weight]


class Treatment(NamedTuple):
    """What is done to a unit."""

    compute: str | None
    encodings: dict[Hashable, Encoding]
    """By the `identity` of each weight that changes."""


Choice: TypeAlias = dict[Unit, Treatment]
"""One candidate for the variant. The units that it lacks stay as they are."""


class Plan:
    """The units of one graph. Making a plan converts their weights to the lowest precision."""

    def __init__(
        self,
        graph: Graph,
        steps: Steps,
        file: WeightFile,
        report: OnProgress,
        highest_opset: int | None = None,
    ) -> None:
        self._file = file
        self._steps = steps
        self._has_blocks = highest_opset is None or highest_opset >= OPSET_OF_BLOCKS
        self._precisions = _precisions(steps)
        self._nodes = [node for each in graphs_in(graph) for node in each.nodes]
        self._sensitive = sensitive_nodes(self._nodes)
        learned = {key for key, weight in weights_of([graph]).items() if weight.parameters}
        self.units = _units([node for node in self._nodes if node not in self._sensitive], learned)
        weights = [weight for unit in self.units for weight in unit.weights]
        self._negligible = _negligible(weights)
        self.quantized_dtype = _quantized_dtype(graph)
        """That of the graph's weights, if most of them are quantised already."""
        wanted = ((weight.data, self._encoding(weight, self._precisions[0])) for weight in weights)
        self._first = {identity(data): (data, encoding) for data, encoding in wanted if encoding}
        file.convert(self._first.values(), report)
        self._starts: list[Value] = []
        self.half = self._half_without(set()) if steps.compute == "float16" else set()
        """The nodes that can compute in float16."""
        if self.quantized_dtype and not any(isinstance(node.op, PRODUCTS) for node in self.half):
            self.half = set()
        elif steps.compute == "float16" and not self.half:  # there is no product for other nodes to follow
            self._starts = [value for each in graphs_in(graph) for value in each.inputs]
            self.half = self._half_without(set())

    def half_in(self, choice: Choice) -> set[Node]:
        """The nodes that compute in float16 under `choice`. Those that followed a node go up with it."""
        chosen = (unit.nodes for unit, treatment in choice.items() if treatment.compute == "float16")
        return self._half_without(self.half.difference(*chosen)) if self.half else set()

    def _half_without(self, raised: set[Node]) -> set[Node]:
        def fits(data: TensorData) -> bool:
            return HALF.holds(self._file.peak(*self._first.get(identity(data), (data, HALF))))

        return half_nodes(self._nodes, self._sensitive | raised, fits, self._starts)

    def lowest(self) -> Choice:
        return {unit: found for unit in self.units if (found := next(self.treatments(unit), None))}

    def treatments(self, unit: Unit) -> Iterator[Treatment]:
        """The unit's different treatments by rising precision. After the last it is as in the parent."""
        last = None
        for precision in self._precisions:
            wanted = ((weight.data, self._encoding(weight, precision)) for weight in unit.weights)
            encodings = [(data, encoding) for data, encoding in wanted if encoding]
            held = {identity(d): form for d, form in encodings if form.holds(self._file.peak(d, form))}
            if precision.compute == "float16":
                computes = not self.half.isdisjoint(unit.nodes)
            else:
                computes = any(w.product_axis is not None and identity(w.data) in held for w in unit.weights)
            treatment = Treatment(precision.compute if computes else None, held)
            if treatment != last and (treatment.compute or held):
                yield (last := treatment)

    def _encoding(self, weight: Weight, precision: Precision) -> Encoding | None:
        role = None if weight in self._negligible else weight.role
        if role and (quantized := self._quantized(weight, role, precision)):
            return quantized
        halves_all = "float16" in (self._steps.compute, self._steps.weights)
        is_halved = halves_all or (role is not None and precision.weights == "float16")
        return HALF if is_halved and weight.data.dtype.bits > 16 else None

    def _quantized(self, weight: Weight, role: Role, precision: Precision) -> Quantized | None:
        data, length = weight.data, weight.data.shape[role.inner]
        if (channel_size := data.size // data.shape[role.channel]) < _SHORTEST_CHANNEL:
            return None
        is_half = "float16" in (precision.compute, str(data.dtype)) and precision.compute != "int8"
        scales = DType.FLOAT16 if is_half else DType.FLOAT32
        if precision.weights == "int4" and role.kind == "matrix" and not weight.needs_8_bits:
            return Quantized(DType.INT4, role.inner, _BLOCK, scales)
        if precision.compute == "int8" and weight.product_axis is not None:
            return Quantized(DType.INT8, weight.product_axis, 0, scales, for_products=True)
        if precision.weights not in ("int4", "int8"):
            return None
        # onnxruntime rounds a product's input in the same blocks, and dequantises a kernel's blocks slowly.
        block = _BLOCK if role.kind == "matrix" and data.size >= _LARGE_MATRIX else 2 * _BLOCK
        if self._has_blocks and role.kind != "other" and channel_size > block and length % block == 0:
            return Quantized(DType.INT8, role.inner, block, scales)
        return Quantized(DType.INT8, role.channel, 0, scales)


def _precisions(steps: Steps) -> list[Precision]:
    """From what the steps ask for up. By default, weights have the precision of the computation."""
    asked = WEIGHTS.index(steps.weights or steps.compute or "")
    found = [Precision(steps.compute, weights) for weights in WEIGHTS[asked::-1]]
    if steps.compute == "int8":  # its products need weights of 8 bits or fewer
        found = [found[0], *(each for each in found[1:] if each.weights != "float16")]
    return [*found, Precision(None, "float16")]


def _units(nodes: list[Node], learned: Container[str]) -> list[Unit]:
    """In the order of their first nodes. `learned` has the keys of the tensors that hold parameters."""
    projections = value_projections(nodes)
    weights: dict[Hashable, Weight] = {}
    read: dict[Node, list[Weight]] = defaultdict(list)
    readers: dict[Weight, list[Node]] = defaultdict(list)
    for node in nodes:
        for index, value in enumerate(node.inputs):
            data = weight_behind(value)
            if data is not None and data.base.key in learned and is_parameter(node, index, data):
                weight = weights.setdefault(identity(data), Weight(widened_from(value).name, data))
                role = role_of(node, index, len(data.shape))
                if role and (weight.role is None or role.kind == "table"):
                    weight.role = role
                if role and index == 1 and is_dense_layer(node) and weight.product_axis is None:
                    weight.product_axis = role.channel
                weight.needs_8_bits |= node in projections
                read[node].append(weight)
                if len(data.shape) > 1:  # equal biases would join unrelated layers, and are cheap to repeat
                    readers[weight].append(node)
    units, placed = [], set[Node]()
    for first in nodes:
        if first not in placed:
            placed.add(first)
            for node in (members := [first]):  # it grows on the way
                for other in (other for weight in read[node] for other in readers.pop(weight, ())):
                    if other not in placed:
                        placed.add(other)
                        members.append(other)
            units.append(Unit(members, [*dict.fromkeys(weight for node in members for weight in read[node])]))
    return units


def _negligible(weights: list[Weight]) -> set[Weight]:
    """The smallest weights. Quantising one costs as much accuracy as a large one, and saves little."""
    sizes = sorted(weight.data.nbytes for weight in set(weights) if weight.role)
    affordable = bisect_right([*accumulate(sizes)], sum(sizes) * _NEGLIGIBLE_SHARE)
    limit = min([*sizes[affordable:], _NEGLIGIBLE_BYTES + 1])  # equal weights are treated alike
    return {weight for weight in weights if weight.data.nbytes < limit}


def _quantized_dtype(graph: Graph) -> DType | None:
    elements: dict[DType, int] = defaultdict(int)
    for _, data in summarize(graph).weights:
        elements[data.dtype] += data.size
    dtype = max(elements, key=elements.__getitem__, default=DType.UNDEFINED)
    return dtype if 0 < dtype.bits <= 8 and dtype is not DType.BOOL else None


def kept_nodes(lowest: Choice, choice: Choice, half: Container[Node]) -> list[KeptNode]:
    """The nodes to which `choice` gives a higher precision than `lowest`. It computes `half` in float16."""
    kept = []
    for unit in (unit for unit in lowest if choice.get(unit) != lowest[unit]):
        largest = max(unit.weights, key=lambda weight: weight.data.nbytes, default=None)
        compute, encodings = choice.get(unit, (None, {}))
        for node in unit.nodes:
            result = next(value for value in node.outputs if not value.is_omitted)
            is_narrowed = node in half or (compute == "int8" and is_dense_layer(node))
            precision = str(compute if is_narrowed else result.dtype)
            if largest and (encoding := encodings.get(identity(largest.data))):
                precision += f" with {encoding} weights"
            kept.append(KeptNode(node.name or result.name, precision, largest.name if largest else None))
    return kept
