"""A graph that serves other weights must be just what the phases would have made of them."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ingest
from ingest import phases
from ingest.cost import count_parameters
from ingest.ir.encode import encode
from ingest.job import graph_cache
from ingest.job.source import Source
from ingest.ops import catalog
from ingest.phases import scheduling
from ingest.processes.host import Host
from ingest.wire.files import MemoryFile
from tests.support.misbehaving import Misbehave
from tests.support.models import PicklingHelpers, model, parse
from tests.support.random_graphs import RandomModel
from tests.support.random_moves import MOVES
from tests.support.registries import add, layers, original, save

SMALL, LARGE = 16, 512
"""Floats that stay in the graph, and floats that are stored."""


@pytest.fixture
def runs(monkeypatch):
    """The runs of the phases for a registry, in a process that has seen no graph."""
    found, run = [], phases.run
    monkeypatch.setattr(graph_cache, "_known", {})
    monkeypatch.setattr(catalog, "_registered", {})
    monkeypatch.setattr(phases, "run", lambda *arguments: found.append(1) or run(*arguments))
    return found


def drawn(seed, *shape):
    return np.random.default_rng(seed).random(shape, np.float32) + 2


class PicklingHost(PicklingHelpers, Host):
    is_worker = True


def assert_as_if_new(registry, proto, host=None, **options):
    """`ingest.parse` remembers no graph."""
    manifest = add(registry, proto, options=ingest.Options(**options), host=host).manifest
    stored, fresh = registry.open("m"), parse(proto, **options)
    assert stored.graph_json() == encode(fresh).bound()
    assert manifest.parameters == count_parameters(fresh) == count_parameters(stored.graph)
    assert original(registry, "m") == proto.SerializeToString()


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_fine_tune_skips_the_phases(registry, runs, size):
    text = f"""g (float[N, {size}] x) => (float[N, {size}] y) <int64[2] s = {{1, -1}}> {{
        p = MatMul(x, w) q = Add(p, b) r = Reshape(g, s) y = Mul(q, r) }}"""
    for seed in (0, 3, 6):
        weights = {"w": drawn(seed, size, size), "b": drawn(seed + 1, size), "g": drawn(seed + 2, size)}
        assert_as_if_new(registry, model(text, **weights))
    assert (len(runs), registry.open("m").version) == (1, 3)
    assert registry.verify().problems == []


BRANCHES = """y = If(c) <then_branch = t () => (float[N] u) { u = Mul(x, a) },
                         else_branch = e () => (float[N] v) { v = Add(x, b) }>"""
DECIDING = {
    "zeros": ("p = Mul(x, a) y = Add(p, b)", lambda a, b: (a, 0 * b)),
    "ones": ("p = Mul(x, a) y = Add(p, b)", lambda a, b: (0 * a + 1, b)),
    "equal weights": ("p = Mul(x, a) q = Mul(x, b) y = Sub(p, q)", lambda a, b: (a, a)),
    "equal but for the end": ("p = Mul(x, a) y = Sub(p, b)", lambda a, b: (a, np.append(a[:-1], b[-1]))),
    "a folded weight": (
        "i = Constant<value = int64[1] {3}>() p = Gather(a, i) q = Mul(x, p) y = Add(q, b)",
        lambda a, b: (a + 1, b),
    ),
    "a count": ("p = NonZero(a) q = Cast<to = 1>(p) y = Neg(q)", lambda a, b: (a * (a > 2.5), b)),
    "zeros in a branch": (BRANCHES, lambda a, b: (a, 0 * b)),
}


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("case", DECIDING)
def test_weights_that_decide_the_graph_get_their_own(registry, runs, case, size):
    nodes, change = DECIDING[case]
    usual = drawn(0, size), drawn(1, size)
    for a, b in (usual, change(*usual), usual):
        assert_as_if_new(registry, model(f"g (float[{size}] x, bool c) => (y) {{ {nodes} }}", a=a, b=b))


def test_what_a_helper_reads_is_not_forgotten(registry, runs, monkeypatch):
    monkeypatch.setattr(scheduling, "WORTH_A_PROCESS", 0)
    for b in (drawn(1, LARGE), np.zeros(LARGE, np.float32)):
        proto = model(f"g (float[{LARGE}] x, bool c) => (y) {{ {BRANCHES} }}", a=drawn(0, SMALL)[:1], b=b)
        assert_as_if_new(registry, proto, PicklingHost())
    assert len(runs) == 2


def test_weights_that_are_scaled_or_made_dense_are_each_models_own(registry, runs):
    text = "g (float[1, 16, 4, 4] x) => (y) { c = Conv(x, w) y = Mul(c, s) }"
    for seed in (0, 1):
        proto = model(text, w=drawn(seed, 16, 16, 3, 3), s=drawn(2, 16, 1, 1))
        assert_as_if_new(registry, proto, enable=("fold-into-conv",))
    for seed in (0, 1):
        proto = model("g (float[1024] x) => (y) { y = Add(x, w) }")
        values, places = numpy_helper.from_array(drawn(seed, LARGE), "w"), np.arange(LARGE) * 2
        sparse = onnx.helper.make_sparse_tensor(values, numpy_helper.from_array(places), [1024])
        proto.graph.sparse_initializer.append(sparse)
        assert_as_if_new(registry, proto)


def test_small_external_tensors_are_read_each_time(registry, runs, tmp_path):
    for target in ([2, 3], [3, 2]):
        proto = model("g (float[6] x) => (y) { y = Reshape(x, s) }", s=np.array(target))
        add(registry, save(proto, tmp_path / str(target[0]) / "m.onnx", "m.data"))
        assert registry.open("m").graph.outputs[0].shape == tuple(target)


def test_other_options_and_a_users_classes_run_the_phases(registry, runs):
    for options in ({}, {"dims": {"N": 3}}, {"disable": ("linear",)}):
        assert_as_if_new(registry, layers(1), **options)
    catalog.register(Misbehave)
    assert_as_if_new(registry, layers(1), disable=("linear",))
    assert len(runs) == 4


def test_two_parts_with_one_graph_keep_their_own_weights(registry, runs):
    protos = {"a.onnx": layers(1, 2), "b.onnx": layers(3, 4)}
    models = {path: MemoryFile(proto.SerializeToString()) for path, proto in protos.items()}
    manifest = add(registry, Source(models, tuple(models))).manifest
    assert len(runs) == 1
    for path, proto in protos.items():
        assert [w.digest for w in manifest.parts[path].weights] == [
            v.data.digest for v in parse(proto).constants
        ]


def test_only_a_few_graphs_are_kept(registry, runs, monkeypatch):
    monkeypatch.setattr(graph_cache, "_MOST_GRAPHS", 2)
    for seeds in ([1], [1, 2], [2], [1, 2, 3], [3], [3, 4]):
        add(registry, layers(*seeds))
    assert (len(runs), len(graph_cache._known)) == (4, 2)


def test_random_graphs_with_other_weights(registry, runs, monkeypatch):
    """Their constants are tiny, so here every float initializer is watched."""
    monkeypatch.setattr("ingest.ir.graph.MOST_FLOAT_ELEMENTS", -1)
    ingest.ir.graph._constant_form.cache_clear()
    rng, added = np.random.default_rng(0), 0
    try:
        for seed in range(80):
            proto = RandomModel(seed, MOVES).proto
            floats = [t for t in proto.graph.initializer if t.data_type == onnx.TensorProto.FLOAT]
            for choices in ((2, 3, 5, 7), (0, 1), (1, 2), (2, 3, 5, 7)) if floats else ():
                for tensor in floats:
                    tensor.raw_data = rng.choice(choices, tuple(tensor.dims)).astype(np.float32).tobytes()
                assert_as_if_new(registry, proto)
                added += 1
    finally:
        ingest.ir.graph._constant_form.cache_clear()
    assert added / 4 < len(runs) < added * 0.9
