"""A lost version or lost labels mislead no command, and each remedy works as its error words it."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import ingest
from ingest.registry.format.labels import NewLabels
from ingest.tensor_store import folder_store
from tests.support.injection import injected
from tests.support.registries import add, chunk_file, flip, layers, original, refused, save, sources, tree
from tests.support.running import run_cli
from workers.cli import main

NAME = "team/my net"
FOLDER = "models/team%2fmy%20net"


def fill(registry):
    for seed in (1, 2, 3):
        add(registry, layers(seed), NAME)
    registry.alias(f"{NAME}@1", "prod")
    registry.tag(f"{NAME}@2", {"team": "search"})
    return registry


@pytest.fixture
def filled(anywhere):
    return fill(anywhere)


@pytest.fixture
def backup(filled, tmp_path):
    filled.mirror(backup := ingest.Registry(tmp_path / "backup"))
    return backup


def harm(registry, key, how):
    storage = registry.repository.storage
    storage.delete(key) if how == "lost" else storage.put(key, b"")


def statuses(steps):
    return [(step.version, step.status) for step in steps]


def test_nothing_falls_back_from_a_lost_latest_version(filled, tmp_path):
    harm(filled, f"{FOLDER}/3", "lost")
    for command in (
        lambda: filled.open(NAME),
        lambda: filled.open(f"{NAME}@3"),
        lambda: [*filled.list()],
        lambda: [*filled.list("team/*", all_versions=True)],
        lambda: filled.versions(NAME),
        lambda: filled.log(NAME),
        lambda: filled.copy(NAME, tmp_path / "other", aliases="prod"),
        lambda: filled.alias(NAME, "staging"),
        lambda: filled.tag(NAME, {"a": "b"}),
        lambda: filled.rebuild(NAME),
        lambda: filled.remove(NAME),
        lambda: filled.prune(keep=1),
        lambda: add(filled, layers(4), NAME, policy=ingest.Policy(keep_signature=True)),
    ):
        with refused("damaged", "my net@3 .* is missing"):
            command()
    assert [filled.open(f"{NAME}@{which}").version for which in (2, "prod")] == [2, 1]
    with refused("unknown-model"):
        filled.open(f"{NAME}@4")
    assert (add(filled, layers(2), NAME).manifest.version, filled.open(NAME).version) == (4, 4)


def test_a_model_that_is_lost_altogether_is_still_listed(registry):
    shutil.rmtree(fill(registry).path / FOLDER)
    for command in (lambda: registry.open(NAME), lambda: [*registry.list()], lambda: [*registry.list("t*")]):
        with refused("damaged", "my net@3"):
            command()


def test_a_receipt_does_not_take_an_older_version_for_the_latest(registry, tmp_path):
    path = save(layers(1), tmp_path / "m.onnx")
    run_cli(tmp_path, "add", path)
    add(registry, layers(2))
    (registry.path / "models/m/2").unlink()
    assert (run_cli(tmp_path, "add", path).returncode, registry.open("m").version) == (0, 3)


def test_in_format_1_an_alias_tells_of_a_lost_latest_version(tmp_path):
    old = ingest.Registry(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "old"))
    highest = max(old.labels("Org/net").versions())
    for number in range(highest, 4):
        shutil.rmtree(old.path / f"models/%4frg%2fnet/{number}")
    with refused("damaged", f"Org/net@{highest}"):
        old.open("Org/net")


def test_no_write_covers_up_lost_labels(filled, tmp_path):
    harm(filled, f"{FOLDER}/labels.json", "lost")
    for command in (
        lambda: add(filled, layers(4), NAME, labels=NewLabels(("staging",))),
        lambda: filled.alias(NAME, "staging"),
        lambda: filled.tag(NAME, {"a": "b"}),
        lambda: filled.remove(f"{NAME}@2"),
        lambda: filled.prune(keep=1),
        lambda: filled.open(f"{NAME}@prod"),
        lambda: filled.open(NAME).tags,
        lambda: filled.aliases(NAME),
        lambda: filled.log(NAME),
        lambda: [*filled.list(tags={"team": None})],
        lambda: filled.copy(NAME, tmp_path / "other"),
    ):
        with refused("damaged", "aliases and tags .* are missing"):
            command()
    assert (len(sources(filled)), filled.verify().ok) == (3, False)
    assert add(filled, layers(4), NAME).manifest.version == 4


def test_prune_keeps_the_older_versions_of_one_that_was_found_damaged(registry):
    flip(chunk_file(fill(registry), NAME), 9)
    registry.verify()
    with refused("damaged", "my net@3 was found damaged"):
        registry.prune(keep=1)
    add(registry, layers(3), NAME)
    assert registry.prune(keep=1) == [f"{NAME}@2"]


def test_sound_labels_are_not_reset(filled):
    with refused("invalid-option", "neither damaged nor missing"):
        filled.reset_labels(NAME)
    assert filled.aliases(NAME) == {"prod": 1}


@pytest.mark.parametrize("remedy", ["restore", "rm"])
@pytest.mark.parametrize("how", ["lost", "emptied"])
@pytest.mark.parametrize("key", ["1", "3", "labels.json"])
def test_each_remedy_works_as_written_and_leaves_the_mirror_working(filled, backup, key, how, remedy):
    before = sources(filled)
    harm(filled, f"{FOLDER}/{key}", how)
    add(filled, layers(9), "other")
    steps = filled.mirror(backup, on_step=lambda step: None)
    assert [(step.name, step.status) for step in steps] == [("other", "copied"), (NAME, "failed")]
    assert (sources(backup).items() > before.items(), backup.aliases(NAME)) == (True, {"prod": 1})

    [problem] = filled.verify().problems
    [command] = re.findall(f"`({remedy} [^`]+)`", problem.message)
    words = [*shlex.split(command.replace("BACKUP", backup.url)), "--registry", filled.url]
    assert CliRunner().invoke(main, words).exit_code == 0
    if remedy == "restore":
        assert (sources(filled), filled.labels(NAME)) == (sources(backup), backup.labels(NAME))

    add(filled, layers(4), NAME, labels=NewLabels(("prod",)))
    filled.gc()
    filled.mirror(backup)
    assert (filled.verify().ok, backup.verify().ok, filled.mirror(backup)) == (True, True, [])
    assert (sources(backup), backup.labels(NAME)) == (sources(filled), filled.labels(NAME))


def test_the_loss_of_a_registrys_only_version_can_be_accepted(registry, tmp_path):
    add(registry, layers(1))
    registry.mirror(tmp_path / "backup")
    (registry.path / "models/m/1").unlink()
    registry.remove("m@1")
    assert statuses(registry.mirror(tmp_path / "backup")) == [(None, "labelled"), (1, "removed")]


@pytest.mark.parametrize("how", ["lost", "emptied"])
def test_a_damaged_marker_can_be_written_anew(filled, how):
    harm(filled, "registry.json", how)
    with pytest.raises(ingest.IngestError, match="missing or damaged") as raised:
        ingest.Registry(filled.url).open(NAME)
    filled.repository.storage.put("registry.json", raised.value.message.partition("text ")[2].encode())
    assert (raised.value.code, ingest.Registry(filled.url).verify().ok) == ("damaged", True)


def test_restore_heals_tensors_and_says_what_the_backup_lacks(registry, tmp_path):
    fill(registry).mirror(tmp_path / "backup")
    add(registry, layers(4), NAME)
    for number in (2, 4):
        flip(chunk_file(registry, f"{NAME}@{number}"), 9)
    steps = registry.restore(tmp_path / "backup", on_step=lambda step: None)
    assert sorted(statuses(steps)) == [(2, "healed"), (4, "failed")]
    assert [problem.versions for problem in registry.verify().problems] == [[f"{NAME}@4"]]


@pytest.mark.parametrize("way", ["restore", "snapshot"])
def test_old_labels_move_no_alias_back_until_that_is_accepted(filled, backup, way):
    filled.alias(f"{NAME}@2", "prod")
    harm(filled, key := f"{FOLDER}/labels.json", "lost")
    if way == "restore":
        assert statuses(filled.restore(backup, on_step=lambda step: None)) == [
            (None, "labelled"),
            (None, "failed"),
        ]
    else:
        filled.repository.storage.put(key, backup.repository.storage.get(key))
    for command in (
        lambda: filled.open(f"{NAME}@prod"),
        lambda: filled.prune(keep=1),
        lambda: filled.mirror(backup),
    ):
        with refused("damaged", "an old copy"):
            command()
    filled.reset_labels(NAME)
    assert (filled.aliases(NAME), statuses(filled.mirror(backup))) == ({"prod": 1}, [(None, "labelled")])


@pytest.mark.parametrize("remedy", ["restore", "reset_labels"])
def test_labels_that_are_older_than_the_mirrors_leave_it_working(filled, backup, remedy):
    old = filled.repository.storage.get(key := f"{FOLDER}/labels.json")
    filled.alias(f"{NAME}@2", "prod")
    filled.mirror(backup)
    filled.repository.storage.put(key, old)
    filled.restore(backup) if remedy == "restore" else filled.reset_labels(NAME)
    filled.mirror(backup)
    assert filled.aliases(NAME) == backup.aliases(NAME) == {"prod": 2 if remedy == "restore" else 1}


def test_accepted_labels_may_name_a_removed_version(filled, backup):
    filled.alias(f"{NAME}@3", "prod")
    filled.prune(keep=1)
    harm(filled, f"{FOLDER}/labels.json", "lost")
    filled.restore(backup, on_step=lambda step: None)
    filled.reset_labels(NAME)
    for command in (lambda: filled.open(f"{NAME}@prod"), lambda: filled.mirror(backup)):
        with refused("damaged", "move or delete it"):
            command()
    assert backup.open(f"{NAME}@prod").version == 1
    filled.alias(f"{NAME}@3", "prod")
    filled.mirror(backup)
    assert (sources(backup), backup.verify().ok) == (sources(filled), True)


def test_a_tensor_that_is_restored_heals_versions_that_the_backup_lacks(registry, tmp_path):
    add(registry, layers(1))
    registry.mirror(tmp_path / "backup")
    add(registry, layers(1, 2))
    flip(chunk_file(registry, "m"), 9)
    assert (statuses(registry.restore(tmp_path / "backup")), registry.verify().ok) == ([(1, "healed")], True)


@pytest.mark.parametrize("lost", [["models", "journal"], [f"{FOLDER}/3", "journal"]], ids=["all", "latest"])
def test_restore_brings_what_was_lost_together_with_the_journal(filled, backup, lost):
    for entry in [*filled.repository.storage.walk("")]:
        if entry.key.startswith(tuple(lost)):
            filled.repository.storage.delete(entry.key)
    with refused("diverged", "`restore` it"):
        filled.mirror(backup)
    filled.restore(backup)
    assert (sources(filled), filled.aliases(NAME), filled.mirror(backup)) == (
        sources(backup),
        {"prod": 1},
        [],
    )


def test_a_gap_in_a_mirror_is_filled_as_its_error_says(registry, tmp_path):
    flip(path := chunk_file(fill(registry), f"{NAME}@2"), 9)
    registry.mirror(backup := ingest.Registry(tmp_path / "backup"), on_step=lambda step: None)
    with refused("damaged", "this is a mirror, so run `restore --from SOURCE`"):
        backup.gc()
    flip(path, 9)
    backup.restore(registry)
    assert (sources(backup), registry.mirror(backup), backup.verify().ok) == (sources(registry), [], True)


def test_a_fork_is_not_taken_for_the_mirrors_source(registry, tmp_path):
    add(registry, layers(1))
    registry.mirror(backup := ingest.Registry(tmp_path / "backup"))
    backup.mirror(fork := ingest.Registry(tmp_path / "fork"))
    add(registry, layers(2))
    add(fork, layers(3))
    registry.mirror(backup)
    (fork.path / "models/m/2").unlink()
    with refused("diverged"):
        fork.restore(backup)
    fork.remove("m@2")
    with refused("diverged"):
        fork.mirror(backup)
    assert (sources(backup), registry.mirror(backup)) == (sources(registry), [])


def test_a_stray_file_with_a_far_number_is_no_version(registry):
    add(registry, layers(1))
    (registry.path / "models/m/20240101").write_text("notes")
    assert (registry.open("m").version, registry.verify().ok, add(registry, layers(2)).manifest.version) == (
        1,
        True,
        2,
    )


@pytest.mark.parametrize("file", ["manifest.json", "graph.json", "recipe.json"])
def test_a_version_of_format_1_is_restored_in_place(tmp_path, file):
    old = ingest.Registry(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "old"))
    old.mirror(tmp_path / "backup")
    before = sources(old)
    flip(old.path / "models/%4frg%2fnet/1" / file, 100)
    assert statuses(old.restore(tmp_path / "backup")) == [(1, "healed")]
    assert (sources(old), old.verify().ok, old.mirror(tmp_path / "backup")) == (before, True, [])


def test_restore_takes_nothing_from_another_registry(registry, tmp_path):
    other = fill(ingest.Registry(tmp_path / "other"))
    (fill(registry).path / FOLDER / "3").unlink()
    before = tree(registry.path)
    with refused("diverged", "no mirror of"):
        registry.restore(other)
    assert tree(registry.path) == before


@pytest.mark.parametrize("call", ["get", "names"])
@pytest.mark.parametrize("ref", ["m", "m@prod"])
def test_a_ref_that_moves_while_it_is_resolved(registry, ref, call):
    def move_on():
        add(registry, layers(2), labels=NewLabels(("prod",)))
        registry.prune(keep=1)

    add(registry, layers(1), labels=NewLabels(("prod",)))
    reader = injected(registry).before(call, move_on, "models/m/1" if call == "get" else "models/m")
    assert original(reader, ref) == layers(registry.open(ref).version).SerializeToString()


@pytest.mark.parametrize("flags", [[], ["--original"]])
def test_an_export_follows_an_alias_whose_version_is_collected_meanwhile(
    registry, tmp_path, monkeypatch, flags
):
    def move_on():
        add(registry, layers(2), labels=NewLabels(("prod",)))
        registry.prune(keep=1)
        registry.gc()

    add(registry, layers(1), labels=NewLabels(("prod",)))
    real, pending = folder_store.read_file, [move_on]

    def read_file(path):
        while pending:
            pending.pop()()
        return real(path)

    monkeypatch.setattr(folder_store, "read_file", read_file)
    out = str(tmp_path / "m.onnx")
    done = CliRunner().invoke(main, ["export", "m@prod", out, *flags, "--registry", registry.url])
    assert (done.exit_code, done.stdout) == (0, f"exported m@2 to {out}\n")
