"""The upkeep commands."""

import pytest

import ingest
from tests.support.commands import invoke_cli
from tests.support.registries import add, chunk_file, flip, layers
from tests.support.running import add_model, branching_model, rows_of


@pytest.fixture
def registry(tmp_path):
    return ingest.Registry(tmp_path / "registry")


@pytest.fixture
def run(registry):
    for seeds in [(1, 2), (1, 3)]:
        add(registry, layers(*seeds))

    def invoke(line, status=0):
        result = invoke_cli(*line.split(" "), "--registry", registry.path)
        assert result.exit_code == status, result.output
        return rows_of(result.stdout) if "--json" in line else result.output

    return invoke


def test_alias_rm_and_gc(run):
    assert run("alias m@1 prod") == "m@prod -> m@1\n"
    assert run("alias m --json") == [{"name": "m", "alias": "prod", "version": 1}]
    assert "[aliased]" in run("rm m@1", 1)
    assert run("alias m prod --delete") == ""
    assert run("rm other m@1 --json", 1) == [{"name": "m", "version": 1, "status": "removed"}]
    assert run("gc --dry-run").startswith("would delete 1 tensor ")
    assert [row["arrays"] for row in run("gc --json") + run("gc --json")] == [1, 0]


def test_tag_and_list(run):
    assert run("tag m team=a note=x=\x1b[2J") == "note=x=\\x1b[2J\nteam=a\n"
    assert run("tag m --delete note --json")[0]["tags"] == {"team": "a"}
    assert run("list --tag team=b --json") == []
    (row,) = run("list --tag team=a --json")
    assert 4096 + 2048 < row["stored_bytes"] != row["logical_bytes"]
    assert "STORED" in run("list")


def test_verify(run, registry):
    assert run("verify") == "checked 2 versions and 3 tensors: 0 problems\n"
    flip(chunk_file(registry, "m@1", 1), 0)
    assert "m@1: the stored tensor " in run("verify", 1)
    assert [row["versions"] for row in run("verify --json", 1)] == [["m@1"]]


def test_diff(run):
    assert [row["name"] for row in run("diff m@1 m@2 --json")] == ["w1", "source", "graph"]
    assert run("diff m@1 m@2").split()[:2] == ["tensor", "w1"]


def test_rebuild_keeps_the_options_that_it_is_not_given(run, registry):
    lines = ["rebuild m", "rebuild m --dim N=4 --no-simplify", "rebuild m --simplify", "rebuild m --defaults"]
    assert [run(line).split()[1] for line in lines] == ["m@2", "m@3", "m@3", "m@4"]
    assert registry.open("m@3").manifest.inputs[0].type == "float32[4, 32]"
    assert registry.open("m@4").manifest.digest == registry.open("m@2").manifest.digest


def test_rebuild_overrides_passes_and_dims_one_by_one(run, registry):
    run("rebuild m --enable fold-into-conv --enable freeze-inputs --disable chains --dim N=4")
    assert "[unused-dim]" in run("rebuild m --disable fold-into-conv --dim other=1")
    assert registry.open("m").version == 3  # the graph is the same
    run("rebuild m --disable fold-into-conv --dim other=1 --dim N=5")
    assert registry.open("m").options == ingest.Options(
        enable=("freeze-inputs",), disable=("chains", "fold-into-conv"), dims={"N": 5, "other": 1}
    )


def test_rebuild_prints_the_rows_of_add(run):
    failed, unchanged = run("rebuild other m --json", 1)
    assert (failed["status"], failed["error"]["code"]) == ("failed", "unknown-model")
    assert (unchanged["status"], unchanged["version"], unchanged["error"]) == ("unchanged", 2, None)


@pytest.mark.parametrize("line", ["rebuild m@1 m", "copy m@1 m --to {}"])
def test_a_failure_names_its_model(run, monkeypatch, tmp_path, line):
    monkeypatch.setenv("ONNX_INGEST_POLICY_MAX_BYTES", "1")
    rows = run(f"{line.format(tmp_path / 'other')} --json", 1)
    assert [row["error"]["message"].partition(": refused")[0] for row in rows] == ["m@1", "m"]


def test_rebuild_is_held_to_the_limits(run, monkeypatch, tmp_path):
    """The model must take long enough for the pool to look at its worker."""
    run(f"add {branching_model(tmp_path / 'long.onnx', 10_000)}")
    monkeypatch.setenv("ONNX_INGEST_LIMITS_MEMORY_BYTES", "1000000")
    [row] = run("rebuild long --json", 1)
    assert "limits.memory_bytes" in row["error"]["message"]


def test_one_bad_alias_sets_none(run):
    assert "[invalid-name]" in run("alias m good 3", 2)
    assert run("alias m") == ""


@pytest.mark.parametrize(
    "line", ["tag m team", "alias m --delete", "rm m@1 --all-versions", "rebuild m --enable x"]
)
def test_wrong_calls(run, line):
    assert "rror: " in run(line, 2)


def test_add_labels_its_version(run, registry, tmp_path):
    path = add_model(tmp_path / "own.onnx")
    assert "is not KEY=VALUE" in run(f"add {path} --tag team", 2)
    assert "[invalid-name]" in run(f"add {path} --alias 3", 2)
    run(f"add {path} --alias prod --tag team=a=b")
    assert registry.open("own@prod").tags == {"team": "a=b"}
