"""What is particular to a registry in a bucket."""

import itertools
import os
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import ingest
from tests.support import faults
from tests.support.buckets import new_url
from tests.support.registries import add, flip, layers, original, refused, save, sources, square, tree
from tests.support.running import PATIENCE, rows_of, run_cli, wait_until


def chunks_moved(proxy, method):
    """How many arrays' data went this way since the last call."""
    requests, proxy.requests = proxy.requests, []
    keys = {key for verb, key in requests if verb == method and "/values/" in key.partition("?")[0]}
    return sum(not key.endswith("zarr.json") for key in keys)


def test_every_command(in_bucket, proxy, tmp_path):
    def run(line):
        done = run_cli(tmp_path, *line.split(), "--registry", in_bucket.url, "--json")
        assert done.returncode == 0, done.stderr
        return rows_of(done.stdout)

    path = save(layers(*range(12)), tmp_path / "in" / "m.onnx", "data")
    assert [run("add in/m.onnx")[0]["status"] for _ in range(2)] == ["published", "unchanged"]
    run("alias m prod")
    assert run("rebuild m --dim N=2")[0]["version"] == 2
    for ref in ("m", "m@1", "m@prod"):
        proxy.requests.clear()
        assert run(f"show {ref}")[0]["name"] == "m"
        assert len(proxy.requests) <= 5
    run("rm m@2")
    assert [row["version"] for row in run("list")] == [1]
    run("export m out/m.onnx --original")
    assert tree(tmp_path / "out") == tree(path.parent)
    assert (run("gc")[0]["arrays"], run("verify")) == (0, [])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "in", "out"]


@pytest.mark.parametrize("compress", [False, True], ids=["raw", "compressed"])
def test_only_what_is_missing_goes_up_or_comes_down(in_bucket, proxy, compress):
    x = square(9, 600)
    for name, seeds, new in [("base", (1, 2, 3), 3), ("tuned", (1, 2, 4), 1), ("again", (1, 2, 4), 0)]:
        add(in_bucket, layers(*seeds, side=600), name, compress=compress)
        assert chunks_moved(proxy, "PUT") == new
        (y,) = ingest.Registry(in_bucket.url).open(name).session().run(None, {"x0": x})
        assert chunks_moved(proxy, "GET") == new
        assert np.allclose(y, x @ square(1, 600) @ square(2, 600) @ square(seeds[2], 600), atol=1e-3)
    assert np.array_equal(in_bucket.open("base").zarr()["w1"][7], square(2, 600)[7])


def test_the_cache_keeps_its_bound_and_serves_a_larger_model(in_bucket, tmp_path):
    add(in_bucket, proto := layers(*range(8), side=300))
    small = ingest.Registry(in_bucket.url, cache_dir=tmp_path / "small", cache_bytes=1_000_000)
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(original, [small] * 3, ["m"] * 3)) == {proto.SerializeToString()}
    assert small.open("m").session().run(None, {"x0": square(9, 300)})[0].shape == (300, 300)
    assert 0 < sum(map(len, tree(tmp_path / "small").values())) <= 1_000_000


def test_a_download_that_fails_leaves_nothing_and_harms_no_other(in_bucket):
    add(in_bucket, layers(1, 2, side=300))
    store = in_bucket.repository.store
    slow, broken = (weight.digest for weight in in_bucket.open("m").manifest.weights)

    def with_a_failure_meanwhile():
        layout, chunks = store._download(slow)

        def arriving():
            for _ in range(2):
                with refused("damaged"):
                    store.cache.get(broken, lambda: (layout, [bytes(layout.file_bytes)]))
            assert len(os.listdir(staging)) == 1
            yield from chunks

        return layout, arriving()

    staging = store.cache.store.storage.path / "staging"
    store.cache.get(slow, with_a_failure_meanwhile)
    assert (os.listdir(staging), set(store.cache.store.sizes())) == ([], {slow})


@contextmanager
def downloading(registry, digest):
    """A download that stands still during the block."""

    def download():
        layout, chunks = store._download(digest)
        return layout, itertools.chain(stalled(), chunks)

    def stalled():
        has_begun.set()
        may_end.wait(PATIENCE)
        yield b""

    store, has_begun, may_end = registry.repository.store, threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(store.cache.get, digest, download)
        assert has_begun.wait(PATIENCE)
        try:
            yield
        finally:
            may_end.set()


def test_the_cache_may_be_deleted_between_downloads_that_overlap(in_bucket):
    add(in_bucket, layers(1, 2, side=300))
    folder, tensors = in_bucket.repository.store.cache.store.storage.path, in_bucket.open("m").tensors
    with downloading(in_bucket, tensors["w0"].digest):
        shutil.rmtree(folder)
        assert np.array_equal(tensors["w1"].numpy(), square(2, 300))
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_outlasts_the_download_of_its_parent(in_bucket):
    def chunks():
        os.write(has_begun[1], b".")
        os.read(has_ended[0], 1)
        yield content

    add(in_bucket, layers(1, 2, side=300))
    store, has_begun, has_ended = in_bucket.repository.store, os.pipe(), os.pipe()
    first, second = (weight.digest for weight in in_bucket.open("m").manifest.weights)
    layout, content = store.layout(second), square(2, 300).tobytes()
    with downloading(in_bucket, first):
        if not (child := os.fork()):
            try:
                store.cache.get(second, lambda: (layout, chunks()))
            finally:
                os.write(has_begun[1], b".")
                os._exit(0)
        os.read(has_begun[0], 1)
    os.write(has_ended[1], b".")
    os.waitpid(child, 0)
    for descriptor in (*has_begun, *has_ended):
        os.close(descriptor)
    assert set(store.cache.store.sizes()) == {first, second}


def test_damage_in_the_cache_is_fetched_again(in_bucket):
    add(in_bucket, layers(1))
    flip(in_bucket.open("m").tensors["w0"].path, 5)
    assert np.array_equal(in_bucket.open("m").tensors["w0"].numpy(), square(1))


def test_damage_in_the_bucket_is_never_given_out_and_is_healed(in_bucket, tmp_path):
    add(in_bucket, layers(1))
    original(in_bucket, "m")  # a sound copy in the cache must not hide it
    storage = in_bucket.repository.storage
    [key] = [entry.key for entry in storage.walk("values") if entry.key.endswith("c.0.0")]
    storage.put(key, bytes(4096))
    with refused("damaged"):
        ingest.Registry(in_bucket.url, cache_dir=tmp_path / "fresh").open("m").tensors["w0"].numpy()
    assert [problem.versions for problem in in_bucket.verify().problems] == [["m@1"]]
    assert (add(in_bucket, layers(1, 2), "tuned").new_bytes, in_bucket.verify().ok) == (8192, True)


def test_writers_that_race_with_two_encodings_leave_a_sound_array(in_bucket, proxy):
    def rival_first(method, key):
        if method == "PUT" and key.endswith("zarr.json"):
            proxy.before = lambda method, key: None
            add(in_bucket, layers(1, side=600), "rival", compress=True)

    proxy.before = rival_first
    add(in_bucket, layers(1, side=600))
    assert (len(sources(in_bucket)), in_bucket.verify().ok) == (2, True)


@pytest.mark.parametrize(
    "header", ["if-none-match", "if-match", ""], ids=["create", "update", "not implemented"]
)
def test_a_store_without_conditional_puts_is_refused(in_bucket, proxy, header):
    proxy.ignored_condition = header
    proxy.before = lambda method, key: 501 if method == "PUT" and not header else None
    with refused("unsupported", "conditional puts"):
        add(in_bucket, layers(1))
    assert in_bucket.repository.storage.names("") == []


def test_what_is_no_registry(in_bucket):
    with refused("not-a-registry"):
        in_bucket.open("m")
    with refused("not-found", "bucket that does not exist"):
        ingest.Registry("s3://no-such-bucket/r").create()
    with refused("invalid-url", "empty part"):
        ingest.Registry("s3://models/a//b")
    in_bucket.repository.storage.put("notes.txt", b"")
    with refused("not-a-registry"):
        in_bucket.create()


def test_a_lost_answer_neither_doubles_a_version_nor_repeats_a_label(in_bucket, proxy):
    def lose(ending, meanwhile):
        def after(method, key):
            if method == "PUT" and key.endswith(ending):
                proxy.after = lambda method, key: None
                meanwhile()
                return "drop"
            return None

        proxy.after = after

    lose("models/m/1", lambda: add(in_bucket, layers(2)))
    assert (add(in_bucket, layers(1)).manifest.version, len(in_bucket.versions("m"))) == (1, 2)
    lose("labels.json", lambda: in_bucket.alias("m@2", "prod"))
    in_bucket.alias("m@1", "prod")
    assert [event.version for event in in_bucket.labels("m").events()] == [1, 2]


def started(function, *arguments):
    process = faults.processes.Process(
        target=faults.in_environment, args=(dict(os.environ), function, *arguments)
    )
    process.start()
    return process


@pytest.mark.slow
def test_a_kill_after_each_write(in_bucket, proxy, monkeypatch):
    monkeypatch.setenv("ONNX_INGEST_LEASE_SECONDS", "2")
    seeds = {"m@1": (1,), "old@1": (1, 2), "m@2": (1, 3)}
    whole = {ref: layers(*seeds[ref]).SerializeToString() for ref in seeds}
    add(in_bucket, layers(1))
    in_bucket.alias(add(in_bucket, layers(1, 2), "old").manifest.ref, "prod")
    first = in_bucket.repository.storage
    objects = {entry.key: first.get(entry.key) for entry in first.walk("")}
    states, copies = set(), []
    for step in itertools.count(0, 1 if os.environ.get("TEST_MINIO") else 3):  # moto is slow
        copies.append(copy := ingest.Registry(new_url()))
        for key, content in objects.items():
            copy.repository.storage.put(key, content)
        writes = itertools.count()

        def kill(method, key, step=step, writes=writes):
            if method != "GET" and "/." not in key and next(writes) == step:
                os.kill(process.pid, signal.SIGKILL)

        proxy.after = kill
        (process := started(faults.replace_a_version, copy)).join(PATIENCE)
        proxy.after = lambda method, key: None
        found = sources(copy)
        assert found.items() <= whole.items() and copy.verify().ok, step
        states.add(tuple(found))
        if process.exitcode != -signal.SIGKILL:
            break
    assert process.exitcode == 0
    assert states == {("m@1", "old@1"), ("m@1", "m@2", "old@1"), ("m@1", "m@2")}
    time.sleep(3.1)  # for the last lease to expire
    for copy in copies:
        assert add(copy, layers(1, 3)).manifest.version == 2
        copy.gc()
        needed = {digest for manifest in copy.list(all_versions=True) for digest in manifest.arrays}
        assert (set(copy.repository.store.sizes()), copy.repository.storage.names("staging")) == (needed, [])


@pytest.mark.parametrize(
    ("hook", "moment", "is_published"),
    [
        ("after", "GET .*/fences", False),
        ("before", "PUT .*models/m/1", False),
        ("after", "PUT .*models/m/1", True),
    ],
    ids=["before its commit", "with its commit on the way", "after its commit"],
)
@pytest.mark.slow
def test_a_writer_that_is_stopped_past_its_lease(in_bucket, proxy, monkeypatch, hook, moment, is_published):
    monkeypatch.setenv("ONNX_INGEST_LEASE_SECONDS", "1")
    reached, go = threading.Event(), threading.Event()

    def stop(method, key):
        if re.match(moment, f"{method} {key}") and not reached.is_set():
            os.kill(process.pid, signal.SIGSTOP)
            reached.set()
            go.wait(PATIENCE)

    setattr(proxy, hook, stop)
    process = started(add, in_bucket, layers(1))
    try:
        assert reached.wait(PATIENCE)
        monkeypatch.delenv("ONNX_INGEST_LEASE_SECONDS")
        assert in_bucket.gc().arrays == 0
        time.sleep(3.1)
        assert (report := in_bucket.gc()).dead_jobs == 1
    finally:
        go.set()
        os.kill(process.pid, signal.SIGCONT)
        process.join(PATIENCE)
    assert (process.exitcode == 0, report.arrays == 0, bool(sources(in_bucket))) == (is_published,) * 3
    assert in_bucket.verify().ok


@pytest.mark.slow
def test_a_lease_that_is_renewed_outlasts_its_time(in_bucket, monkeypatch):
    monkeypatch.setenv("ONNX_INGEST_LEASE_SECONDS", "1.5")
    with in_bucket.repository.lease() as lease:
        time.sleep(3.6)
        assert (in_bucket.gc().dead_jobs, in_bucket.repository.storage.leases.is_lost(lease.id)) == (0, False)


def test_arrays_that_are_collected_before_they_are_claimed_go_up_again(in_bucket, proxy):
    def collect(method, key):
        if method == "PUT" and "/claims." in key:
            proxy.before = lambda method, key: None
            wait_until(lambda: len([*in_bucket.repository.storage.walk("values")]) == 2)  # the pack is whole
            reports.append(in_bucket.gc())

    reports, proxy.before = [], collect
    add(in_bucket, proto := layers(*range(12)))
    assert ([report.arrays for report in reports], original(in_bucket, "m")) == (
        [1],
        proto.SerializeToString(),
    )


def test_an_array_that_is_collected_half_written_goes_up_again(in_bucket, proxy):
    """The claim does not wait for the uploads, so it may come between an array's two objects."""
    is_half_written, is_collected, reports = threading.Event(), threading.Event(), []

    def before(method, key):
        if method == "PUT" and key.endswith("zarr.json") and not is_half_written.is_set():
            is_half_written.set()
            assert is_collected.wait(PATIENCE)
        elif method == "PUT" and "/claims." in key and not is_collected.is_set():
            assert is_half_written.wait(PATIENCE)
            reports.append(ingest.Registry(in_bucket.url).gc())
            is_collected.set()

    in_bucket.create()
    proxy.before = before
    add(in_bucket, proto := layers(1, side=300))
    assert ([report.arrays for report in reports], in_bucket.verify().ok) == ([1], True)
    assert original(in_bucket, "m") == proto.SerializeToString()


def test_a_receipt_takes_no_listing_and_still_sees_an_overwritten_array(in_bucket, proxy, tmp_path):
    def added():
        proxy.requests.clear()
        done = run_cli(tmp_path, "add", path, "--registry", in_bucket.url)
        assert done.returncode == 0, done.stderr
        keys = [key for _, key in proxy.requests]
        return sum("prefix=" in key and "/values/" in key for key in keys), any(
            "claims." in key for key in keys
        )

    path = save(layers(1, 2, 3, side=300), tmp_path / "m.onnx")
    assert [added(), added()] == [(0, True), (3, False)]
    storage = in_bucket.repository.storage
    for name in ("c.0.0", "zarr.json"):
        key = next(entry.key for entry in storage.walk("values") if entry.key.endswith(name))
        storage.put(key, bytes(len(storage.get(key))))
        assert [added()[1], added()[1], in_bucket.verify().ok] == [True, False, True]


def test_an_object_that_goes_while_its_answer_is_cut_short_is_absent(in_bucket, proxy):
    def cut_and_delete(method, key):
        proxy.after = lambda method, key: None
        storage.delete("claims")
        return "cut"

    (storage := in_bucket.repository.storage).put("claims", bytes(4096))
    proxy.after = cut_and_delete
    assert storage.get("claims") is None


LARGE = bytes(range(256)) * (18 << 12)
CALLS = {
    "get": lambda storage: storage.get("k"),
    "stream": lambda storage: storage.stream("k"),
    "names": lambda storage: storage.names(""),
    "walk": lambda storage: storage.walk(""),
    "put": lambda storage: storage.put("k", b""),
    "conditional put": lambda storage: storage.put_if_absent("k", b""),
    "multipart put": lambda storage: storage.put_stream("k", lambda: [LARGE], len(LARGE)),
    "delete": lambda storage: storage.delete("k"),
}


@pytest.mark.parametrize(("fault", "tries"), [(503, 10), ("drop", 10), (400, 1), (403, 1)])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_request_has_one_retry(in_bucket, proxy, call, fault, tries):
    proxy.before = lambda method, key: fault
    with pytest.raises(ingest.IngestError):
        call(in_bucket.repository.storage)
    assert len(proxy.requests) == tries


def test_only_the_part_that_failed_goes_up_again(in_bucket, proxy):
    answers = [503, "drop"]
    proxy.before = lambda method, key: answers.pop() if "partNumber=2" in key and answers else None
    CALLS["multipart put"](storage := in_bucket.repository.storage)
    assert [sum(f"partNumber={part}" in key for _, key in proxy.requests) for part in (1, 2, 3)] == [1, 3, 1]
    proxy.after = lambda method, key: "cut" if len(proxy.requests) < 3 else None
    proxy.requests.clear()
    assert (b"".join(storage.stream("k")) == LARGE, len(proxy.requests)) == (True, 3)


def test_the_guard_of_a_delete_is_asked_before_every_request(in_bucket, proxy):
    proxy.before = lambda method, key: 503 if len(proxy.requests) < 3 else None
    sent = []
    in_bucket.repository.storage.delete("k", lambda: sent.append(len(proxy.requests)))
    assert sent == [0, 1, 2]


def test_a_conflict_is_no_lost_race(in_bucket, proxy):
    answers = []
    proxy.before = lambda method, key: answers.pop() if answers else None
    storage, tag = in_bucket.repository.storage, None
    for content in (b"made", b"replaced"):
        answers.append(409)
        assert storage.put_if_unchanged("k", content, tag)
        found, tag = storage.get_tagged("k")
        assert found == content


@pytest.mark.parametrize("span", [(0, None), (2, 2)], ids=["whole", "range"])
def test_an_absent_object_is_absent_after_a_failure_too(in_bucket, proxy, span):
    proxy.before = lambda method, key: 503 if len(proxy.requests) == 1 else None
    assert in_bucket.repository.storage.get("none", *span) is None
