"""The log, conditional moves of aliases, and pruning."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import ingest
from ingest.registry.format.manifest import local_user
from tests.support.commands import invoke_cli
from tests.support.injection import injected
from tests.support.registries import add, layers, refused
from tests.support.running import ROOT


def filled(registry, count, name="m"):
    for seed in range(count):
        add(registry, layers(seed), name)


def numbers(registry, name="m"):
    return [manifest.version for manifest in registry.versions(name)]


def set_clock(monkeypatch, module, days):
    class Clock:
        now = staticmethod(lambda _: datetime.now(UTC) + timedelta(days=days))

    monkeypatch.setattr(f"{module}.datetime", Clock)


def test_the_log_tells_who_did_what_and_outlasts_the_model(anywhere):
    registry = anywhere
    began = datetime.now(UTC)
    digest = add(registry, layers(1), actor="ann").manifest.digest
    registry.alias("m", "prod", actor="bob")
    add(registry, layers(2))
    registry.tag("m", {"k": "\x1b[2J"}, actor="cy")
    registry.alias("m", "prod", actor="bob")
    registry.remove("m", all_versions=True, force=True, actor="root")
    log = registry.log("m")
    assert [(entry.actor, entry.action, entry.version, entry.previous) for entry in log] == [
        ("ann", "publish", 1, None),
        ("bob", "alias", 1, None),
        (local_user(), "publish", 2, None),
        ("cy", "tag", 2, None),
        ("bob", "alias", 2, 1),
        ("root", "unalias", 2, None),
        ("root", "remove", 1, None),
        ("root", "remove", 2, None),
    ]
    assert log[0].digest == log[-2].digest == digest
    assert all(began <= entry.time <= datetime.now(UTC) for entry in log)
    shown = invoke_cli("log", "m", "--registry", registry.url).stdout
    assert "moved prod from m@1 to m@2" in shown and "\x1b" not in shown
    with refused("unknown-model"):
        registry.log("other")


def test_a_slow_clock_puts_nothing_before_its_cause(registry, monkeypatch):
    filled(registry, 1)
    for module in ("labels", "history_writer"):
        set_clock(monkeypatch, f"ingest.registry.format.{module}", -1)
    registry.alias("m", "prod")
    registry.remove("m", force=True)
    monkeypatch.undo()  # decoding the log needs the real `datetime`
    assert [entry.action for entry in registry.log("m")] == ["publish", "alias", "unalias", "remove"]


def test_the_log_of_format_1_has_what_is_known(tmp_path):
    registry = ingest.Registry(shutil.copytree(ROOT / "tests/registry/format-1", tmp_path / "old"))
    registry.remove("Org/net@1", force=True, actor="ann")
    log = {(entry.action, entry.version): entry for entry in registry.log("Org/net")}
    assert (log["remove", 3].time, log["publish", 2].actor, log["remove", 1].actor) == (None, None, "ann")
    assert log["publish", 1].time <= log["publish", 2].time


def test_of_deploy_jobs_that_saw_the_same_alias_one_moves_it(anywhere):
    registry = anywhere

    def move(number):
        try:
            return registry.alias(f"m@{number}", "prod", expect=1).version
        except ingest.IngestError as error:
            assert error.code == "alias-moved"
            return None

    filled(registry, 7)
    with refused("alias-moved", "points nowhere"):
        registry.alias("m@2", "prod", expect=1)
    registry.alias("m@1", "prod", expect=0)
    with ThreadPoolExecutor(6) as threads:
        [winner] = filter(None, threads.map(move, range(2, 8)))
    assert registry.aliases("m") == {"prod": winner} and move(winner) == winner
    for flags in (["m@1", "prod", "--expect", "0"], ["m", "prod", "--delete", "--expect", "1"]):
        ran = invoke_cli("alias", *flags, "--registry", registry.url)
        assert (ran.exit_code, f"points at m@{winner}" in ran.stderr) == (1, True)
    registry.unalias("m", "prod", expect=winner)


def test_prune_spares_the_newest_the_aliased_and_the_young(anywhere, monkeypatch):
    registry = anywhere
    with monkeypatch.context() as past:
        set_clock(past, "ingest.job.manifests", -10)
        filled(registry, 3)
        filled(registry, 2, "other")
    filled(registry, 4)
    registry.alias("m@2", "prod")
    registry.remove("m@7")
    ran = invoke_cli("prune", "--keep", 2, "--dry-run", "--json", "--registry", registry.url)
    assert [json.loads(line)["version"] for line in ran.stdout.splitlines()] == [1, 3, 4]
    assert registry.prune("m*", keep=1, older_than=10.5) == []
    assert registry.prune("m*", keep=1, older_than=9.5) == ["m@1", "m@3"]
    assert registry.prune(keep=0) == ["m@4", "m@5", "other@1"]
    assert (numbers(registry), numbers(registry, "other")) == ([2, 6], [2])


def test_prune_spares_a_version_that_has_just_got_an_alias(registry):
    filled(registry, 4)
    racing = injected(registry).before(
        "put_if_unchanged", lambda: registry.alias("m@2", "prod"), "labels.json"
    )
    assert racing.prune(keep=1) == ["m@1", "m@3"]


@pytest.mark.parametrize("file", ["labels.json", "2"])
def test_damage_is_reported_and_nothing_of_that_model_is_pruned(registry, file):
    for name in "mn":
        filled(registry, 2, name)
    (registry.path / "models/m" / file).write_bytes(b"broken")
    ran = invoke_cli("prune", "--keep", 1, "--registry", registry.path)
    assert (ran.exit_code, ran.stdout, "[damaged]" in ran.stderr) == (1, "removed n@1\n", True)
    ran = invoke_cli("log", "m", "--registry", registry.path)
    assert (ran.exit_code, "published m@1" in ran.stdout) == (1, True)


@pytest.mark.parametrize("file", ["3", "labels.json"])
def test_nothing_is_pruned_of_a_model_that_has_lost_a_file(registry, tmp_path, file):
    for seed in range(4):
        add(registry, layers(seed))
    registry.alias("m@1", "prod")
    (registry.path / "models/m" / file).rename(tmp_path / "away")
    with refused("damaged", "missing"):
        registry.prune(keep=2)
    (tmp_path / "away").rename(registry.path / "models/m" / file)
    assert (len(registry.versions("m")), registry.open("m@prod").version) == (4, 1)


def test_prune_takes_no_version_for_a_pattern(registry):
    add(registry, layers(1))
    with refused("invalid-option", "m@1 is one version"):
        registry.prune("m@1", keep=1)


@pytest.mark.parametrize("flags", [[], ["--keep", "-1"], ["--keep", "1", "--older-than", "nan"]])
def test_prune_takes_no_doubtful_rule(registry, flags):
    filled(registry, 2)
    assert invoke_cli("prune", *flags, "--registry", registry.path).exit_code == 2
