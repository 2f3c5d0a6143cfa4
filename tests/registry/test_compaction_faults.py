"""Whatever befalls `compact`, and whoever works beside it, every version stays whole."""

import itertools
import os
import shutil
import signal
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest

import ingest
from ingest.registry.compaction import swap
from ingest.tensor_store import delta_writer
from tests.support import faults, tuning
from tests.support.buckets import new_url
from tests.support.injection import injected
from tests.support.registries import chunk_file, flip, original, refused, sources
from tests.support.running import PATIENCE
from tests.support.tuning import add_all, afresh, assert_whole, digests, forms, nightly

pytestmark = pytest.mark.slow


def with_a_full_chain(registry):
    """The next run has to move a delta to another base, and to replace a plain array."""
    expected = {}
    for proto in nightly(5, count=1):
        if expected:
            registry.compact()
        expected |= add_all(registry, [proto])
    return expected


def assert_recovers(registry, expected, undo):
    assert sources(afresh(registry)) == expected
    registry.gc()
    assert registry.compact(undo=undo).ok
    cold = {"plain"} if undo else {"delta"}
    assert [forms(registry, ref) for ref in expected] == [cold] * (len(expected) - 1) + [{"plain"}]
    assert_whole(registry, expected)


@pytest.mark.parametrize("undo", [False, True], ids=["compact", "undo"])
@pytest.mark.parametrize(
    ("fault", "statuses"),
    [(faults.kill, {-signal.SIGKILL}), (faults.fill_the_disk, {faults.REFUSED, 0})],
    ids=["kill", "full disk"],
)
def test_a_fault_at_every_step(registry, tmp_path, fault, statuses, undo):
    expected = add_all(registry, nightly(2, count=1)) if undo else with_a_full_chain(registry)
    assert registry.compact(dry_run=not undo).compacted == (1 if undo else 2)
    for step in itertools.count():
        copy = ingest.Registry(shutil.copytree(registry.path, tmp_path / str(step)))
        process = faults.processes.Process(
            target=tuning.compact_with_fault, args=(step, fault, copy.path, undo)
        )
        process.start()
        process.join(PATIENCE)
        if process.exitcode == faults.FINISHED:
            break
        assert process.exitcode in statuses, step
        assert_recovers(copy, expected, undo)
    assert step > 10


@pytest.mark.parametrize("undo", [False, True], ids=["compact", "undo"])
def test_a_kill_after_each_change_to_a_buckets_arrays(proxy, monkeypatch, undo):
    def after(step, method, key):
        is_change = method != "GET" and ("/values/" in key or "/deltas/" in key or "?delete" in key)
        if is_change and "/staging/" not in key and next(changes) == step:
            process.kill()

    for step in itertools.count():
        expected = add_all(registry := ingest.Registry(new_url()), nightly(2, count=1))
        registry.compact(dry_run=not undo)
        variables = {**os.environ, "ONNX_INGEST_LEASE_SECONDS": "1.5"}
        process = faults.processes.Process(
            target=faults.in_environment, args=(variables, tuning.compact, registry.url, undo)
        )
        changes, proxy.after = itertools.count(), partial(after, step)
        process.start()
        process.join(PATIENCE)
        proxy.after = lambda method, key: None
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        for entry in registry.repository.storage.walk("staging"):  # as if its leases had expired
            registry.repository.storage.delete(entry.key)
        assert_recovers(registry, expected, undo)
    assert step >= 4


def test_beside_writers_readers_collectors_and_other_compactors(anywhere, tmp_path):
    expected, stop = add_all(anywhere, nightly(3, count=1)), tmp_path / "stop"
    actions = [tuning.back_and_forth, tuning.back_and_forth, tuning.read_and_verify, faults.collect]
    with ProcessPoolExecutor(5, faults.processes, faults.in_environment, (dict(os.environ),)) as pool:
        others = [pool.submit(faults.repeat, action, anywhere.url, stop) for action in actions]
        try:
            rounds = 5 if anywhere.repository.storage.is_remote else 40
            expected |= pool.submit(tuning.churn, anywhere.url, rounds).result(PATIENCE)
        finally:
            stop.touch()
        for other in others:
            other.result(PATIENCE)
    anywhere.gc()
    assert_whole(anywhere, expected)


def meanwhile(registry, action):
    """Runs `action` once the deltas are written, and before the plain arrays are let go."""
    return injected(registry).before("condemning", action)


def test_what_turns_hot_or_is_claimed_meanwhile_stays_plain(anywhere):
    expected = add_all(anywhere, nightly(3))
    with anywhere.repository.lease() as writer:
        anywhere.repository.storage.leases.claim(writer.id, digests(anywhere, "m@2"))
        assert meanwhile(anywhere, lambda: anywhere.alias("m@1", "prod")).compact().compacted == 0
    assert [forms(anywhere, ref) for ref in expected] == [{"plain"}] * 3


@pytest.mark.parametrize("removed", [["m@2"], ["m@1", "m@2"]])
def test_versions_are_removed_collected_and_added_again_meanwhile(anywhere, removed):
    def interfere():
        for ref in removed:
            anywhere.remove(ref)
        anywhere.gc()
        add_all(anywhere, [*nightly(1), *nightly(1, seed=3)], "again")

    expected = add_all(anywhere, nightly(2))
    meanwhile(anywhere, interfere).compact()
    anywhere.gc()
    assert original(afresh(anywhere), "again@1") == expected["m@1"]
    assert anywhere.verify().ok


def test_a_second_compactor_waits_and_then_gives_up(registry, monkeypatch):
    add_all(registry, nightly(2))
    monkeypatch.setattr(swap, "lease_seconds", lambda: -1)
    with swap.only_compactor(registry.repository), refused("unavailable", "another `compact`"):
        registry.compact()


def test_a_delta_that_does_not_read_back_is_not_kept(anywhere, monkeypatch):
    expected, encode = add_all(anywhere, nightly(2, count=1)), delta_writer.encode
    with monkeypatch.context() as patch:
        patch.setattr(delta_writer, "encode", lambda block, *rest: encode(b"?" + block[1:], *rest))
        report = anywhere.compact()
    assert (report.compacted, [problem.versions for problem in report.problems]) == (0, [["m@1"]])
    assert_recovers(anywhere, expected, undo=False)


@pytest.mark.parametrize("ref", ["m@1", "m@2"])
def test_nothing_is_built_on_damage(registry, ref):
    add_all(registry, nightly(2))
    flip(chunk_file(registry, ref), 7)
    report = registry.compact()
    assert (report.compacted, len(report.problems)) == (1, 1)
    assert digests(registry, ref)[0] in report.problems[0].message
    assert registry.repository.store.holds(digests(registry, "m@1")[0])


@pytest.mark.parametrize("is_removed", [False, True])
def test_verify_names_all_that_a_damaged_base_affects_and_adding_it_heals_them(anywhere, is_removed):
    expected = {}
    for proto in (protos := nightly(3, count=1)):
        expected |= add_all(anywhere, [proto])
        anywhere.compact()
    (base,), storage = digests(anywhere, "m@3"), anywhere.repository.storage
    if is_removed:
        del expected[anywhere.remove("m@3")[0]]
    storage.put(key := f"values/{base[:2]}/{base}/c.0.0", b"?" + storage.get(key)[1:])
    named = {problem.array: sorted(problem.versions) for problem in anywhere.verify().problems}
    assert named[base] == [*expected]
    with refused("damaged", base):
        original(afresh(anywhere), "m@1")
    expected |= add_all(anywhere, protos[2:], "again")
    assert_whole(anywhere, expected)


@pytest.mark.parametrize("damage", ["data", "index", "cut", "lost", "metadata", "circle"])
def test_a_damaged_delta_is_refused_named_and_healed(registry, damage):
    expected = add_all(registry, nightly(2, count=1))
    registry.compact()
    (folder,) = registry.path.glob("deltas/*/*/*")
    chunk, base = folder / "c.0.0.0", folder.name
    if damage in ("data", "index"):
        flip(chunk, 3000 if damage == "data" else -57)
    elif damage == "cut":
        os.truncate(chunk, 100)
    elif damage == "lost":
        chunk.unlink()
    elif damage == "metadata":
        flip(folder / "zarr.json", 3)
    else:
        shutil.copytree(folder, registry.path / "deltas" / base[:2] / base / folder.parent.name)
    with refused("damaged", folder.parent.name):
        original(registry, "m@1")
    assert [problem.versions for problem in registry.verify().problems] == [["m@1"]]
    expected |= add_all(registry, nightly(1, count=1), "again")
    assert registry.compact().ok
    assert_whole(registry, expected)
