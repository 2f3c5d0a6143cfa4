import configparser
import json
import os
import shlex
import signal
import subprocess
from contextlib import contextmanager

import pytest

import ingest
from tests.support.registries import add, layers
from tests.support.running import (
    CLI,
    PATIENCE,
    ROOT,
    add_model,
    custom_model,
    debris,
    environment,
    pids_in,
    rows_of,
    run_cli,
    wait_until,
)
from workers.cli.watch import watch
from workers.config import WatchSettings, load_settings

pytestmark = pytest.mark.slow

PLUGIN = "tests.support.misbehaving_plugin"


@contextmanager
def watching(folder, *flags):
    """The registry lies inside the watched folder."""
    command = [*CLI, "watch", ".", "--settle=0.05", "--json", "--log-level=info", "--plugin", PLUGIN, *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment(), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def held_model(folder):
    """A model whose ingestion waits for `mark.go`."""
    custom_model(folder / "held.onnx", "Misbehave", how="wait", mark=str(mark := folder / "mark"))
    return mark


@pytest.mark.parametrize("twice", [False, True], ids=["once", "twice"])
def test_a_signal_drains_and_a_second_stops(tmp_path, twice):
    mark = held_model(tmp_path)
    with watching(tmp_path) as process:
        wait_until(lambda: pids_in(mark))
        process.terminate()
        assert any("draining" in line for line in process.stderr)
        add_model(tmp_path / "late.onnx")
        process.terminate() if twice else (tmp_path / "mark.go").touch()
        rows = rows_of(process.communicate(timeout=PATIENCE)[0])
    expected = (128 + signal.SIGTERM, []) if twice else (0, [("held", "published")])
    assert (process.returncode, [(row["name"], row["status"]) for row in rows]) == expected
    assert debris(tmp_path / "registry") == []


def test_it_catches_up_after_a_crash(tmp_path):
    add_model(tmp_path / "before.onnx")
    with watching(tmp_path) as process:
        assert json.loads(process.stdout.readline())["status"] == "published"
        mark = held_model(tmp_path)
        wait_until(lambda: pids_in(mark))
        process.kill()
    add_model(tmp_path / "meanwhile.onnx")
    (tmp_path / "bad.onnx").write_text("<html>")
    (tmp_path / "mark.go").touch()
    with watching(tmp_path) as process:
        rows = {row["name"]: row for row in (json.loads(process.stdout.readline()) for _ in range(4))}
        process.terminate()
        assert process.wait(PATIENCE) == 0
    assert [rows[name]["version"] for name in ("before", "held", "meanwhile", "bad")] == [1, 1, 1, None]
    assert (rows["before"]["status"], rows["meanwhile"]["status"]) == ("unchanged", "published")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["none"], 1, "there is no folder none"),
        ([".", "--settle=-1"], 2, "watch.settle"),
        ([".", "--alias=1"], 2, "must start with a letter"),
    ],
)
def test_a_wrong_call(tmp_path, arguments, status, words):
    run = run_cli(tmp_path, "watch", *arguments)
    assert run.returncode == status
    assert words in run.stderr


def test_the_unit_runs_the_example():
    unit = configparser.ConfigParser()
    unit.read(ROOT / "configs/onnx-ingest-watch.service")
    _, name, *arguments = shlex.split(unit["Service"]["ExecStart"])
    given = watch.make_context(name, arguments).params
    settings = load_settings(ROOT / "configs" / given["config"].name, environ={})
    assert (name, settings.watch) == (watch.name, WatchSettings(settle=5))
    assert settings.registry.startswith(f"/var/lib/{unit['Service']['StateDirectory']}/")


def test_what_is_left_out_is_told_while_it_runs(tmp_path):
    add_model(tmp_path / "m/model.onnx")
    (tmp_path / "m/tokenizer\x1b.json").touch()
    with watching(tmp_path) as process:
        assert r"(m/tokenizer\x1b.json)" in next(line for line in process.stderr if "left out" in line)
        process.terminate()
        assert [row["name"] for row in rows_of(process.communicate(timeout=PATIENCE)[0])] == ["m/model"]


def test_what_arrives_is_labelled_and_a_restart_undoes_no_rollback(tmp_path):
    def labels_after_row():
        assert json.loads(process.stdout.readline())["error"] is None
        return registry.aliases("m"), registry.open("m").tags

    registry, flags = ingest.Registry(tmp_path / "registry"), ["--alias", "prod", "--tag", "from=inbox"]
    run_cli(tmp_path, "add", add_model(tmp_path / "m.onnx"))
    with watching(tmp_path, *flags) as process:
        assert labels_after_row() == ({"prod": 1}, {"from": "inbox"})
        add_model(tmp_path / ".next.onnx", 2).rename(tmp_path / "m.onnx")
        assert labels_after_row() == ({"prod": 2}, {"from": "inbox"})
    registry.rollback("m", "prod")
    registry.tag("m", {"from": "elsewhere"})
    add_model(tmp_path / ".next.onnx", 3)
    os.utime(tmp_path / ".next.onnx", (0, 0))
    (tmp_path / "m.onnx").chmod(0o600)
    with watching(tmp_path, *flags, "--alias", "new") as process:
        assert labels_after_row() == ({"new": 2, "prod": 1}, {"from": "elsewhere"})
        (tmp_path / ".next.onnx").rename(tmp_path / "m.onnx")
        assert labels_after_row() == ({"new": 3, "prod": 3}, {"from": "inbox"})


RESTARTS = {
    "moved forward by hand": (lambda registry: [registry.rollback("m", "prod") for _ in range(2)], 2),
    "rolled back and removed": (lambda registry: (registry.rollback("m", "prod"), registry.remove("m@2")), 1),
    "fixed by hand": (lambda registry: registry.alias(add(registry, layers(1)).manifest.ref, "prod"), 3),
}


@pytest.mark.parametrize(("change", "expected"), RESTARTS.values(), ids=RESTARTS)
def test_an_old_file_that_is_published_again_moves_no_alias(tmp_path, change, expected):
    for seed in (1, 2):
        run_cli(tmp_path, "add", add_model(tmp_path / "m.onnx", seed), "--alias", "prod")
    change(registry := ingest.Registry(tmp_path / "registry"))
    with watching(tmp_path, "--alias", "prod", "--dim", "batch=1") as process:
        assert json.loads(process.stdout.readline())["status"] == "published"
    assert registry.aliases("m") == {"prod": expected}


def test_a_version_that_a_killed_watcher_left_without_its_alias_gets_it(tmp_path):
    run_cli(tmp_path, "add", add_model(tmp_path / "m.onnx"), "--alias", "prod")
    os.utime(add_model(tmp_path / ".next.onnx", 2), (0, 0))
    run_cli(tmp_path, "add", (tmp_path / ".next.onnx").rename(tmp_path / "m.onnx"))
    with watching(tmp_path, "--alias", "prod") as process:
        assert json.loads(process.stdout.readline())["status"] == "unchanged"
    assert ingest.Registry(tmp_path / "registry").aliases("m") == {"prod": 2}


@pytest.mark.parametrize(
    ("is_removed", "flags"), [(True, []), (True, ["--dim=batch=1"]), (False, ["--dim=batch=1"])]
)
def test_a_new_mode_does_not_make_a_file_that_was_rolled_back_arrive_again(tmp_path, is_removed, flags):
    for seed in (1, 2):
        run_cli(tmp_path, "add", add_model(tmp_path / "m.onnx", seed), "--alias", "prod")
    (registry := ingest.Registry(tmp_path / "registry")).rollback("m", "prod")
    if is_removed:
        registry.remove("m@2")
    for status in ("published", "unchanged"):
        (tmp_path / "m.onnx").chmod(0o600)
        with watching(tmp_path, "--alias", "prod", *flags) as process:
            assert json.loads(process.stdout.readline())["status"] == status
        assert registry.aliases("m") == {"prod": 1}


def test_a_new_mode_under_a_running_watcher_undoes_no_rollback(tmp_path):
    for seed in (1, 2):
        run_cli(tmp_path, "add", add_model(tmp_path / "m.onnx", seed), "--alias", "prod")
    with watching(tmp_path, "--alias", "prod") as process:
        assert json.loads(process.stdout.readline())["status"] == "unchanged"
        (registry := ingest.Registry(tmp_path / "registry")).rollback("m", "prod")
        registry.remove("m@2")
        (tmp_path / "m.onnx").chmod(0o600)
        assert json.loads(process.stdout.readline())["status"] == "published"
    assert registry.aliases("m") == {"prod": 1}
