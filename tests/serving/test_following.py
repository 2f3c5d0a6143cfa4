"""Following a ref in Python."""

import logging
import shutil

import pytest

import ingest
from ingest.registry.following import Follower
from tests.support.registries import add, chunk_file, flip, layers, refused
from tests.support.running import ROOT


def polls(registry, ref):
    """Each call polls twice, since two marks may take turns, and gives the versions that came."""
    follower = Follower(registry.repository, ref, 1)
    return lambda: [found.record.manifest.version for _ in range(2) if (found := follower.poll())]


def warnings_of(caplog):
    found = [
        (each.message.split()[0], getattr(each, "code", None))
        for each in caplog.records
        if each.levelno == logging.WARNING
    ]
    caplog.clear()
    return found


async def test_both_forms_give_the_version_and_each_change(pair):
    registry, direct = pair
    for seed in range(2):
        add(direct, layers(seed))
    registry.alias("m@1", "prod")
    blocking = registry.follow("m@prod", interval=0.01)
    awaited = ingest.AsyncRegistry(registry).follow("m@prod", interval=0.01)
    for number in (1, 2, 1):
        registry.alias(f"m@{number}", "prod")
        assert (next(blocking).version, (await anext(awaited)).version) == (number, number)


def test_an_alias_may_come_late_and_go(registry, caplog):
    add(registry, layers(1))
    news = polls(registry, "m@prod")
    assert (news(), news(), warnings_of(caplog)) == ([], [], [("cannot", "unknown-model")])
    registry.alias("m@1", "prod")
    assert (news(), warnings_of(caplog)) == ([1], [("following", None)])
    registry.tag("m@1", {"a": "b"})
    registry.alias(add(registry, layers(2)).manifest.ref, "other")
    assert news() == []
    registry.remove("m@1", force=True)
    assert (news(), warnings_of(caplog)) == ([], [("cannot", "unknown-model")])
    registry.alias("m@2", "prod")
    assert news() == [2]


def test_the_latest_moves_with_publications_and_removals(registry):
    digest = add(registry, layers(1)).manifest.digest
    latest, pinned = polls(registry, "m"), polls(registry, f"m@blake3:{digest}")
    assert (latest(), pinned()) == ([1], [1])
    add(registry, layers(2))
    add(registry, layers(3))
    assert (latest(), pinned()) == ([3], [])
    registry.remove("m@3")
    assert (latest(), latest()) == ([2], [])
    registry.remove("m", all_versions=True)
    assert (latest(), pinned()) == ([], [])
    add(registry, layers(1))
    assert (latest(), pinned()) == ([4], [4])


@pytest.mark.parametrize(
    ("ref", "code"),
    [
        ("typo", "unknown-model"),
        ("typo@prod", "unknown-model"),
        ("m@2", "unknown-model"),
        ("m@", "invalid-name"),
    ],
)
def test_a_wrong_ref_fails_at_once(registry, ref, code):
    add(registry, layers(1))
    with refused(code):
        next(registry.follow(ref))


@pytest.mark.parametrize("which", ["", "@prod", "@1", "@unset"])
def test_an_idle_poll_is_one_small_request(in_bucket, proxy, which):
    add(in_bucket, layers(1))
    in_bucket.alias("m", "prod")
    news = polls(in_bucket, f"m{which}")
    news()
    proxy.requests.clear()
    assert [news() for _ in range(3)] == [[]] * 3
    assert [(method, "?" in key) for method, key in proxy.requests] == [("GET", False)] * 6


@pytest.mark.parametrize("from_the_start", [True, False])
def test_an_outage_is_logged_once_and_outlasted(in_bucket, proxy, caplog, from_the_start):
    in_bucket.alias(add(in_bucket, layers(1)).manifest.ref, "prod")
    news = polls(in_bucket, "m@prod")
    assert from_the_start or news() == [1]
    in_bucket.alias(add(in_bucket, layers(2)).manifest.ref, "prod")
    proxy.before = lambda method, key: "drop"
    proxy.requests.clear()
    assert (news(), news(), warnings_of(caplog)) == ([], [], [("cannot", "unavailable")])
    assert [method for method, _ in proxy.requests].count("GET") == 4
    proxy.before = lambda method, key: None
    assert (news(), warnings_of(caplog)) == ([2], [("following", None)])


def test_labels_that_are_put_back_from_an_old_copy_move_nobody(registry, caplog):
    registry.alias(add(registry, layers(1)).manifest.ref, "prod")
    old = (labels := registry.path / "models/m/labels.json").read_bytes()
    registry.alias(add(registry, layers(2)).manifest.ref, "prod")
    assert (news := polls(registry, "m@prod"))() == [2]
    labels.write_bytes(old)
    assert (news(), warnings_of(caplog)) == ([], [("cannot", "damaged")])
    registry.reset_labels("m")
    assert news() == [1]


def test_a_registry_of_format_1_is_followed_through_its_first_write(tmp_path):
    registry = ingest.Registry(shutil.copytree(ROOT / "tests/registry/format-1", tmp_path / "old"))
    alias, latest = polls(registry, "Org/net@prod"), polls(registry, "Org/net")
    assert (alias(), latest()) == ([2], [2])
    registry.remove("Org/net@2", force=True)
    registry.alias("Org/net@1", "prod")
    assert (alias(), latest()) == ([1], [1])


def test_the_latest_of_a_mirror_that_has_passed_over_a_version(registry, tmp_path):
    add(registry, layers(1))
    registry.mirror(mirror := ingest.Registry(tmp_path / "mirror"))
    assert (news := polls(mirror, "m"))() == [1]
    add(registry, layers(2))
    add(registry, layers(3))
    flip(chunk_file(registry, "m@2"), 0)
    registry.mirror(mirror, on_step=print)
    assert news() == [3]
