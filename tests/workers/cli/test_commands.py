import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import ingest
from tests.support.commands import invoke_cli
from tests.support.running import (
    CLI,
    PATIENCE,
    add_model,
    bias,
    custom_model,
    debris,
    environment,
    has_ended,
    pids_in,
    rows_of,
    run_cli,
    run_program,
    wait_until,
    workers_of,
)

NASTY = "\x1b[31m[bold]x[/red]\x07\u202e"
PLUGIN = ["--plugin", "tests.support.misbehaving_plugin"]


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    add_model(folder / "zoo/a/b.onnx", 1, external=True)
    add_model(folder / "zoo/nasty [red].onnx", 1, input_name=NASTY)
    custom_model(folder / "zoo/custom.onnx", "Unknown")
    (folder / "zoo/empty.onnx").touch()
    return folder, run_cli(folder, "add", "zoo", "--json", "--jobs", "1")


@pytest.fixture
def folder(first_run):
    return first_run[0]


@pytest.fixture
def invoke(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return invoke_cli


def test_add_prints_a_row_per_model_and_a_summary(first_run):
    folder, ran = first_run
    rows = {row["name"]: row for row in rows_of(ran.stdout)}
    digest = ingest.Registry(folder / "registry").open("a/b").manifest.digest
    assert ran.returncode == 1
    assert rows["a/b"] == {
        "source": "zoo/a/b.onnx",
        "name": "a/b",
        "status": "published",
        "version": 1,
        "digest": digest,
        "warnings": [],
        "error": None,
    }
    assert rows["empty"]["error"] == {
        "code": "empty-file",
        "message": "zoo/empty.onnx: the file is empty: copy or download it again",
    }
    assert "3 published, 1 failed" in ran.stderr
    assert "4.1 kB stored, 4.1 kB saved by sharing" in ran.stderr
    assert "1 empty-file: zoo/empty.onnx" in ran.stderr


def test_json_logs_are_all_that_is_on_stderr(folder):
    ran = run_cli(folder, "add", "zoo", ONNX_INGEST_LOG_FORMAT="json")
    *models, summary = rows_of(ran.stderr)
    assert sorted(record["event"] for record in models) == ["failed", *["unchanged"] * 3]
    assert summary["failures"] == {"empty-file": {"count": 1, "examples": ["zoo/empty.onnx"]}}
    assert "unchanged  a/b@1" in ran.stdout


@pytest.mark.parametrize(
    ("arguments", "event"),
    [("verify", "checked 3 versions"), ("list", "3 models of"), ("rm x", "there is no")],
)
def test_other_commands_keep_to_json_logs(folder, arguments, event):
    (record,) = rows_of(run_cli(folder, *arguments.split(), "--log-format", "json").stderr)
    assert record["event"].startswith(event)


def test_flags_reach_the_pipeline(tmp_path):
    add_model(tmp_path / "zoo/m.onnx")
    add_model(tmp_path / "zoo/old.onnx")
    flags = "--prefix org --exclude old* --strict --no-simplify --dim batch=2"
    flags += " --enable freeze-inputs --disable fold"
    ran = run_cli(tmp_path, "add", "zoo", "--registry", "r", "--data-root", "w", "--compress", *flags.split())
    assert (ran.returncode, ran.stdout) == (0, "published  org/m@1\n")
    expected = {"strict": True, "simplify": False, "enable": ["freeze-inputs"], "disable": ["fold"]}
    expected |= {"dims": {"batch": 2}, "data_roots": [str(tmp_path / "w")]}
    assert (
        ingest.Registry(tmp_path / "r").open("org/m").manifest.provenance.options.items() >= expected.items()
    )


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("add", 2, "Missing argument"),
        ("add a b --name n", 2, "--name takes one SOURCE"),
        ("add zoo --name a@b", 2, "invalid-name"),
        ("add zoo --prefix a@b", 2, "invalid-name"),
        ("add zoo --jobs 0", 2, "--jobs"),
        ("add zoo --dim batch", 2, "NAME=SIZE"),
        ("add zoo --enable nothing", 2, "there is no pass 'nothing'"),
        ("add zoo --plugin nothing", 2, "cannot import the plugin"),
        ("add zoo --config nothing.toml", 2, "nothing.toml"),
        ("add zoo --registry zoo", 1, "not-a-registry"),
        ("add nothing.onnx", 1, "not-found"),
        ("list --registry nothing", 1, "not-a-registry"),
        ("list --operator Nothing", 0, "no model matches"),
        ("show a/b@2", 1, "there is no version a/b@2: the latest version is a/b@1 [unknown-model]"),
        ("show a/b@latest", 1, "there is no alias a/b@latest"),
        ("show a@1", 1, "there is no model a@1 in"),
        ("export a/b -", 2, "standard output"),
        ("export a/b zoo/empty.onnx/out.onnx", 1, "unwritable"),
        ("nothing", 2, "No such command"),
    ],
)
def test_a_mistake_gets_a_status_and_a_message(invoke, monkeypatch, arguments, status, words):
    monkeypatch.setattr(sys, "path", sys.path[:])
    ran = invoke(*arguments.split())
    assert (ran.exit_code, ran.stdout) == (status, "")
    assert words in ran.stderr and "Traceback" not in ran.stderr


def test_list(invoke):
    rows = rows_of(invoke("list", "--json").stdout)
    assert [(row["name"], row["version"]) for row in rows] == [("a/b", 1), ("custom", 1), ("nasty [red]", 1)]
    header, line = invoke("list", "a/*", "--operator", "Add").stdout.splitlines()
    assert header.startswith("NAME") and line.startswith("a/b") and line.endswith(rows[0]["digest"][:12])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["a/b@1"], ["x  float32[batch, 1024]", "Add  1", "bias  float32[1, 1, 1024]  4.1 kB", "1 resolved"]),
        (["custom"], ["opaque  test.Unknown"]),
        (["a/b", "--graph"], ["= Add(%x, %bias)"]),
        (["a/b", "--json"], ['"operators": {"Add": 1}']),
        (["a/b", "--graph", "--json"], ['"stored": "']),
    ],
)
def test_show(invoke, arguments, expected):
    shown = " ".join(invoke("show", *arguments).stdout.split())
    assert [words for words in expected if " ".join(words.split()) not in shown] == []


@pytest.mark.parametrize("flags", [[], ["--graph"], ["--json"], ["--graph", "--json"]])
def test_a_model_cannot_drive_the_terminal(invoke, flags):
    shown = invoke("show", "nasty [red]", *flags).stdout
    assert "[bold]x[/red]" in shown
    assert shown.replace("\n", "").isprintable()


def test_export(invoke, folder, tmp_path):
    assert invoke("export", "a/b", tmp_path / "out.onnx").exit_code == 0
    x = np.ones((2, 1024), np.float32)
    [y] = ReferenceEvaluator(onnx.load(tmp_path / "out.onnx")).run(None, {"x": x})
    np.testing.assert_array_equal(y, x + bias(1))
    invoke("export", "a/b", tmp_path / "b.onnx", "--original")
    for name in ("b.onnx", "b.onnx.data"):
        assert (tmp_path / name).read_bytes() == (folder / "zoo/a" / name).read_bytes()


def test_the_opset_of_an_export_is_a_flag_and_a_setting(invoke, tmp_path, monkeypatch):
    def opset_after(*flags):
        assert invoke("export", "a/b", tmp_path / "out.onnx", *flags).exit_code == 0
        return onnx.load(tmp_path / "out.onnx").opset_import[0].version

    monkeypatch.setenv("ONNX_INGEST_EXPORT_OPSET", "13")
    flags = [(), ("--opset", "11"), ("--opset", "source"), ("--original",)]
    assert [opset_after(*given) for given in flags] == [13, 11, 21, 21]
    for wrong in (("--opset", "10"), ("--opset", "13", "--original")):
        assert invoke("export", "a/b", tmp_path / "out.onnx", *wrong).exit_code == 2
    monkeypatch.setenv("ONNX_INGEST_EXPORT_OPSET", "newest")
    assert "ONNX_INGEST_EXPORT_OPSET: bad value for `export_opset`" in invoke("list").stderr


@pytest.mark.parametrize("arguments", ["--help", "show a/b", "list"])
def test_reading_loads_nothing_heavy(folder, arguments):
    ran = run_program([sys.executable, "-X", "importtime", *CLI[1:], *arguments.split()], folder)
    loaded = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert ran.returncode == 0 and "click" in loaded
    assert not loaded & {"numpy", "onnx", "zarr", "structlog", "anyio", "rich.console"}


def test_a_traceback_is_shown_only_on_request(tmp_path):
    custom_model(tmp_path / "m.onnx", "Misbehave", how="raise_error")
    plain = run_cli(tmp_path, "add", "m.onnx", *PLUGIN)
    assert plain.returncode == 1 and "[internal]" in plain.stderr and "Traceback" not in plain.stderr
    assert "in raise_error" in run_cli(tmp_path, "add", "m.onnx", *PLUGIN, "--log-level", "debug").stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_an_interrupted_run_stops_cleanly_and_resumes(tmp_path, number):
    add_model(tmp_path / "zoo/done.onnx")
    custom_model(tmp_path / "zoo/slow.onnx", "Misbehave", how="wait", mark=str(mark := tmp_path / "mark"))
    arguments = ["add", "zoo", "--json", *PLUGIN]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(CLI + arguments, cwd=tmp_path, env=environment(), process_group=0, **pipes) as run:
        try:
            assert '"done"' in run.stdout.readline()
            wait_until(lambda: pids_in(mark))
            workers = workers_of(run.pid)
            os.killpg(run.pid, number)
            errors = run.communicate(timeout=PATIENCE)[1]
        finally:
            run.kill()
    assert run.returncode == 128 + number
    assert "1 published" in errors and "Traceback" not in errors
    assert all(map(has_ended, workers)) and debris(tmp_path / "registry") == []
    (tmp_path / "mark.go").touch()
    again = run_cli(tmp_path, *arguments)
    assert {row["name"]: row["status"] for row in rows_of(again.stdout)} == {
        "done": "unchanged",
        "slow": "published",
    }


def test_a_terminal_gets_bars_and_a_pipe_gets_only_rows(tmp_path):
    custom_model(tmp_path / "[b]m.onnx", "Misbehave", how="wait", mark=str(tmp_path / "mark"))
    screen, terminal = pty.openpty()
    command = [*CLI, "add", "[b]m.onnx", "--json", *PLUGIN]
    variables = environment(TERM="xterm", COLUMNS="100", TTY_COMPATIBLE="1", TTY_INTERACTIVE="1")
    with subprocess.Popen(
        command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, stderr=terminal
    ) as run:
        os.close(terminal)
        drawn = b""
        with suppress(OSError):  # how Linux ends a terminal's output
            while part := os.read(screen, 4096):
                drawn += part
                if b"[b]m: conversion" in drawn or len(drawn) > 500_000:
                    (tmp_path / "mark.go").touch()
        os.close(screen)
        assert [row["status"] for row in rows_of(run.stdout.read())] == ["published"]
    assert b"[b]m: conversion" in drawn and b"0/1 models" in drawn and b"1/1 models" in drawn
