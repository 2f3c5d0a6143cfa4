"""What can be done to each node of a graph, from the lowest precision that the steps allow up."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import msgspec

from ingest.derivation import WEIGHTS, KeptNode, Steps
from ingest.ir import DType, Graph, Node, TensorData
from ingest.ir.summary import summarize
from ingest.progress import OnProgress
from ingest.variants.encodings import HALF, Encoding, Quantized
from ingest.variants.float16 import PRODUCTS, exact_nodes, half_nodes
from ingest.variants.opsets import OPSET_OF_BLOCKS
from ingest.variants.roles import (
    Role,
    graphs_in,
    is_dense_layer,
    is_learned,
    role_of,
    value_projections,
    weight_behind,
    widened_from,
)
from ingest.variants.weight_file import WeightFile, identity

_INT4_BLOCK, _INT8_BLOCK = 32, 64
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
        nodes = [node for each in graphs_in(graph) for node in each.nodes]
        exact = exact_nodes(nodes)
        self.units = _units([node for node in nodes if node not in exact])
        self._negligible = _negligible([weight for unit in self.units for weight in unit.weights])
        self.quantized_dtype = _quantized_dtype(graph)
        """That of the graph's weights, if most of their bytes are quantised already."""
        first = {
            identity(weight.data): (weight.data, encoding)
            for unit in self.units
            for weight in unit.weights
            if (encoding := self._encoding(weight, self._precisions[0]))
        }
        file.convert(first.values(), report)

        def fits(data: TensorData) -> bool:
            return HALF.holds(file.peak(*first.get(identity(data), (data, HALF))))

        self.half = half_nodes(nodes, exact, fits) if steps.compute == "float16" else set()
        """The nodes that compute in float16 where their unit does."""
        if self.quantized_dtype and not any(isinstance(node.op, PRODUCTS) for node in self.half):
            self.half = set()
        elif steps.compute == "float16" and not self.half:  # there is no product for other nodes to follow
            self.half = half_nodes(nodes, exact, fits, [v for each in graphs_in(graph) for v in each.inputs])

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
        data, role = weight.data, None if weight in self._negligible else weight.role
        is_half = "float16" in (precision.compute, str(data.dtype))
        scales = DType.FLOAT16 if is_half and precision.compute != "int8" else DType.FLOAT32
        if role and precision.weights == "int4" and role.kind == "matrix" and not weight.needs_8_bits:
            return Quantized(DType.INT4, role.inner, _INT4_BLOCK, scales)
        if precision.compute == "int8" and weight.product_axis is not None:
            return Quantized(DType.INT8, weight.product_axis, 0, scales, for_products=True)
        if role and precision.weights in ("int4", "int8"):
            channel_size = data.size // data.shape[role.channel]
            # onnxruntime takes blocks straight into a product, but dequantises a kernel's slowly.
            has_blocks = self._has_blocks and role.kind != "other"
            if has_blocks and data.shape[role.inner] % _INT8_BLOCK == 0 and channel_size > _INT8_BLOCK:
                return Quantized(DType.INT8, role.inner, _INT8_BLOCK, scales)
            if channel_size >= _SHORTEST_CHANNEL:
                return Quantized(DType.INT8, role.channel, 0, scales)
        halves_all = "float16" in (self._steps.compute, self._steps.weights)
        is_halved = halves_all or (role is not None and precision.weights == "float16")
        return HALF if is_halved and data.dtype.bits > 16 else None


def _precisions(steps: Steps) -> list[Precision]:
    """From what the steps ask for up. By default, weights have the precision of the computation."""
    asked = WEIGHTS.index(steps.weights or steps.compute or "")
    found = [Precision(steps.compute, weights) for weights in WEIGHTS[asked::-1]]
    if steps.compute == "int8":  # its products need weights of 8 bits or fewer
        found = [found[0], *(each for each in found[1:] if each.weights != "float16")]
    return [*found, Precision(None, "float16")]


def _units(nodes: list[Node]) -> list[Unit]:
    """In the order of their first nodes."""
    projections = value_projections(nodes)
    weights: dict[Hashable, Weight] = {}
    read: dict[Node, list[Weight]] = defaultdict(list)
    readers: dict[Weight, list[Node]] = defaultdict(list)
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if (data := weight_behind(value)) is not None and is_learned(node, index, data):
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


def kept_nodes(lowest: Choice, choice: Choice) -> list[KeptNode]:
    """The nodes to which `choice` gives a higher precision than `lowest`."""
    kept = []
    for unit in (unit for unit in lowest if choice.get(unit) != lowest[unit]):
        largest = max(unit.weights, key=lambda weight: weight.data.nbytes, default=None)
        compute, encodings = choice.get(unit, (None, {}))
        for node in unit.nodes:
            result = next(value for value in node.outputs if not value.is_omitted)
            precision = compute or str(result.dtype)
            if largest and (encoding := encodings.get(identity(largest.data))):
                precision += f" with {encoding} weights"
            kept.append(KeptNode(node.name or result.name, precision, largest.name if largest else None))
    return kept
