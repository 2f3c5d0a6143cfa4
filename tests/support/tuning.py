"""Fine-tunes, and registries that have compacted them."""

import itertools
import os
import sys

import numpy as np

import ingest
from ingest.tensor_store.deltas import ALONE, delta_sizes
from tests.support import faults
from tests.support.models import model
from tests.support.registries import add, sources

_caches = itertools.count()


def weights(count=2, side=160, seed=0):
    return [*np.random.default_rng(seed).normal(0, 0.05, (count, side, side)).astype(np.float32)]


def tuned(tensors, night):
    rng = np.random.default_rng(1000 + night)
    return [(each + rng.normal(0, 1e-5, each.shape)).astype(each.dtype) for each in tensors]


def net(tensors, first=0):
    """A chain of MatMuls, whose weights are numbered from `first` as an exporter might."""
    nodes = " ".join(f"x{i + 1} = MatMul(x{i}, w{first + i})" for i in range(len(tensors)))
    text = f"g (float[N, {len(tensors[0])}] x0) => (float[N, M] x{len(tensors)}) {{ {nodes} }}"
    return model(text, **{f"w{first + i}": tensor for i, tensor in enumerate(tensors)})


def tables(tensors):
    """A graph that takes a row of each tensor, whatever its dtype."""
    proto = model("g (int64 row) => () {}", **{f"w{i}": tensor for i, tensor in enumerate(tensors)})
    for tensor in proto.graph.initializer:
        proto.graph.node.add(op_type="Gather", input=[tensor.name, "row"], output=[f"{tensor.name}_row"])
        proto.graph.output.add(name=f"{tensor.name}_row").type.tensor_type.elem_type = tensor.data_type
    return proto


def nightly(nights, **sizes):
    """Each night's model. Its names are those that other weights had the night before."""
    series = itertools.accumulate(range(nights - 1), tuned, initial=weights(**sizes))
    return [net(tensors, night) for night, tensors in enumerate(series)]


def add_all(registry, protos, name="m"):
    """Returns what `sources` must give."""
    return {add(registry, proto, name).manifest.ref: proto.SerializeToString() for proto in protos}


def afresh(registry):
    """With nothing in its cache."""
    folder = registry.backend.scratch.parent / f"cache-{os.getpid()}-{next(_caches)}"
    return ingest.Registry(registry.url, cache_dir=folder)


def digests(registry, ref):
    return [weight.digest for weight in registry.open(ref).manifest.weights]


def forms(registry, ref):
    """How the version's weights are stored: a weight may be so in two ways."""
    deltas, found = delta_sizes(registry.repository.storage), set()
    for digest in digests(registry, ref):
        found |= {"alone" if base == ALONE else "delta" for base in deltas.get(digest, ())}
        found |= {"plain"} if registry.repository.store.holds(digest) else set()
    return found


def bases(registry, ref):
    deltas = delta_sizes(registry.repository.storage)
    return [base for digest in digests(registry, ref) for base in deltas.get(digest, ())]


def assert_whole(registry, expected):
    assert sources(afresh(registry)) == expected
    assert registry.verify().problems == []


def compact_with_fault(step, fault, path, undo):
    """With `fault` just before the change to the file system of that number."""
    sys.dont_write_bytecode = True
    faults.fail_at(step, fault, path, lambda registry: registry.compact(undo=undo))


def compact(url, undo=False):
    ingest.Registry(url).compact(undo=undo)


def back_and_forth(registry):
    for undo in (False, False, True):
        assert registry.compact(undo=undo).problems == []


def read_and_verify(registry):
    assert_equal = np.testing.assert_array_equal
    fresh, first = afresh(registry), nightly(1, count=1)[0]
    assert fresh.open("m@1").files["model.onnx"].read_bytes() == first.SerializeToString()
    assert_equal(afresh(registry).open("m@1").tensors["w0"].numpy(), weights(1)[0])
    assert registry.verify().problems == []


def churn(url, rounds):
    """Versions that keep turning cold, hot and unneeded. Returns what is left of them."""
    registry, protos, kept = ingest.Registry(url), nightly(4, count=1, seed=7), {}
    for turn in range(rounds):
        kept |= add_all(registry, [protos[turn * turn % 7 % 4]], "churn")
        registry.alias(min(kept), "prod")
        registry.unalias("churn", "prod")
        if len(kept) > 2:
            registry.remove(ref := [*kept][turn % 2])
            del kept[ref]
        for ref, content in kept.items():
            assert afresh(registry).open(ref).files["model.onnx"].read_bytes() == content
    return kept
