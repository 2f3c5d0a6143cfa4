import csv

import onnx
import pytest

import ingest
from tests.support.models import model
from tests.support.registries import add, flip, layers, square
from tests.support.running import run_cli
from tests.support.serving import model_url, refusal


@pytest.fixture(scope="module", autouse=True)
def registry(served):
    registry = ingest.Registry(served.registry)
    for seed in (1, 2, 3):
        add(registry, layers(seed), "team/ranker")
    add(registry, layers(1), "text/MiniLM/model_q8")
    add(
        registry,
        model("g (float[1,1,4,4] x, float[1,1,2,2] w) => (float[1,1,3,3] y) { y = Conv(x, w) }"),
        "eye",
    )
    add(registry, layers(1), "gone")
    registry.remove("gone")
    registry.alias("team/ranker@1", "prod")
    registry.tag("team/ranker@2", {"owner": "Data Science", "run id": "10"})
    return registry


def found(served, text, **more):
    page = served.get("/v1/search", params={"q": text, **more}).raise_for_status().json()
    return [f"{match['found']['name']}@{match['found']['version']}" for match in page["matches"]], page


@pytest.mark.parametrize(
    ("texts", "refs"),
    [
        (["", " ", "op:", '"', "@"], ["eye@1", "team/ranker@3", "text/MiniLM/model_q8@1"]),
        (["minilm q8", " Q8  minilm ", "text op:linear"], ["text/MiniLM/model_q8@1"]),
        (["op:conv", "OP: Conv", "op:Conv2d"], ["eye@1"]),
        (["op:MatMul", "op:ai.onnx::matmul"], ["team/ranker@3", "text/MiniLM/model_q8@1"]),
        (["prod", "@prod", "alias:prod", "ranker@pro", "team/ranker@1"], ["team/ranker@1"]),
        (["tag:owner=Data Science", 'tag:owner="data science"', "tag:owner", "science"], ["team/ranker@2"]),
        (["team/ranker@2", "tag:“run id”=10", "tag:owner=Data Science ranker"], ["team/ranker@2"]),
        (["op:Mul", "ranker@4", "tag:owner=Data Art", 'tag:"run id"=1', "gone", "[", "*"], []),
        (["op:Conv3d", "op:gemm"], []),
    ],
)
def test_the_search_takes_what_people_type(served, texts, refs):
    assert {text: found(served, text)[0] for text in texts} == dict.fromkeys(texts, refs)


def test_a_page_has_the_count_and_the_labels_of_all_versions(served):
    refs, page = found(served, "", offset=1, limit=1)
    assert (refs, page["total"], page["is_whole"]) == (["team/ranker@3"], 3, True)
    assert page["matches"][0]["aliases"] == {"prod": 1}
    assert page["matches"][0]["tags"][0] == {"key": "owner", "value": "Data Science", "version": 2}
    assert found(served, "@prod")[1]["matches"][0]["latest"] == 3


def test_the_search_finds_an_older_version_by_its_operators(served, registry):
    add(registry, model("g (float[2] x) => (y) { y = Sin(x) }"), "wave")
    add(registry, layers(1), "wave")
    refs, page = found(served, "op:sin")
    registry.remove("wave", all_versions=True)
    assert (refs, page["matches"][0]["latest"]) == (["wave@1"], 2)
    assert found(served, "op:sin")[0] == []


def test_every_page_of_the_list_has_the_total(served):
    first = served.get("/v1/models", params={"limit": 1, "operator": "matmul"}).json()
    second = served.get("/v1/models", params={"after": first["next"], "operator": "matmul"}).json()
    assert [(page["total"], len(page["models"])) for page in (first, second)] == [(2, 1), (2, 1)]


def test_the_history_and_the_search_go_on_past_damage(served):
    flip(latest := served.registry / "models/team%2franker/3", 40)
    history, (refs, page) = served.get(model_url("team/ranker", "history")).json(), found(served, "ranker")
    flip(latest, 40)
    assert (history["numbers"], [row["version"] for row in history["versions"]]) == ([1, 2, 3], [1, 2])
    assert refs == ["team/ranker@2"]
    assert [error["code"] for error in history["errors"] + page["errors"]] == ["damaged", "damaged"]
    assert refusal(served.get(model_url("gone", "history"))) == (404, "unknown-model")


def test_a_plan_says_what_uploads_would_meet(served):
    planned = [{"name": name} for name in ("team/ranker", "gone", "a@b")] + [{"name": "a", "nbytes": 1 << 30}]
    checks = served.post("/v1/plan", json=planned).json()
    assert [each["error"]["code"] if each["error"] else each["latest"] for each in checks] == [
        *(3, None, "invalid-name", "limit-exceeded")
    ]


def test_the_weights_of_a_version_are_served_and_no_others(served, registry):
    add(registry, layers(*range(8)), "packed")
    graph = onnx.load_from_string(
        served.get(model_url("packed", "onnx"), params={"form": "graph"}).content
    ).graph
    places = [onnx.external_data_helper.ExternalDataInfo(each).location for each in graph.initializer]
    contents = [served.get(model_url("packed", place)).content for place in places]
    registry.remove("packed")
    assert contents == [square(seed).tobytes() for seed in range(8)]
    assert refusal(served.get(model_url("team/ranker@1", places[0]))) == (404, "not-found")


def test_a_failed_upload_is_named_as_its_sender_named_it(served):
    by_query = served.upload("bad", b"GGUF", params={"source": "dir/a.onnx", "mark": "mine"})
    jobs = [
        served.outcome(by_query),
        served.outcome(served.upload("bad", files={"files": ("b.onnx", b"GGUF")})),
    ]
    cause = "the file is no ONNX model: it is a GGUF file: export the model to ONNX"
    assert [job["error"]["message"] for job in jobs] == [f"dir/a.onnx: {cause}", f"b.onnx: {cause}"]
    assert [(job["kind"], job["mark"]) for job in jobs] == [("upload", "mine"), ("upload", None)]


def test_the_search_sorts_with_missing_values_last(served):
    def names(**order):
        return [
            ref.partition("@")[0] for ref in found(served, "e", **order)[0] if ref.startswith(("eye", "te"))
        ]

    assert names(sort="version", descending=True) == ["team/ranker", "eye", "text/MiniLM/model_q8"]
    assert names(sort="aliases")[0] == names(sort="aliases", descending=True)[0] == "team/ranker"
    assert names(sort="dtype")[-1] == names(sort="dtype", descending=True)[-1] == "eye"
    assert refusal(served.get("/v1/search", params={"sort": "inputs"})) == (400, "invalid-request")


def test_the_search_keeps_the_models_that_would_export(served, registry):
    add(registry, model("g (float[N] x) => (y) { y = acme.Mystery(x) }", domains={"acme": 1}), "fit/custom")
    add(registry, layers(1), "fit/plain")
    for _ in range(2):  # the second answer is the catalogue's
        refs, page = found(served, "fit/", standard=True, opset=13)
        assert (refs, page["total"], page["unfit"]) == (["fit/plain@1"], 1, 1)
    assert found(served, "fit/", opset=13)[0] == ["fit/custom@1", "fit/plain@1"]
    add(registry, layers(1), "fit/custom")
    assert found(served, "fit/", standard=True, opset=13)[0] == ["fit/custom@2", "fit/plain@1"]
    for opset in (5, 99):
        assert refusal(served.get("/v1/search", params={"opset": opset})) == (400, "invalid-option")


def test_the_csv_has_the_rows_of_the_command(served, registry, tmp_path):
    add(registry, layers(1), "=cmd|sheet")
    answer = served.get("/v1/search.csv", params={"q": "sheet"})
    printed = run_cli(tmp_path, "list", "*sheet", "--csv", "--registry", served.registry).stdout
    [row], [expected] = (
        csv.DictReader(text.lstrip("\ufeff").splitlines()) for text in (answer.text, printed)
    )
    del expected["stored_bytes"]
    assert (row, row["name"]) == (expected, "'=cmd|sheet")
