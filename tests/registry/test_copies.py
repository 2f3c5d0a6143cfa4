"""`copy` and `mirror`."""

import itertools
import operator
import shutil
import signal
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ingest
from tests.support import faults
from tests.support.buckets import new_url
from tests.support.injection import failing, injected
from tests.support.registries import add, chunk_file, flip, layers, original, refused, square, tree
from tests.support.running import PATIENCE, rows_of, run_cli

SIDE = 300
WEIGHT_BYTES = 4 * SIDE * SIDE


any_kinds = pytest.mark.parametrize(
    ("source", "target"),
    [("folder", "folder"), ("folder", "bucket"), ("bucket", "folder"), ("bucket", "bucket")],
    indirect=True,
)


def registry_for(request, folder):
    if getattr(request, "param", "folder") == "folder":
        return ingest.Registry(folder)
    request.getfixturevalue("proxy")
    return ingest.Registry(new_url())


@pytest.fixture
def source(request, tmp_path):
    registry = registry_for(request, tmp_path / "source")
    for seed in (2, 3, 4):
        add(registry, layers(1, seed, side=SIDE))
    add(registry, layers(*range(20)), "small/ones")
    registry.alias("m@2", "prod")
    registry.tag("m@2", {"commit": "abc"})
    return registry


@pytest.fixture
def target(request, tmp_path):
    return registry_for(request, tmp_path / "target")


def state(registry):
    manifests = [*registry.list(all_versions=True)]
    return manifests, {manifest.name: registry.labels(manifest.name) for manifest in manifests}


def steps_of(steps):
    return [(step.name, step.version, step.status) for step in steps]


@any_kinds
def test_a_copy_has_the_digest_and_the_tags_and_moves_only_what_is_missing(source, target):
    source.copy("m@1", target, name="live")
    outcome = source.copy("m@prod", target.url, name="live", aliases="stable")
    assert (outcome.status, outcome.new_bytes // WEIGHT_BYTES) == ("published", 1)
    copy = target.open("live@stable")
    assert (copy.version, copy.tags, copy.aliases) == (2, {"commit": "abc"}, ["stable"])
    assert copy.manifest.digest == source.open("m@2").manifest.digest
    assert original(target, "live") == layers(1, 3, side=SIDE).SerializeToString()
    again = source.copy("m@2", target, name="live")
    assert (again.status, again.new_bytes, target.verify().ok) == ("unchanged", 0, True)
    assert add(target, layers(1, 3, side=SIDE), "live").status == "unchanged"


def test_a_damaged_version_is_not_copied_and_a_damaged_copy_is_healed(source, target):
    source.copy("m@1", target)
    flip(chunk_file(source, "m@2", 1), 9)
    with refused("damaged"):
        source.copy("m@2", target)
    flip(chunk_file(target, "m"), 9)
    assert (source.copy("m@1", target).status, target.verify().ok) == ("unchanged", True)


@pytest.mark.parametrize("command", ["copy", "mirror"])
def test_a_version_that_is_collected_meanwhile_leaves_nothing_broken(source, target, command):
    target.create()
    target = injected(target).before("take", lambda: (source.remove("m@1"), source.gc()))
    if command == "copy":
        with refused("unknown-model", "removed"):
            source.copy("m@1", target)
    else:
        source.mirror(target)
        assert state(target) == state(source)
    assert target.verify().ok


@any_kinds
def test_a_mirror_follows_numbers_labels_and_removals(source, target):
    source.remove("m@1")
    assert steps_of(source.mirror(target)) == [
        ("m", 2, "copied"),
        ("m", 3, "copied"),
        ("m", None, "labelled"),
        ("small/ones", 1, "copied"),
    ]
    assert source.mirror(target) == []
    add(source, layers(1, 5, side=SIDE))
    source.alias("m@4", "prod")
    source.remove("m@2")
    source.remove("small/ones")
    steps = source.mirror(target)
    assert sum(step.new_bytes for step in steps) // WEIGHT_BYTES == 1
    assert (state(target), target.verify().ok) == (state(source), True)
    assert add(target, layers(6), "small/ones").manifest.version == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda source, target: add(target, layers(7)),
        lambda source, target: (add(target, layers(7)), add(source, layers(8))),
        lambda source, target: (add(target, layers(7)), add(source, layers(8)), source.remove("m")),
        lambda source, target: add(target, layers(7), "own"),
        lambda source, target: target.remove("m@1"),
        lambda source, target: target.alias("m@1", "prod"),
        lambda source, target: [shutil.rmtree(source.path / key) for key in ("models/m", "journal")],
    ],
    ids=[
        "ahead",
        "other",
        "other, removed",
        "model",
        "removal",
        "alias",
        "lost without a trace",
    ],
)
def test_a_diverged_target_is_left_alone(source, target, change):
    source.mirror(target)
    add(source, layers(9), "a-first")
    change(source, target)
    before = tree(target.path)
    with refused("diverged"):
        source.mirror(target)
    assert tree(target.path) == before


def test_a_folder_that_is_no_registry_is_left_alone(source, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/notes").write_text("mine")
    with refused("not-a-registry"):
        source.mirror(tmp_path / "home")
    assert tree(tmp_path / "home") == {"notes": b"mine"}


def test_damage_does_not_spread_and_does_not_stop_the_rest(source, target):
    flip(damaged := chunk_file(source, "m@2", 1), 9)
    with refused("damaged", "m@2"):
        source.mirror(target)
    gaps = []
    copied = [each.ref for each in target.list(all_versions=True, on_error=gaps.append)]
    assert (copied, target.aliases("m")) == (["m@1", "m@3", "small/ones@1"], {})
    assert ["m@2 (models/m/2) is missing" in gap.message for gap in gaps] == [True]
    flip(damaged, 9)
    source.mirror(target)
    for file in ("3", "labels.json"):
        flip(source.path / "models/m" / file, 30)
    assert [step.status for step in source.mirror(target, on_step=lambda step: None)] == ["failed"] * 2
    assert (target.verify().ok, target.aliases("m")) == (True, {"prod": 2})


@pytest.mark.parametrize(
    ("key", "lost"), [("m/1", [1]), ("m/2", [2]), ("m/labels.json", [None]), ("m", [1, 2, 3, None])]
)
def test_a_mirror_says_what_its_source_has_lost(source, target, tmp_path, key, lost):
    (source.path / "models" / key).rename(tmp_path / "away")
    for _ in range(2):
        steps = source.mirror(target, on_step=lambda step: None)
        assert [step.version for step in steps if step.error and "missing" in step.error.message] == lost
        assert sum(step.status == "failed" for step in steps) == len(lost)
    (tmp_path / "away").rename(source.path / "models" / key)
    source.mirror(target)
    assert (state(target), target.verify().ok) == (state(source), True)


def test_a_registry_is_no_mirror_of_itself(source, tmp_path):
    (tmp_path / "link").symlink_to(source.path)
    with refused("invalid-option", "itself"):
        source.mirror(tmp_path / "link")


def test_a_mirror_heals_its_target(source, target):
    source.mirror(target)
    flip(chunk_file(target, "m@1", 1), 9)
    shutil.rmtree(chunk_file(target, "m@2", 1).parent)
    chunk_file(target, "m@3", 1).unlink()
    chunk_file(target, "m@1", 0).unlink()
    for file in ("3", "labels.json"):
        flip(target.path / "models/m" / file, 30)
    assert not target.verify().ok
    source.mirror(target)
    assert (state(target), target.verify().ok) == (state(source), True)


@pytest.mark.slow
def test_a_mirror_that_is_killed_at_any_step_is_sound_and_goes_on(source, target, tmp_path):
    source.mirror(target)
    add(source, layers(1, 5, side=SIDE))
    source.alias("m@4", "prod")
    source.remove("m@2")
    promoted = set()
    for step in itertools.count():
        copy = ingest.Registry(shutil.copytree(target.path, tmp_path / str(step)))
        arguments = step, faults.kill, source.path, operator.methodcaller("mirror", copy.url)
        (process := faults.processes.Process(target=faults.fail_at, args=arguments)).start()
        process.join(PATIENCE)
        assert copy.verify().ok, step
        promoted.add(copy.open("m@prod").version)
        source.mirror(copy)
        assert state(copy) == state(source), step
        if process.exitcode == faults.FINISHED:
            break
        assert process.exitcode == -signal.SIGKILL
    assert promoted == {2, 4}


@pytest.mark.parametrize(("source", "target"), [("bucket", "bucket")], indirect=True)
def test_a_mirror_gets_through_an_unreliable_network(source, target, proxy):
    source.remove("m@1")
    proxy.be_unreliable(0.05)
    source.mirror(target)
    assert (state(target), target.verify().ok) == (state(source), True)


def test_mirrors_run_beside_writers_collectors_and_each_other(source, target):
    done, errors = threading.Event(), []

    def repeat(work):
        try:
            while not done.is_set():
                work()
        except Exception as error:
            errors.append(error)

    target.create()
    chores = [source.gc, target.gc, *[lambda: ingest.Registry(source.url).mirror(target.url)] * 2]
    threads = [threading.Thread(target=repeat, args=(chore,)) for chore in chores]
    for thread in threads:
        thread.start()
    try:
        for seed in range(10, 25):
            number = add(source, layers(seed % 3, seed, side=100)).manifest.version
            source.alias(f"m@{number}", "prod")
            source.remove(f"m@{number - 1}")
    finally:
        done.set()
        for thread in threads:
            thread.join()
    source.mirror(target)
    assert (errors, state(target), target.verify().ok) == ([], state(source), True)


def test_format_1_is_copied_and_mirrored_untouched(tmp_path, target):
    old = ingest.Registry(shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "old"))
    before = tree(old.path)
    old.mirror(target)
    assert (state(target), target.verify().ok, old.mirror(target)) == (state(old), True, [])
    for manifest in state(old)[0]:
        assert old.copy(manifest.ref, target, name="promoted").manifest.digest == manifest.digest
        assert target.open("promoted").graph_json() == old.open(manifest.ref).graph_json()
        assert old.copy(manifest.ref, target, name="promoted").status == "unchanged"
    assert (tree(old.path), target.verify().ok) == (before, True)


def test_the_commands(source, tmp_path):
    def cli(*words):
        return run_cli(tmp_path, *words, "--registry", source.url)

    run = cli("copy", "m@prod", "absent", "--to", "live", "--alias", "prod", "--json")
    rows = [(row["source"], row["status"], row["version"]) for row in rows_of(run.stdout)]
    assert (run.returncode, rows) == (1, [("m@prod", "published", 1), ("absent", "failed", None)])
    weight = ingest.Registry(tmp_path / "live").open("m@prod").tensors["w1"]
    np.testing.assert_array_equal(weight.numpy(), square(3, SIDE))
    run = cli("mirror", "--to", "live")
    assert (run.returncode, "[diverged]" in run.stderr) == (1, True)
    run = cli("mirror", "--to", "backup", "--json")
    assert (run.returncode, len(rows_of(run.stdout))) == (0, 5)
    assert [cli("mirror", "--to", to).returncode for to in ("ftp://host/r", "http://127.0.0.1:1")] == [2, 2]


def test_a_copy_that_cannot_be_labelled_says_that_it_is_stored(source, target):
    target = injected(target).before("put_if_unchanged", failing("access-denied", "no labels"), "labels.json")
    with pytest.raises(ingest.IngestError, match="m@1 is stored, but not labelled: no labels"):
        source.copy("m@prod", target)
    assert target.open("m").version == 1


@pytest.mark.parametrize("harmed", ["source's tensor", "source's version", "both tensors"])
def test_a_mirror_removes_nothing_until_the_rest_of_the_model_is_whole(source, target, harmed):
    source.alias("m@3", "prod")
    source.mirror(target)
    add(source, layers(1, 5, side=SIDE))
    if harmed == "both tensors":
        source.mirror(target)
        flip(chunk_file(target, "m@4", 1), 9)
    source.unalias("m", "prod")
    source.prune("m", keep=1)
    flip(path := source.path / "models/m/4" if "version" in harmed else chunk_file(source, "m@4", 1), 30)
    assert steps_of(source.mirror(target, on_step=lambda step: None)) == [("m", 4, "failed")]
    assert original(target, "m@prod") == layers(1, 4, side=SIDE).SerializeToString()
    flip(path, 30)
    source.mirror(target)
    assert (state(target), target.verify().ok) == (state(source), True)


@pytest.mark.parametrize(("source", "target"), [("folder", "folder"), ("folder", "bucket")], indirect=True)
@pytest.mark.parametrize("key", ["tensor", "models/m/3"])
def test_a_mirror_heals_what_stays_before_it_removes(source, target, key):
    source.mirror(target)
    storage = target.repository.storage
    if key == "tensor":
        key = str(chunk_file(source, "m@3", 1).relative_to(source.path))
    storage.put(key, storage.get(key)[:-9] + bytes(9))
    source.remove("m@1")
    assert steps_of(source.mirror(target)) == [
        ("m", 3, "healed"),
        ("m", None, "labelled"),
        ("m", 1, "removed"),
    ]
    assert target.verify().ok


@pytest.mark.parametrize("has_lineage", [True, False])
@pytest.mark.parametrize("is_damaged", [True, False], ids=["damaged", "the same file"])
def test_a_foreign_source_removes_nothing(registry, target, tmp_path, is_damaged, has_lineage):
    add(registry, layers(1))
    registry.mirror(target)
    add(foreign := ingest.Registry(tmp_path / "foreign"), layers(2 if is_damaged else 1))
    if is_damaged:
        flip(foreign.path / "models/m/1", 30)
    foreign.remove("m@1")
    for each in () if has_lineage else (registry, target, foreign):
        (each.path / "lineage").unlink()
    before = tree(target.path)
    with refused("diverged", "do not come from"):
        foreign.mirror(target)
    assert (tree(target.path), registry.mirror(target)) == (before, [])


def test_a_restored_registry_goes_on_with_its_backup(source, target, tmp_path):
    source.mirror(target)
    target.mirror(restored := ingest.Registry(tmp_path / "restored"))
    add(restored, layers(7))
    assert steps_of(restored.mirror(target)) == [("m", 4, "copied")]


def test_a_mirror_sees_the_version_that_a_removal_made_way_for(registry, target):
    def move_on():
        add(registry, layers(2))
        registry.prune(keep=1)

    add(registry, layers(1))
    registry.mirror(target)
    registry.alias("m@1", "prod")
    registry.unalias("m", "prod")
    reader = injected(registry)
    arm = partial(reader.before, "get", move_on, "models/m/1")  # between the listing and the heads
    reader.mirror(injected(target).before("get_tagged", arm, "labels.json"))
    assert (len(state(registry)[0]), state(target)) == (1, state(registry))
