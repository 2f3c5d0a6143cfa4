"""In a bucket, a collector's delete may arrive however late, and must then hit nothing that is needed."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import ingest
from tests.support.registries import add, layers, original, refused, square
from tests.support.running import PATIENCE
from tests.support.tuning import add_all, afresh, nightly

pytestmark = pytest.mark.slow


def wordy():
    (proto := layers(1, side=2)).doc_string = "word " * 110_000
    return proto


MODELS = {"array": lambda: layers(1, side=600), "pack": lambda: layers(*range(10)), "blob": wordy}


@contextmanager
def paused(registry, collect):
    """`collect` stops just before it sends its deletes, loses its lease, and goes on after the block."""
    storage, has_stopped, goes_on = ingest.Registry(registry.url), threading.Event(), threading.Event()
    real = storage.repository.storage.delete

    def delete(key, *guard):
        def late():
            for each in guard:
                each()
            has_stopped.set()
            goes_on.wait(PATIENCE)

        return real(key, late) if key.startswith(("values/", "deltas/")) else real(key, *guard)

    storage.repository.storage.delete = delete
    with ThreadPoolExecutor(1) as pool:
        collecting = pool.submit(collect, storage)
        try:
            assert has_stopped.wait(PATIENCE)
            for entry in registry.repository.storage.walk("staging"):  # as a sweep does once it has expired
                registry.repository.storage.delete(entry.key)
            yield
        finally:
            goes_on.set()
        with suppress(ingest.IngestError):
            collecting.result()


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("way", ["add", "copy", "mirror"])
def test_a_paused_gc_loses_nothing_that_is_published(registry, in_bucket, make, way):
    add(registry, proto := make(), "old")
    registry.mirror(in_bucket)
    registry.remove("old")
    registry.mirror(in_bucket)
    add(registry, proto)
    publish = {
        "add": lambda: add(in_bucket, proto),
        "copy": lambda: registry.copy("m", in_bucket),
        "mirror": lambda: registry.mirror(in_bucket),
    }[way]
    with paused(in_bucket, ingest.Registry.gc):
        publish()
    for _ in range(2):
        assert (original(afresh(in_bucket), "m"), in_bucket.verify().ok) == (proto.SerializeToString(), True)
        publish()
        in_bucket.gc()
    assert [each.digest for each in in_bucket.versions("m")] == [registry.open("m").manifest.digest]


def test_a_substitute_is_read_like_the_tensor(in_bucket, tmp_path):
    add(in_bucket, layers(1, side=600), "old")
    in_bucket.remove("old")
    with paused(in_bucket, ingest.Registry.gc):
        add(in_bucket, layers(1, side=600))
    in_bucket.copy("m", folder := ingest.Registry(tmp_path / "folder"))
    for model in (afresh(in_bucket).open("m"), folder.open("m")):
        assert np.array_equal(model.tensors["w0"].numpy(), square(1, 600))
        assert np.array_equal(model.zarr()["w0"][500:], square(1, 600)[500:])
        [y] = model.session().run(None, {"x0": np.eye(600, dtype=np.float32)})
        assert np.array_equal(y, square(1, 600))


def test_a_substitute_that_is_fenced_gets_another(in_bucket):
    for name in ("first", "second"):
        add(in_bucket, layers(1), name)
        in_bucket.remove(name)
        with paused(in_bucket, ingest.Registry.gc):
            add(in_bucket, layers(1))
        assert (original(afresh(in_bucket), "m"), in_bucket.verify().ok) == (
            layers(1).SerializeToString(),
            True,
        )
        in_bucket.remove("m")


@pytest.mark.parametrize("undo", [False, True], ids=["compact", "undo"])
def test_a_paused_compaction_loses_nothing_when_another_reverses_it(in_bucket, undo):
    expected = add_all(in_bucket, nightly(2, count=1))
    in_bucket.compact(dry_run=not undo)
    with paused(in_bucket, lambda registry: registry.compact(undo=undo)):
        in_bucket.compact(undo=not undo)
    assert {ref: original(afresh(in_bucket), ref) for ref in expected} == expected
    assert in_bucket.verify().ok


@pytest.mark.parametrize(("fault", "fences"), [(None, 0), ("drop", 1)], ids=["answered", "repeated"])
def test_a_fence_stays_only_if_a_delete_may_still_be_under_way(in_bucket, proxy, fault, fences):
    def once(method, key):
        if method in ("DELETE", "POST") and in_bucket.repository.storage.names("fences"):
            proxy.before = lambda method, key: None
            return fault
        return None

    add(in_bucket, layers(1))
    in_bucket.remove("m")
    proxy.before = once
    assert (in_bucket.gc().arrays, len(in_bucket.repository.storage.names("fences"))) == (1, fences)


def test_a_delete_that_timed_out_keeps_its_fence(in_bucket, proxy):
    """The store answers all else, so nothing but the fence's own rule can keep it."""
    add(in_bucket, MODELS["array"]())
    [digest] = in_bucket.open("m").manifest.arrays
    in_bucket.remove("m")
    deletes = itertools.count()

    def is_first_delete(method, key):
        return (
            (method, key[-7:]) == ("POST", "?delete")
            and in_bucket.repository.storage.names("fences")
            and not next(deletes)
        )

    with proxy.hanging(is_first_delete), refused("unavailable"):
        ingest.Registry(in_bucket.url, timeout=2).gc()
    assert in_bucket.repository.storage.leases.fenced("values") == {digest}
