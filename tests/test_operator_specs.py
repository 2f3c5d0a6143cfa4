"""The catalogue of operators, against the IR's JSON, ONNX's schemas and real lowerings."""

import json
from pathlib import Path

import pytest

import ingest
from ingest import codegen
from ingest.expansions import expansions_of
from ingest.ir.encode import encode
from ingest.ops import catalog
from tests.support import lowering_table
from tests.support.commands import invoke_cli
from tests.support.running import run_cli

PLUGIN = """
import math
from typing import Literal
from ingest.ops import Op, Param, Tensor, register

@register
class Bound(Op):
    domain = "example"
    side: Literal["low", "high"]
    limits: tuple[float, ...] = (-math.inf, 1.0)

    def infer(self, x: Tensor, count: Param | None = None) -> tuple[Tensor, Tensor]:
        return x, x
"""


def rows(text):
    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    found = (json.loads(line, parse_constant=refuse) for line in text.splitlines())
    return {(row["domain"], row["name"]): row for row in found}


@pytest.fixture(scope="module")
def listed():
    return rows(invoke_cli("operators", "--json").stdout)


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def test_every_class_is_listed_without_a_registry(listed, tmp_path):
    assert {(cls.domain, cls.__name__) for cls in catalog.built_in()} <= listed.keys()
    lines = invoke_cli("operators", "--registry", tmp_path / "none").stdout.splitlines()
    assert len(lines) == 1 + len(codegen.operators())
    assert ["Concat", "(inputs*)", "axis!"] in [line.split() for line in lines]
    assert not (tmp_path / "none").exists()


def test_a_row_says_what_onnxs_specification_does(listed):
    conv, pad, top = (listed["", name] for name in ("Conv2d", "Pad", "TopK"))
    assert (conv["op_type"], conv["base"], pad["base"], conv["pure"]) == ("Conv", "Conv", None, True)
    assert [(port["name"], port["optional"]) for port in conv["inputs"]] == [
        ("x", False),
        ("w", False),
        ("b", True),
    ]
    assert conv["inputs"][0]["dtypes"] == ["float32", "float16", "float64", "bfloat16"]
    assert pad["attributes"][0]["choices"] == ["constant", "reflect", "edge", "wrap"]
    assert [port["parameter"] for port in pad["inputs"]] == [False, True, True, True]
    largest = by_name(top["attributes"])["largest"]
    assert (largest["kind"], repr(largest["default"]), largest["enum"]) == ("int", "1", "bool")
    assert top["outputs"][1]["dtypes"] == ["int64"]
    to = by_name(listed["", "Cast"]["attributes"])["to"]
    assert (to["required"], to["enum"], to["labels"][to["choices"].index(7)]) == (True, "DType", "int64")
    assert listed["", "SequenceAt"]["inputs"][0]["kinds"] == ["sequence"]
    assert not listed["", "RandomNormal"]["pure"]


def test_the_json_of_every_node_case_fits_its_row(listed):
    for case in ingest.testing.cases():
        graph = json.loads(encode(case.graph).bound())["graph"]
        for node in graph.get("nodes", ()):
            op = graph["operators"][node["op"]]
            if op.get("opaque"):
                continue
            row, given = listed[op.get("domain", ""), op["type"]], by_name(op.get("attributes", ()))
            known = by_name(row["attributes"])
            assert {name for name in known if known[name]["required"]} <= given.keys(), case
            for name, attribute in given.items():
                assert attribute["kind"] == known[name]["kind"], case
                assert attribute["value"] != known[name]["default"], case
                items = attribute["value"] if attribute["kind"].endswith("s") else [attribute["value"]]
                assert all(item in (known[name]["choices"] or items) for item in items), case
            for side in ("inputs", "outputs"):
                for index, number in enumerate(node.get(side, ())):
                    assert index < len(row[side]) or row[side][-1]["variadic"], case
                    port = row[side][min(index, len(row[side]) - 1)]
                    if number is None:
                        assert port["optional"] or side == "outputs", case
                    elif "type" in (value := graph["values"][number]):
                        assert graph["types"][value["type"]]["kind"] in port["kinds"], case


def test_a_plugins_class_is_listed_with_its_defaults_as_a_graph_has_them(tmp_path):
    (tmp_path / "bounds.py").write_text(PLUGIN)
    row = rows(run_cli(tmp_path, "operators", "--json", "--plugin", "bounds").stdout)["example", "Bound"]
    side, limits = row["attributes"]
    assert (side["required"], side["choices"]) == (True, ["low", "high"])
    assert (limits["kind"], limits["default"]) == ("floats", ["0xfff0000000000000", 1.0])
    assert [(port["optional"], port["parameter"]) for port in row["inputs"]] == [(False, False), (True, True)]
    assert (len(row["outputs"]), row["lowers_to"]) == (2, [])


@pytest.mark.slow
def test_lowers_to_is_what_lowering_produces(listed):
    committed = Path(ingest.__file__).with_name("lowers_to.json").read_text()
    assert committed == lowering_table.table(), "run `make docs`"
    assert listed["", "Linear"]["lowers_to"] == ["Add", "MatMul", "Transpose"]
    assert listed["", "ImageDecoder"]["lowers_to"] == []


def test_every_operator_outside_the_core_with_an_expansion_says_what_it_lowers_to(listed):
    expanded = [(cls.domain, cls.__name__) for cls in catalog.built_in() if expansions_of(cls)]
    assert [key for key in expanded if not listed[key]["lowers_to"] and key[1] not in codegen.CORE] == []
