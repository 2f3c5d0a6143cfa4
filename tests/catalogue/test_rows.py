"""The columns and the filters of `list`."""

import csv
import io
import json
import re
import shutil
from datetime import timedelta, timezone
from pathlib import Path

import numpy as np
import pandas
import pytest

import ingest
from benchmarks import synth
from ingest.registry.catalogue.rows import COLUMNS
from tests.support.bundles import make_bundle
from tests.support.commands import invoke_cli
from tests.support.models import model
from tests.support.registries import add, layers, refused, square, tree
from tests.support.running import ROOT, run_cli
from tests.support.variants import derive

ATTENTION = """g (float[1,2,S,8] q, float[1,2,8,S] k, float[1,2,S,8] v) => (float[1,2,S,8] logits) {
    s = MatMul(q, k) p = Softmax<axis = -1>(s) logits = MatMul(p, v) }"""


@pytest.fixture
def zoo(registry):
    add(registry, layers(1, 2), "net")
    derive(registry, "net", "net-half", weights="float16", check=False)
    add(registry, model(ATTENTION, 17), "attention")
    convolution = "g (float16[N,3,8,8] image) => (y) { c = Conv(image, w) y = my.own.Blur(c) }"
    domains = {"my.own": 1, "un.used": 1}
    add(registry, model(convolution, domains=domains, w=np.ones((4, 3, 3, 3), np.float16)), "eye")
    registry.alias("net", "prod")
    registry.tag("eye", {"team": "vision"})
    return registry


def names(registry, **filters):
    return [row["name"] for row in registry.rows(**filters)]


def cli(registry, *arguments):
    return invoke_cli("list", "--registry", registry.url, *arguments)


def test_a_row_says_what_the_model_is(zoo):
    [row] = zoo.rows("eye")
    image = {"name": "image", "type": "float16[N, 3, 8, 8]", "dtype": "float16", "rank": 4, "part": None}
    assert list(row) == list(COLUMNS)
    assert row == row | {
        "aliases": [],
        "tags": {"team": "vision"},
        "opset": 21,
        "domains": ["my.own"],
        "parameters": 108,
        "weight_bytes": 216,
        "dtype": "float16",
        "inputs": [image | {"shape": ["N", 3, 8, 8]}],
        "operators": {"Conv": 1, "my.own.Blur": 1},
        "parent": None,
    }
    assert zoo.rows("net*", columns="aliases, dtype,PARENT") == [
        {"aliases": ["prod"], "dtype": "float32", "parent": None},
        {"aliases": [], "dtype": "float16", "parent": "net@1"},
    ]
    assert zoo.rows("attention", columns=["parameters", "dtype"]) == [{"parameters": 0, "dtype": None}]


def test_rows_go_into_a_dataframe(zoo):
    frame = pandas.DataFrame(zoo.rows())
    assert (list(frame), frame.parameters.sum()) == (list(COLUMNS), 108 + 2 * 2048)
    assert frame.time.dt.year.min() > 2020


def test_json_has_the_same_rows(zoo):
    printed = [json.loads(line) for line in cli(zoo, "--json").stdout.splitlines()]
    assert [row | {"time": 0} for row in printed] == [row | {"time": 0} for row in zoo.rows()]


def test_a_bundle_counts_a_shared_tensor_once_and_has_the_inputs_of_all_parts(registry, tmp_path):
    assert run_cli(tmp_path, "add", make_bundle(tmp_path / "b"), "--bundle").returncode == 0
    [row] = registry.rows()
    assert row["parameters"] == registry.open("b").manifest.parameters == (1 + 3) * 1024
    assert row["weight_bytes"] == 4 * row["parameters"]
    assert [port["part"] for port in row["inputs"]] == ["encoder.onnx", "onnx/decoder.onnx", "onnx/twin.onnx"]


def test_the_manifest_is_the_same_with_any_number_of_workers(tmp_path):
    synth.branches(path := tmp_path / "m.onnx", 6000)
    found = []
    for jobs in "12":
        assert run_cli(tmp_path, "add", path, "--jobs", jobs, "--registry", jobs).returncode == 0
        version = ingest.Registry(tmp_path / jobs).open("m")
        found.append(dict(version.manifest) | {"provenance": None})
        assert version.manifest.parameters == version.cost().parameters > 0
    assert found[0] == found[1]


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_an_old_version_has_what_a_new_one_of_its_source_has(fixture, registry, tmp_path):
    old = ingest.Registry(shutil.copytree(ROOT / "tests/registry" / fixture, tmp_path / "old"))
    before, fields = tree(old.path), ("parameters", "bytes_by_dtype", "source_operators", "special_kinds")
    manifests = [manifest for manifest in old.list(all_versions=True) if manifest.recipe_digest]
    for number, manifest in enumerate(manifests):
        old.open(manifest.ref).export(out := tmp_path / str(number) / "out", original=True)
        run_cli(tmp_path, "add", out, "--name", "new", *["--bundle"] * manifest.is_bundle)
        new = registry.open("new").manifest
        assert [getattr(manifest, field) for field in fields] == [getattr(new, field) for field in fields]
    assert (len(manifests), tree(old.path)) == (3, before)


@pytest.mark.parametrize(
    ("typed", "found"),
    [
        *((name, ["attention"]) for name in ("Softmax", "Attention", " softmax", "ai.onnx.Softmax")),
        ("MatMul,Softmax", ["attention"]),
        ("MatMul", ["attention", "net", "net-half"]),
        *((name, ["eye"]) for name in ("Conv", "Conv2d", "Blur", "my.own.Blur", "my.own::Blur")),
        *((name, []) for name in ("Conv3d", "Mul", "other.Blur", "")),
    ],
)
def test_an_operator_is_one_of_the_source_or_of_the_ir(zoo, typed, found):
    assert "Softmax" not in zoo.open("attention").manifest.operators
    assert names(zoo, operators=typed) == found


def test_the_conditions_of_the_manual(zoo):
    add(zoo, layers(1, 2), "twin")
    page = (ROOT / "docs/catalogue.md").read_text().split("| to find |")[1].split("\n\n")[0]
    found = {what: names(zoo, where=where) for what, where in re.findall(r"\| ([\w ]+) \| `(.+)` \|", page)}
    assert found == {
        "an alias": ["net"],
        "a tag": ["eye"],
        "many nodes of a kind": [],
        "a domain": [],
        "an output": ["attention"],
        "what is new": names(zoo),
        "exact copies": ["net", "twin"],
    }


@pytest.mark.parametrize(
    ("where", "found"),
    [
        ("parameters > 1e3 AND DTYPE = 'float16';", ["net-half"]),
        ("opset = '17' -- a comment", ["attention"]),
        ("operators ->> 'Conv' AND domains LIKE '%my.own%'", ["eye"]),
        ("stored_bytes = (SELECT min(stored_bytes) FROM models WHERE name LIKE 'net%')", ["net-half"]),
        (["parent IS NULL", "name = 'net' OR name = 'net-half'"], ["net"]),
        ("\"name\" = 'eye' AND time > 2020-01-01 AND time < 2999-01-01", ["eye"]),
        (
            "name IN (SELECT b.name FROM models a JOIN models b USING (opset) WHERE a.dtype ISNULL)",
            ["attention"],
        ),
        ("1", ["attention", "eye", "net", "net-half"]),
    ],
)
def test_a_condition_is_sql(zoo, where, found):
    assert names(zoo, where=where) == [manifest.name for manifest in zoo.list(where=where)] == found


@pytest.mark.parametrize(
    "where",
    [
        *(
            "paramters > 1",
            '"paramters" > 1',
            "dtype = float16",
            "parameters > 100M",
            " ",
            "name = '\udcff'",
            "1\0",
        ),
        *("1); DROP TABLE models; --", "1); ATTACH 'made.db' AS made; --", "load_extension('x')"),
        "json_extract(name, '$.a')",
    ],
)
def test_a_wrong_condition_names_the_columns_and_changes_nothing(zoo, where, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with refused("invalid-option", ", ".join(COLUMNS)):
        zoo.rows(where=where)
    assert len(zoo.rows()) == 4 and not Path("made.db").exists()


def test_a_time_compares_as_it_is_printed_and_in_any_zone(zoo):
    [added] = [row["time"] for row in zoo.rows("eye")]
    printed = json.loads(cli(zoo, "eye", "--json").stdout)["time"]
    for moment in (printed, added.astimezone(timezone(timedelta(hours=-9))).isoformat()):
        assert names(zoo, where=f"time >= '{moment}'") == ["eye"]
    assert "eye" in names(zoo, where=f"date(time) = '{added:%Y-%m-%d}' AND time > '{added:%Y-%m}'")


def test_a_listing_resumes_after_a_damaged_model(zoo):
    (zoo.path / "models/eye/1").write_bytes(b"harmed")
    assert [manifest.name for manifest in zoo.list(after="eye")] == ["net", "net-half"]


@pytest.mark.parametrize("flags", [["--columns", "name,size"], ["--columns", ","], ["--csv", "--json"]])
def test_wrong_flags_are_a_wrong_call(zoo, flags):
    assert (ran := cli(zoo, *flags)).exit_code == 2
    assert ran.stdout == "" and ("--csv" in flags or "logical_bytes" in ran.stderr)


def test_the_table_has_the_chosen_columns(zoo):
    assert cli(zoo, "--columns", "name,parameters", "--columns", "tags", "e*").stdout.splitlines() == [
        "NAME  PARAMETERS  TAGS",
        "eye          108  team=vision",
    ]


def test_text_stays_text_in_a_spreadsheet(registry, tmp_path):
    marked = ["=1+1", "+1", "-1", " =A1", "007", "1.10", "1-2", "1e5", "dec-1", "True"]
    plain = ['a,"b";=1', "模型 é", "12"]
    for name in marked + plain:
        add(registry, layers(1), name)
    registry.tag("12", {"@key": "one\ntwo \x1b[0m"})
    ran = run_cli(tmp_path, "list", "--csv", PYTHONIOENCODING="ascii")
    assert ran.stdout.startswith("\N{BYTE ORDER MARK}")
    rows = {row["name"]: row for row in csv.DictReader(io.StringIO(ran.stdout[1:]))}
    assert rows.keys() == {*plain, *(f"'{name}" for name in marked)}
    assert (rows["12"]["tags"], rows["12"]["parameters"]) == ("'@key=one\ntwo \\x1b[0m", "1024")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", rows["12"]["time"])


def test_the_listed_versions_share_the_disk(registry):
    for name, seeds in [("m", (1, 2)), ("m", (1, 3)), ("n", (1,))]:
        add(registry, layers(*seeds), name)
    on_disk = sum(
        len(text) for key, text in tree(registry.path).items() if key.startswith(("models", "values"))
    )
    every, latest = (
        [row["stored_bytes"] for row in registry.rows(all_versions=flag)] for flag in (True, False)
    )
    assert sum(every) == pytest.approx(on_disk, abs=3)
    assert square(1).nbytes * 2 < sum(latest) < on_disk - square(1).nbytes
    assert registry.rows(where="name = 'n'")[0]["stored_bytes"] == latest[1]
