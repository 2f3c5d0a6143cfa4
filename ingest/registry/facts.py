"""The fields of a manifest that are counted in its graphs, at ingestion or later for an old version."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from msgspec.structs import replace

from ingest.cost.parameters import CountedWeight, known_identity, weights_of
from ingest.ir import DType, Graph, TensorData
from ingest.ir.data import INLINE_BYTES
from ingest.registry.format.manifest import Description, Manifest
from ingest.wire.operators import source_operators

if TYPE_CHECKING:
    from ingest.registry.model import Model

_Described = TypeVar("_Described", bound=Description)


class Facts(NamedTuple):
    """What is counted in one part. Its tensors are told apart, since other parts may have them too."""

    parameters: dict[str, int]
    """By the identity of each tensor of the source."""
    tensors: dict[tuple[str, tuple[int, ...]], tuple[DType, int]]
    """The dtype and the bytes of each distinct weight."""
    source_operators: set[str]
    special_kinds: set[str]


class Inventory(NamedTuple):
    """A part's weights and operators, before the digests are known that tell which weights are equal."""

    weights: dict[str, CountedWeight]
    source_operators: set[str]
    special_kinds: set[str]

    @classmethod
    def of(cls, graph: Graph, source_operators: set[str]) -> Inventory:
        examples = {type(node.op): node.op for node in graph.walk()}
        kinds = {kind.__name__ for kind, op in examples.items() if not op.is_opaque}
        kinds -= {op.op_type for op in examples.values()}
        return cls(weights_of([graph]), source_operators, kinds)

    def facts(self, path: str, identity: Callable[[TensorData | str], str] = known_identity) -> Facts:
        """For the part at `path`. `identity` is equal for tensors with equal contents."""
        facts = Facts({}, {}, self.source_operators, self.special_kinds)
        for label, weight in self.weights.items():
            if (data := weight.data) is None:  # no other node has its numbers
                facts.parameters[key := f"{path} {label}"] = weight.parameters
                facts.tensors[key, ()] = DType.FLOAT32, weight.nbytes
                continue
            own, nbytes = identity(data), data.nbytes
            # A stored tensor serves under any shape, and a small one is kept once for each.
            facts.tensors[own, data.shape if nbytes <= INLINE_BYTES else ()] = data.dtype, nbytes
            for origin, count in weight.shares():
                key = own if origin is data else identity(origin)
                facts.parameters[key] = max(count, facts.parameters.get(key, 0))
        return facts


def counted_fields(parts: Iterable[Facts]) -> dict[str, Any]:
    """The fields for these parts together. A tensor that several have counts once."""
    whole = Facts({}, {}, set(), set())
    for part in parts:
        for key, count in part.parameters.items():
            whole.parameters[key] = max(count, whole.parameters.get(key, 0))
        whole.tensors.update(part.tensors)
        whole.source_operators.update(part.source_operators)
        whole.special_kinds.update(part.special_kinds)
    by_dtype = Counter[DType]()
    for dtype, nbytes in whole.tensors.values():
        by_dtype[dtype] += nbytes
    return {
        "parameters": sum(whole.parameters.values()),
        "bytes_by_dtype": dict(sorted((str(dtype), nbytes) for dtype, nbytes in by_dtype.items())),
        "source_operators": sorted(whole.source_operators),
        "special_kinds": sorted(whole.special_kinds),
    }


def completed(model: Model) -> Manifest:
    """An old version's manifest with the fields that it lacks, from its graphs. No weight is read."""
    manifest, facts = model.manifest, {}
    for path, part in model.parts.items():
        used = source_operators(model.files[path].skeleton(model.options.limits)) if model.files else set()
        facts[path] = Inventory.of(part.graph, used).facts(path)
    parts = {path: _filled(old, [facts[path]]) for path, old in manifest.parts.items()}
    return replace(_filled(manifest, facts.values()), parts=parts)


def _filled(old: _Described, parts: Iterable[Facts]) -> _Described:
    """A count of parameters that the version has recorded stays, since `show` gives that one."""
    recorded = {} if old.parameters is None else {"parameters": old.parameters}
    return replace(old, **counted_fields(parts) | recorded)
