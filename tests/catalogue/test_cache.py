"""The catalogue is never stale and never needed, and it saves requests."""

import random
import shutil
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import ingest
from ingest.registry.commit import Draft, commit
from ingest.storage.folder import Folder
from tests.support.registries import add, flip, layers, refused
from tests.support.running import ROOT
from tests.support.tuning import add_all, nightly


@pytest.fixture(autouse=True)
def settled(monkeypatch):
    """A listing of a folder waits until its files are old enough to be cached."""
    tagged = Folder.tagged

    def waiting(self, folder):
        while not all(each.is_settled for each in tagged(self, folder)):
            time.sleep(0.005)
        return tagged(self, folder)

    monkeypatch.setattr(Folder, "tagged", waiting)


def answers(url, **arguments):
    """Of a new `Registry`, as a command would give them."""
    registry, errors = ingest.Registry(url, **arguments), []
    rows = [registry.rows(all_versions=every, on_error=errors.append) for every in (False, True)]
    return rows, [*registry.list(on_error=errors.append)], [error.message for error in errors]


def uncached(url, tmp_path):
    shutil.rmtree(tmp_path / "other", ignore_errors=True)
    return answers(url, cache_dir=tmp_path / "other")


def test_every_change_shows_in_the_next_call(anywhere, tmp_path):
    first, second, third = nightly(3, side=300)
    storage, seen = anywhere.repository.storage, []
    for change in (
        lambda: add_all(anywhere, [first, second]),
        lambda: add(anywhere, second, "模型" * 20),
        lambda: anywhere.alias("m@1", "prod"),
        lambda: anywhere.alias("m@2", "prod"),
        lambda: anywhere.tag("m", {"k": "a"}),
        lambda: anywhere.tag("m", {"k": "b"}),
        lambda: anywhere.remove("模型" * 20),
        lambda: add(anywhere, third),
        lambda: anywhere.unalias("m", "prod"),
        lambda: anywhere.compact(),
        lambda: anywhere.remove("m@3"),
        lambda: anywhere.compact(),
        lambda: storage.put("models/m/1", b"harmed"),
        lambda: storage.delete("models/m/labels.json"),
        lambda: storage.delete("models/m/2"),
    ):
        change()
        seen.append(answers(anywhere.url))
        assert seen[-1] == answers(anywhere.url) == uncached(anywhere.url, tmp_path)
        assert seen[-1] not in seen[-2:-1]


def test_a_registry_that_is_made_anew_in_its_place_is_another(registry):
    for seed in (1, 2):
        shutil.rmtree(registry.path, ignore_errors=True)
        manifest = add(ingest.Registry(registry.path), layers(seed)).manifest
        assert [*registry.list()] == [manifest]


def test_labels_that_are_put_back_from_an_old_copy_are_damaged(registry):
    add(registry, layers(1))
    registry.tag("m", {"k": "a"})
    old = (file := registry.path / "models/m/labels.json").read_bytes()
    registry.tag("m", {"k": "b"})
    registry.rows()
    file.write_bytes(old)
    errors = []
    assert registry.rows(columns="name,tags", on_error=errors.append) == [{"name": "m", "tags": None}]
    assert ["an old copy" in error.message for error in errors] == [True]


def test_an_emptied_version_of_format_1_is_not_overlooked(tmp_path):
    old = ingest.Registry(shutil.copytree(ROOT / "tests/registry/format-1", tmp_path / "old"))
    for file in (old.path / old.repository.history("long" * 40).key(1)).iterdir():
        file.unlink()
    for use in (old.rows, old.gc):
        with refused("damaged"):
            use()


def test_a_broken_link_is_not_overlooked_where_the_journal_is_lost(registry):
    add_all(registry, [layers(1), layers(2)])
    shutil.rmtree(registry.path / "journal")
    (latest := registry.path / "models/m/2").unlink()
    latest.symlink_to("unmounted")
    for use in (registry.rows, registry.gc):
        with refused("damaged", "m@2"):
            use()


def test_no_harm_to_the_file_changes_an_answer(registry, tmp_path):
    for seed in range(12):
        registry.tag(add(registry, layers(seed), f"m{seed % 8}").manifest.ref, {"seed": str(seed)})
    expected, rng = answers(registry.url), random.Random(0)
    [file] = (tmp_path / "cache/catalogues").iterdir()
    sound = file.read_bytes()
    places = [place for place, byte in enumerate(sound) if byte]

    def foreign():
        file.unlink()
        with closing(sqlite3.connect(file)) as database:
            database.execute("CREATE TABLE known (other)")

    harms = [
        file.unlink,
        foreign,
        lambda: file.write_bytes(sound[:5000]),
        lambda: file.write_text("text" * 999),
    ]
    for harm in harms + [lambda: [flip(file, place) for place in rng.sample(places, 20)]] * 40:
        file.write_bytes(sound)
        harm()
        assert answers(registry.url) == expected
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert answers(registry.url) == expected


def test_a_damaged_file_is_built_again(registry, tmp_path, monkeypatch):
    add(registry, layers(1))
    registry.rows()
    next((tmp_path / "cache/catalogues").iterdir()).write_text("text" * 999)
    registry.rows()
    read, get = [], Folder.get
    monkeypatch.setattr(Folder, "get", lambda self, key, *part: read.append(key) or get(self, key, *part))
    assert (len(registry.rows()), read) == (1, ["registry.json"])


def test_readers_and_a_writer_share_the_file(registry):
    def write():
        for seed in range(1, 20):
            add(registry, layers(seed))
            published.append(seed + 1)

    def read(_):
        while not writing.done():
            least = published[-1]
            assert ingest.Registry(registry.path).rows()[0]["version"] >= least

    published = [add(registry, layers(0)).manifest.version]
    with ThreadPoolExecutor(4) as pool:
        writing = pool.submit(write)
        [*pool.map(read, range(3)), writing.result()]


def publish_copies(registry, names, at_once):
    """Versions that differ only in their digests, which is far quicker than adding each."""
    content = registry.repository.history("m").read(1)
    with registry.repository.lease() as lease:
        drafts = [
            Draft(content=content.changed(name=name, digest=f"{number:064x}"), lease=lease.id)
            for number, name in enumerate(names)
        ]
        for start in range(0, len(drafts), at_once):
            commit(registry.repository, drafts[start : start + at_once])


def requests_of(proxy, call):
    proxy.requests.clear()
    call()
    return len(proxy.requests)


def test_a_bucket_is_asked_only_for_what_is_new(in_bucket, proxy, tmp_path):
    add(in_bucket, layers(*range(5)))
    publish_copies(in_bucket, [f"n{number}" for number in range(59)], at_once=3)
    in_bucket.alias("n1", "prod")
    assert requests_of(proxy, lambda: ingest.Registry(in_bucket.url, cache_dir=tmp_path).rows("n1")) <= 15
    assert 60 <= requests_of(proxy, lambda: ingest.Registry(in_bucket.url).rows()) <= 1.4 * 60
    assert requests_of(proxy, lambda: ingest.Registry(in_bucket.url).rows()) == 3
    assert requests_of(proxy, lambda: [*ingest.Registry(in_bucket.url).list()]) == 3


def test_one_row_takes_no_request_for_each_version(in_bucket, proxy):
    add(in_bucket, layers(1))
    publish_copies(in_bucket, ["m"] * 30, at_once=1)
    assert requests_of(proxy, lambda: ingest.Registry(in_bucket.url).rows("m")) <= 8


@pytest.mark.parametrize("command", ["gc", "verify", "usage"])
def test_the_versions_of_one_model_are_read_side_by_side(in_bucket, proxy, command):
    def meet(method, key):
        """Each read of a version is answered only once that of another has arrived."""
        if method == "GET" and key.rpartition("/models/m/")[2].isdigit():
            pairs.wait(20)

    add(in_bucket, layers(1))
    publish_copies(in_bucket, ["m"] * 3, at_once=1)
    pairs, proxy.before = threading.Barrier(2), meet
    getattr(in_bucket, command)()
    assert not pairs.broken
