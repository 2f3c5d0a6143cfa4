import shutil
from pathlib import Path

import onnx
import pytest

import ingest
from ingest.errors import Code
from ingest.storage.outputs import write_folder
from tests.support import zoo
from tests.support.bundles import SIDE_FILES, assert_runs, contents, make_bundle
from tests.support.commands import invoke_cli
from tests.support.running import add_model, rows_of, run_cli

PARTS = ["encoder.onnx", "onnx/decoder.onnx", "onnx/twin.onnx"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """`m@2` has another tokenizer and encoder than `m@1`, and lacks a file."""
    root = tmp_path_factory.mktemp("bundles")
    second = shutil.copytree(make_bundle(root / "first"), root / "second")
    (second / "tokenizer.json").write_text("{}")
    (second / "empty").unlink()
    add_model(second / "encoder.onnx", 7)
    for folder in ("first", "second"):
        assert run_cli(root, "add", folder, "--bundle", "--name", "m").returncode == 0
    return root


@pytest.fixture
def run(made, tmp_path, monkeypatch):
    shutil.copytree(made / "registry", tmp_path / "registry")
    monkeypatch.chdir(tmp_path)

    def invoke(line, status=0):
        ran = invoke_cli(*line.split())
        assert ran.exit_code == status, ran.output
        return rows_of(ran.stdout) if "--json" in line else ran.output

    return invoke


def test_both_exports_are_the_same_folder(run, made, tmp_path):
    run("export m@1 deep/original/ --original")
    assert contents(tmp_path / "deep/original") == (source := contents(made / "first"))
    run("export m@1 out")
    assert (exported := contents(tmp_path / "out")).keys() == source.keys()
    assert SIDE_FILES.items() <= exported.items()
    assert len(exported["onnx/decoder.onnx.data"]) == len(source["onnx/decoder.onnx.data"])
    assert_runs(tmp_path / "out")
    run("export m@1 single --single-file")
    assert sorted(contents(tmp_path / "single")) == sorted([*PARTS, *SIDE_FILES])
    assert_runs(tmp_path / "single")


def test_an_export_has_the_chosen_opset_in_every_part(run, tmp_path):
    ingest.Registry("registry").open("m@1").export("old", opset=13)
    assert {onnx.load(f"old/{part}").opset_import[0].version for part in PARTS} == {13}
    assert_runs(tmp_path / "old")


@pytest.mark.parametrize("flag", ["", "--original"])
def test_an_export_takes_only_a_new_or_empty_folder(run, tmp_path, monkeypatch, flag):
    for folder in ("used", "empty", "here"):
        (tmp_path / folder).mkdir()
    (tmp_path / "used/tokenizer.json").write_text("mine")
    for out in ("used", "used/tokenizer.json"):
        assert "[name-conflict]" in run(f"export m@1 {out} {flag}", 1)
    assert contents(tmp_path / "used") == {"tokenizer.json": b"mine"}
    run(f"export m@1 empty {flag}")
    monkeypatch.chdir(tmp_path / "here")
    run(f"export m@1 . --registry ../registry {flag}")
    assert contents(Path()) == contents(tmp_path / "empty") != {}


def test_a_folder_that_fails_midway_does_not_appear(tmp_path):
    def damaged():
        yield b"some"
        raise ingest.IngestError(ingest.Code.DAMAGED, "damaged")

    for last in ({"b": damaged()}, {"../b": [b""]}, {f"{tmp_path}/b": [b""]}, {"a/b": [b""]}):
        with pytest.raises(ingest.IngestError):
            write_folder(tmp_path / "out", {"a": [b"a"], **last})
        assert list(tmp_path.iterdir()) == []


def test_one_part_is_exported_as_a_lone_model(run, made, tmp_path):
    run("export m@1 one/twin.onnx --part onnx/twin.onnx --original")
    assert contents(tmp_path / "one").items() < contents(made / "first/onnx").items()
    assert len(contents(tmp_path / "one")) == 2
    run("export m@1 encoder.onnx --part ./encoder.onnx")
    onnx.checker.check_model(tmp_path / "encoder.onnx")
    assert "choose one of encoder.onnx, onnx/decoder.onnx" in run("export m x.onnx --part tokenizer.json", 1)


def test_show_covers_all_parts_or_one(run):
    assert all(text in run("show m") for text in ("tokenizer.json", "inputs of onnx/twin.onnx", "3 nodes"))
    [whole], [one] = run("show m --json"), run("show m --json --part onnx/twin.onnx")
    assert (list(whole["parts"]), whole["operators"], one["operators"]) == (PARTS, {"Add": 3}, {"Add": 1})
    assert [file["path"] for file in one["files"]] == ["onnx/decoder.onnx.data", "onnx/twin.onnx"]
    assert [port["name"] for port in one["inputs"]] == ["x"]
    assert [row["part"] for row in run("show m --graph --json")] == PARTS
    assert run("show m --graph --part encoder.onnx").count("Add(") == 1
    assert [row["nodes"] for row in run("list --operator Add --json")] == [3]


def test_diff_names_the_files_and_the_parts(run):
    def changes(flags):
        return [(row["section"], row["name"], row.get("part")) for row in run(f"diff m@1 m@2 --json {flags}")]

    inner = [("tensor", "bias", "encoder.onnx"), ("content", "graph", "encoder.onnx")]
    assert (
        changes("") == [("file", name, None) for name in ("empty", "encoder.onnx", "tokenizer.json")] + inner
    )
    assert (changes("--part encoder.onnx"), changes("--part onnx/twin.onnx")) == (inner, [])
    assert "encoder.onnx: bias" in run("diff m@1 m@2")


def test_check_covers_all_parts_or_one(run):
    assert [(row["part"], row["passed"]) for row in run("check m --json")] == [(part, True) for part in PARTS]
    [row] = run("check m --part onnx/twin.onnx --size batch=2 --json")
    assert row["runs"][0]["inputs"] == {"x": [2, 1024]}
    assert "there is no dim 'other'" in run("check m --size other=2", 2)


def test_a_check_of_no_part_has_not_passed(run, monkeypatch):
    def refuse(*args, **kwargs):
        raise ingest.IngestError(Code.CANNOT_CHECK, "the original does not run")

    monkeypatch.setattr("ingest.check.check_model", refuse)
    errors = []
    assert not ingest.Registry("registry").open("m").check(on_error=errors.append)
    assert len(errors) == len(PARTS)


def test_rebuild_keeps_every_file(run, made, tmp_path):
    assert run("rebuild m") == "unchanged  m@2\n"
    assert run("rebuild m@1 --dim batch=4") == "published  m@3\n"
    model = ingest.Registry("registry").open("m")
    assert {str(part.graph.inputs[0].type) for part in model.parts.values()} == {"float32[4, 1024]"}
    assert {path: file.read_bytes() for path, file in model.files.items()} == contents(made / "first")


def test_the_summary_names_the_flag_once(made, tmp_path):
    ran = run_cli(tmp_path, "add", made / "first")
    assert (ran.stdout.count("published"), ran.stderr.count("--bundle")) == (3, 1)
    assert "left out 3 files" in ran.stderr and "tokenizer.json" in ran.stderr


@pytest.mark.zoo
def test_a_published_repository(tmp_path):
    from huggingface_hub import snapshot_download

    repo = "Xenova/all-MiniLM-L6-v2"
    cached = snapshot_download(
        repo, cache_dir=zoo.FOLDER / "hub", allow_patterns=["*.json", "*/model_quantized.onnx"]
    )
    patterns = ["--include", "*.json", "--include", "model_quantized.onnx"]
    rows = [
        rows_of(run_cli(tmp_path, "add", at, "--bundle", "--json", *patterns).stdout)
        for at in (f"hf://{repo}", cached)
    ]
    assert [(row["name"], row["status"]) for [row] in rows] == [(repo, "published"), (repo, "unchanged")]
    model = ingest.Registry(tmp_path / "registry").open(repo)
    model.export(tmp_path / "back", original=True)
    assert contents(tmp_path / "back") == contents(Path(cached))
    assert "tokenizer.json" in model.files and model.check(tolerance=0.05)
