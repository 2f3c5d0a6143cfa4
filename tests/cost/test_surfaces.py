"""Costs through the command, `show`, `diff` and a version's methods."""

import shutil

import pytest

import ingest
from tests.support.commands import invoke_cli
from tests.support.models import model
from tests.support.registries import add, layers, square
from tests.support.running import rows_of


@pytest.fixture
def registry(tmp_path):
    add(registry := ingest.Registry(tmp_path / "registry"), layers(1))
    add(registry, layers(1, 2))
    return registry


@pytest.fixture
def cli(registry):
    def invoke(*arguments, status=0):
        result = invoke_cli(*arguments, "--registry", registry.path)
        assert result.exit_code == status, result.output
        return rows_of(result.stdout) if "--json" in arguments else result.output

    return invoke


def test_formulas_become_numbers_and_no_weight_is_read(registry, cli):
    shutil.rmtree(registry.path / "values")
    figures = ("parameters", "weight_bytes", "macs", "peak_bytes", "uncounted")
    (row,) = cli("cost", "m", "--json")
    assert [row[key] for key in figures] == [2048, 8192, "2048 * N", "256 * N", []]
    (row,) = cli("cost", "m", "--dim", "N=3", "--json")
    assert [row[key] for key in figures] == [2048, 8192, 6144, 768, []]
    assert row["operators"] == [
        {"operator": "Linear", "macs": 6144, "parameters": 2048, "weight_bytes": 8192}
    ]
    assert registry.open("m@1").cost({"N": 3}).macs == 3072


def test_the_table(registry, cli):
    assert "give --dim NAME=SIZE for: N" in cli("cost", "m")
    assert "6,144" in cli("cost", "m", "--dim", "N=3")
    assert "the inputs' dims are: N" in cli("cost", "m", "--dim", "n=3", status=2)
    add(registry, model("g (float[2,2] x) => (y) { a = MatMul(x, x) y = own.Op(a) }", domains={"own": 1}))
    printed = " ".join(cli("cost", "m").split())
    assert "at least 8 peak activations unknown" in printed
    assert "own.Op 1 node macs it is opaque" in printed


def test_show_and_diff_give_the_parameters(cli):
    assert cli("show", "m", "--json")[0]["parameters"] == 2048
    assert "parameters 2,048" in " ".join(cli("show", "m").split())
    change = {"section": "cost", "name": "parameters", "before": "1024", "after": "2048"}
    assert change in cli("diff", "m@1", "m@2", "--json")


def test_the_manifest_has_what_cost_counts(registry):
    twins = model(
        "g (float[N,600] x) => (y) { a = MatMul(x, v) y = MatMul(a, w) }", v=square(0, 600), w=square(0, 600)
    )
    add(registry, twins, options=ingest.Options(simplify=False))
    version = registry.open("m")
    assert version.manifest.parameters == version.cost().parameters == 360_000
