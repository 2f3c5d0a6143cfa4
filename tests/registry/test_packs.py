"""Many small tensors take few files, and read like any other."""

import pickle

import numpy as np
import zarr

import ingest
from benchmarks import synth
from tests.support import judge
from tests.support.registries import add, layers, original, square, tree


def test_every_reader_finds_a_packed_tensor(anywhere):
    add(anywhere, proto := layers(*range(12), side=17))
    model = anywhere.open("m")
    [pack] = anywhere.repository.store.sizes()
    for seed, data in enumerate(model.tensors.values()):
        assert np.array_equal(data.numpy(), square(seed, 17))
        assert np.array_equal(model.zarr()[f"w{seed}"][...], square(seed, 17))
        assert pickle.loads(pickle.dumps(data)).tobytes() == square(seed, 17).tobytes()
        assert (data.digest, data.mapped_at()[1] % 64) == (model.manifest.weights[seed].digest, 0)
    assert (
        zarr.open_array(anywhere.repository.store.folder(pack), mode="r")[:1156].tobytes()
        == square(0, 17).tobytes()
    )
    feed = {"x0": square(99, 17)}
    assert judge.agree(model.session().run(None, feed), judge.run(proto, feed))
    assert (anywhere.gc().arrays, original(anywhere, "m")) == (0, proto.SerializeToString())
    assert anywhere.rebuild("m", ingest.Options(dims={"N": 1})).new_bytes == 0


def test_thousands_take_few_files_and_a_changed_one_costs_only_its_pack(registry):
    seeds = list(range(2000))
    first = add(registry, proto := layers(*seeds, side=64))
    assert len(list(registry.path.rglob("*"))) < 150
    assert sum(map(len, tree(registry.path).values())) < 1.1 * proto.ByteSize()
    seeds[1000] = 5000
    assert add(registry, layers(*seeds, side=64), "tuned").new_bytes < first.new_bytes / 4


def test_a_tiny_model_keeps_its_weights_once(registry):
    synth.chain(path := registry.path.with_name("m.onnx"), 45)
    add(registry, path)
    assert (registry.path / "models/m/1").stat().st_size < 1.4 * path.stat().st_size
