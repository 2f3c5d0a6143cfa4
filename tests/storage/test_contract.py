"""What the registry relies on, asked of every kind of storage."""

import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ingest
from ingest.storage.base import Put
from tests.support.registries import refused

RACERS = 8


@pytest.fixture(params=["folder", "bucket", "unreliable bucket", "azurite", "gcs"])
def storage(request, tmp_path):
    if request.param == "folder":
        return ingest.Registry(tmp_path / "storage").repository.storage
    if request.param == "unreliable bucket":
        request.getfixturevalue("proxy").be_unreliable(0.1)
    return request.getfixturevalue(f"in_{request.param.split()[-1]}").repository.storage


def test_what_is_put_is_got_whole_and_by_range(storage):
    assert storage.get("a/b") is storage.get("a/b", 2, 2) is storage.stream("a/b") is None
    storage.put("a/b", b"old")
    storage.put("a/b", b"0123456789")
    storage.put("a/empty", b"")
    ranges = [(0, None), (7, None), (2, 3), (8, 100), (10, 5), (3, 0)]
    assert [storage.get("a/b", *each) for each in ranges] == [b"0123456789", b"789", b"234", b"89", b"", b""]
    assert (storage.get("a/empty"), storage.get("a/empty", 0, 9), storage.get("a")) == (b"", b"", None)
    assert pickle.loads(pickle.dumps(storage)).get("a/b") == b"0123456789"


def test_listing_and_deleting(storage):
    keys = ["top", "m/%4frg%2fnet/1", "m/%4frg%2fnet/10", "m/a~b.c/x/y", "m2/z"]
    for key in keys:
        storage.put(key, key.encode())
    assert sorted(set(storage.names("")) - {"staging"}) == ["m", "m2", "top"]
    assert sorted(storage.names("m")) == ["%4frg%2fnet", "a~b.c"]
    assert sorted(storage.walk("m")) == [(key, len(key)) for key in keys[1:4]]
    assert storage.names("none") == storage.names("top") == list(storage.walk("none")) == []
    for _ in range(2):
        storage.delete(keys[1])
    assert storage.names("m/%4frg%2fnet") == ["10"]


def test_a_large_object_is_put_whole_or_not_at_all(storage):
    pieces = [np.random.default_rng(seed).bytes(3 << 20) for seed in range(7)]

    def failing():
        yield from pieces[:-1]
        raise storage.leases.lost()

    with refused("unwritable", "lease"):
        storage.put_stream("big", failing, 21 << 20)
    assert storage.stream("big") is None
    storage.put_stream("big", lambda: pieces, 21 << 20)
    assert b"".join(storage.stream("big")) == b"".join(pieces)


@pytest.mark.parametrize("size", [10, 18 << 20])
def test_a_tag_lasts_until_its_object_is_overwritten(storage, size):
    tag = storage.put_stream("a/b", lambda: [bytes(size)], size)
    assert [(found.key, found.tag) for found in storage.tagged("a")] == [("a/b", tag)]
    storage.put("a/b", b"\1" * size)
    assert storage.tagged("a")[0].tag not in ("", tag)


def test_conditions(storage):
    storage.check_conditions()
    assert [storage.put_if_absent("d/k", content) for content in (b"1", b"2")] == [True, False]
    content, tag = storage.get_tagged("d/k")
    assert [storage.put_if_unchanged("d/k", new, tag) for new in (b"3", b"4")] == [True, False]
    assert (content, storage.get("d/k"), storage.get_tagged("d/none")) == (b"1", b"3", None)


def test_one_racer_wins_each_round(storage):
    start = threading.Barrier(RACERS)

    def race(racer, turn, tag):
        start.wait()
        return storage.put_if_unchanged("d/k", f"{turn} {racer}".encode(), tag)

    with ThreadPoolExecutor(RACERS) as pool:
        for turn in range(4):
            _, tag = storage.get_tagged("d/k") or (None, None)
            wins = list(pool.map(race, range(RACERS), [turn] * RACERS, [tag] * RACERS))
            assert wins.count(True) == 1
            assert storage.get("d/k") == f"{turn} {wins.index(True)}".encode()


def test_a_commit_needs_a_free_key_and_a_lease(storage):
    storage.put("d/taken", b"first")
    with storage.leases.take() as ended:
        pass
    with storage.leases.take() as held:
        wanted = [("d/free", held), ("d/taken", held), ("d/late", ended)]
        free, taken, late = storage.put_all_if_absent([Put(key, b"mine", lease.id) for key, lease in wanted])
        assert (storage.leases.is_lost(held.id), storage.leases.is_lost(ended.id)) == (False, True)
    assert (free, taken, late.code) == (True, False, "unwritable")
    assert [storage.get(key) for key, _ in wanted] == [b"mine", b"first", None]


def test_claims_last_as_long_as_their_lease(storage):
    leases = storage.leases
    with leases.take() as lease:
        for digests in (["a", "b"], ["c"]):
            leases.claim(lease.id, digests)
        assert (leases.sweep(), leases.claimed()) == ([], {"a", "b", "c"})
    assert (leases.claimed(), list(storage.walk("staging")), lease.folder.exists()) == (set(), [], False)


def test_a_claim_waits_only_for_a_collector_that_wants_the_same(storage):
    leases = storage.leases
    storage.put("values/a/file", b"")
    with leases.take() as lease, ThreadPoolExecutor(1) as pool:
        with leases.condemning(["a"]) as collector:
            leases.claim(lease.id, ["b"])
            claiming = pool.submit(leases.claim, lease.id, ["a"])
            collector.delete(["values/a"])
            time.sleep(0.2)
            assert not claiming.done()
        claiming.result()
    assert list(storage.walk("values")) == []


@pytest.mark.parametrize("key", ["models/m", "values", "values/../models", "v"])
def test_a_collector_deletes_nothing_but_folders_of_the_store(storage, key):
    for kept in ("models/m/1", "values/a/file"):
        storage.put(kept, b"")
    with storage.leases.condemning([]) as collector, pytest.raises(ValueError, match="folders of the store"):
        collector.delete(["values/a", key])
    assert (storage.get("models/m/1"), storage.get("values/a/file")) == (b"", b"")


def test_a_turn_is_one_holders_at_a_time(storage):
    leases = storage.leases
    with leases.turn("task") as first, leases.turn("task") as second, leases.turn("other") as other:
        assert (first is not None, second, other is not None) == (True, None, True)
    with leases.turn("task") as later:
        assert later is not None
