"""A damaged tensor is never given out, and no new version relies on one."""

import numpy as np
import onnxruntime
import pytest

import ingest
from tests.support.buckets import new_url
from tests.support.registries import add, chunk_file, flip, layers, original, refused, save, square, tree
from tests.support.running import rows_of, run_cli
from tests.support.tuning import afresh

SIDE = 600
READERS = {
    "numpy": lambda model: model.tensors["w0"].numpy(),
    "value": lambda model: model.graph.nodes[0].inputs[1].numpy(),
    "zarr": lambda model: model.zarr()["w0"][-1],
    "session": lambda model: model.session(),
    "range": lambda model: model.files["model.onnx"].read(0, 2000),
}
FORMS = {
    "array": lambda: (layers(1), False),
    "shard": lambda: (layers(1, side=SIDE), False),
    "pack": lambda: (layers(*range(10)), False),
    "compressed": lambda: (layers(1, side=SIDE), True),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_flipped_bit_is_found_on_use_and_recorded(registry, form, read):
    proto, compress = form()
    add(registry, proto, compress=compress)
    read(registry.open("m"))  # an earlier check must not vouch for a file that has changed since
    flip(path := chunk_file(registry, "m"), 40)
    with refused("damaged", "add a source that has it"):
        read(registry.open("m"))
    assert registry.repository.store.suspects() == {path.parent.name}
    assert (add(registry, proto).status, registry.repository.store.suspects()) == ("unchanged", set())
    read(registry.open("m"))


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_flipped_bit_in_a_deltas_base_is_found(anywhere, read):
    add(registry := anywhere, proto := layers(1, side=SIDE))
    proto.graph.initializer[0].raw_data = (square(1, SIDE) + np.eye(SIDE, dtype=np.float32)).tobytes()
    add(registry, proto)
    assert registry.compact().compacted == 1
    read(afresh(registry).open("m@1"))
    overwrite(registry)
    with refused("damaged"):
        read(afresh(registry).open("m@1"))


def test_a_tensor_is_hashed_once_in_a_process(registry, monkeypatch):
    add(registry, layers(1, side=SIDE))
    registry.open("m").session()
    monkeypatch.setattr("ingest.ir.data.blake3", None)
    for read in READERS.values():
        read(ingest.Registry(registry.path).open("m"))


def test_verify_false_gives_what_is_there_but_publishes_and_exports_none_of_it(registry, tmp_path):
    add(registry, layers(1))
    flip(chunk_file(registry, "m"), 3)
    model = (trusting := ingest.Registry(registry.path, verify=False)).open("m")
    assert np.flatnonzero(model.tensors["w0"].numpy() != square(1)).tolist() == [0]
    assert np.array_equal(model.zarr()["w0"][:], model.tensors["w0"].numpy())
    assert model.session().run(None, {"x0": square(2)})[0].shape == (32, 32)
    for use in (
        lambda: model.export(tmp_path / "m.onnx"),
        lambda: trusting.rebuild("m"),
        lambda: add(trusting, model.graph, "edited"),
        lambda: trusting.copy("m", tmp_path / "other"),
    ):
        with refused("damaged"):
            use()


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_the_collected_tensors_of_a_removed_version_are_no_damage(anywhere, read):
    add(anywhere, layers(1))
    model = anywhere.open("m")
    assert (len(model.files), len(model.graph.nodes)) == (1, 1)  # its documents are read by now
    anywhere.remove("m")
    anywhere.gc()
    with refused("unknown-model", "m@1 has been removed"):
        read(model)


def overwrite(registry, ending="c.0.0"):
    """Change one bit of an object of the only plain array."""
    storage = registry.repository.storage
    [key] = [entry.key for entry in storage.walk("values") if entry.key.endswith(ending)]
    content = storage.get(key)
    storage.put(
        key,
        content.replace(b'"nbytes":4096', b'"nbytes":4097')
        if "json" in key
        else bytes([content[0] ^ 1]) + content[1:],
    )


def downloads(proxy):
    return [key for method, key in proxy.requests if method == "GET" and key.endswith("0.0")]


@pytest.mark.parametrize("ending", ["c.0.0", "zarr.json"])
@pytest.mark.parametrize("way", ["add", "copy", "mirror"])
def test_in_a_bucket_nothing_is_published_on_an_overwritten_tensor(registry, in_bucket, proxy, way, ending):
    add(registry, layers(1))
    registry.mirror(in_bucket)
    overwrite(in_bucket, ending)
    proxy.requests.clear()
    add(registry, tuned := layers(1, 2), "tuned")
    {
        "add": lambda: add(in_bucket, tuned, "tuned"),
        "copy": lambda: registry.copy("tuned", in_bucket),
        "mirror": lambda: registry.mirror(in_bucket),
    }[way]()
    assert downloads(proxy) == []
    assert (original(in_bucket, "tuned"), in_bucket.verify().ok) == (tuned.SerializeToString(), True)


def test_in_a_bucket_a_receipt_does_not_vouch_for_an_overwritten_tensor(in_bucket, proxy, tmp_path):
    def added():
        [row] = rows_of(run_cli(tmp_path, "add", path, "--registry", in_bucket.url, "--json").stdout)
        return row["status"]

    path = save(layers(1), tmp_path / "m.onnx")
    assert added() == "published"
    overwrite(in_bucket)
    proxy.requests.clear()
    assert (added(), downloads(proxy), in_bucket.verify().ok) == ("unchanged", [], True)


@pytest.mark.parametrize("compress", [False, True], ids=["raw", "compressed"])
def test_an_array_with_no_seal_goes_up_again_once_and_adds_nothing(registry, proxy, compress):
    """So are those of earlier releases, and those that another tool has put in the bucket."""
    add(registry, proto := layers(1, side=SIDE), compress=compress)
    storage = (in_bucket := ingest.Registry(new_url())).repository.storage
    for key, content in tree(registry.path).items():
        storage.put(key, content)
    for uploads in (1, 0):
        proxy.requests.clear()
        assert add(in_bucket, proto, compress=not compress).new_bytes == 0
        assert sum(method == "PUT" and key.endswith("0.0") for method, key in proxy.requests) == uploads
        assert (downloads(proxy), len([*storage.walk("values")])) == ([], 2)


def test_a_live_mapping_does_not_vouch_for_a_file_that_has_changed(registry):
    add(registry, layers(1))
    held = (data := registry.open("m").tensors["w0"]).numpy()
    flip(data.path, 9)
    with refused("damaged"):
        data.numpy()
    add(registry, layers(1))
    assert (np.array_equal(data.numpy(), square(1)), np.array_equal(held, square(1))) == (True, False)


def test_tensors_whose_deltas_have_gone_are_each_checked(registry):
    add(registry, layers(1, 2, side=SIDE))
    add(registry, layers(3))
    assert registry.compact().compacted == 2
    first, second = registry.open("m@1").tensors.values()
    assert (first.read(0, 4), second.read(0, 4)) == (
        square(1, SIDE).tobytes()[:4],
        square(2, SIDE).tobytes()[:4],
    )
    registry.compact(undo=True)
    flip(chunk_file(registry, "m@1", 1), 0)
    first.read(0, 4)
    with refused("damaged"):
        second.read(0, 4)


def test_a_session_outlasts_a_compaction_of_its_files(registry, monkeypatch):
    def compact_first(*arguments):
        monkeypatch.setattr(onnxruntime, "InferenceSession", real)
        assert registry.compact().compacted == 1
        return real(*arguments)

    add(registry, layers(1, side=SIDE))
    add(registry, layers(2))
    real = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", compact_first)
    [y] = registry.open("m@1").session().run(None, {"x0": np.eye(SIDE, dtype=np.float32)})
    assert np.array_equal(y, square(1, SIDE))
