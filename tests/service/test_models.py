import json
from contextlib import ExitStack

import httpx2
import numpy as np
import onnx
import onnxruntime
import pytest

import ingest
from tests.support.models import model
from tests.support.registries import add, chunk_file, flip, layers, square
from tests.support.serving import model_url, refusal, serving, untarred

SIDE = 600
WEIGHT = square(1, SIDE).tobytes()
SMALL = np.float32([1, 2, 3])


@pytest.fixture(scope="module", autouse=True)
def published(served):
    served.publish("zoo/Big", layers(1, 2, side=SIDE))
    served.publish("zoo/Big", layers(1, 3, 4, side=SIDE))
    served.publish("zoo/kin", layers(1, side=SIDE))
    served.publish(
        "small[1]",
        model('g (float[N, 3] x) => (float[N, 3] y) { y = Add(x, "b/-/ir") }', **{"b/-/ir": SMALL}),
    )
    served.patch(model_url("zoo/kin", "tags"), json={"team": "vision"})


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ({}, ["small[1]", "zoo/Big", "zoo/kin"]),
        ({"search": "O/bI"}, ["zoo/Big"]),
        ({"search": "[1]"}, ["small[1]"]),
        ({"pattern": "zoo/*"}, ["zoo/Big", "zoo/kin"]),
        ({"operator": "Add"}, ["small[1]"]),
        ({"tag": "team"}, ["zoo/kin"]),
        ({"tag": "team=speech"}, []),
    ],
)
def test_the_list_is_filtered_and_paged(served, query, names):
    found, after = [], ""
    while after is not None:
        page = served.get("/v1/models", params={**query, "limit": 2, "after": after}).json()
        assert len(page["models"]) <= 2
        found, after = found + [row["name"] for row in page["models"]], page["next"]
    assert found == names


def test_the_ir_is_the_registrys(served):
    expected = ingest.Registry(served.registry).open("zoo/Big@1").graph_json()
    assert served.get(model_url("zoo/Big@1", "ir")).json() == json.loads(expected)


@pytest.mark.parametrize("form", ["auto", "tar"])
def test_the_export_runs(served, tmp_path, form):
    content = served.get(model_url("zoo/Big@1", "onnx"), params={"form": form}).content
    for name, data in (untarred(content) if form == "tar" else {"model.onnx": content}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    x = np.ones((2, SIDE), np.float32)
    [y] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x0": x})
    np.testing.assert_allclose(y, x @ square(1, SIDE) @ square(2, SIDE), rtol=1e-4, atol=1e-4)


def test_an_export_has_the_opset_that_is_asked_for(served):
    def get(**asked):
        return served.get(model_url("zoo/Big", "onnx"), params={"form": "graph", **asked})

    old, usual = get(opset=13), get()
    assert [onnx.load_from_string(one.content).opset_import[0].version for one in (old, usual)] == [13, 21]
    assert old.headers["etag"] != usual.headers["etag"]
    assert [get(opset=opset).status_code for opset in ("source", 10, 99, "x")] == [200, 400, 400, 400]


def test_an_export_has_the_operators_that_are_asked_for(served):
    def get(**asked):
        return served.get(model_url("zoo/Big", "onnx"), params={"form": "graph", **asked})

    listed = get(operators="gemm,add", standard=True)
    assert {node.op_type for node in onnx.load_from_string(listed.content).graph.node} == {"Gemm"}
    assert listed.headers["etag"] != get().headers["etag"]
    assert "the nearest are Gemm" in get(operators="Gem").text


def test_the_graph_comes_without_weights(served):
    content = served.get(model_url("zoo/Big", "onnx"), params={"form": "graph"}).content
    assert len(content) < 2000
    assert [list(tensor.dims) for tensor in onnx.load_from_string(content).graph.initializer] == [
        [SIDE, SIDE]
    ] * 3


@pytest.mark.slow
def test_abandoned_downloads_hold_nothing_up(served):
    for _ in range(6):
        with served.stream("GET", model_url("zoo/Big", "onnx")) as response:
            assert next(response.iter_bytes())
    assert len(served.get(model_url("zoo/Big", "onnx")).content) > 3 * len(WEIGHT)


@pytest.mark.slow
def test_stalled_downloads_give_up_their_processes(tmp_path):
    with serving(tmp_path, stall_seconds=1) as served, ExitStack() as stack:
        add(ingest.Registry(served.registry), layers(1, side=2500))  # more than a socket's buffers hold
        for _ in range(4):
            stalled = stack.enter_context(served.begin("GET /v1/models/m/-/onnx"))
            assert stalled.recv(12) == b"HTTP/1.1 200"
        assert served.get(model_url("m", "ir")).status_code == 200
        assert "stall_seconds" in served.log.read_text()


def test_a_download_has_a_name_for_curl_and_for_browsers(served):
    assert served.get(model_url("zoo/kin", "original")).headers["Content-Disposition"] == (
        "attachment; filename=\"zoo_kin@1.onnx\"; filename*=UTF-8''zoo_kin%401.onnx"
    )


def test_odd_names_from_elsewhere_can_be_reached(served):
    proto = layers(5)
    proto.graph.initializer[0].name = proto.graph.node[0].input[1] = "/a\nb"
    add(ingest.Registry(served.registry), proto, "odd/-/ir")
    assert served.get(model_url("odd/-/ir@1", "tensors/%2Fa%0Ab")).content == square(5).tobytes()
    assert served.delete(model_url("odd/-/ir@1")).json() == {"removed": ["odd/-/ir@1"]}


@pytest.mark.parametrize(
    ("wanted", "status", "part"),
    [
        (None, 200, slice(None)),
        ("bytes=4-7", 206, slice(4, 8)),
        ("bytes=1-", 206, slice(1, None)),
        ("bytes=-5", 206, slice(-5, None)),
        ("bytes=2-99999999999", 206, slice(2, None)),
        ("bytes=0-1,4-5", 200, slice(None)),
    ],
)
@pytest.mark.parametrize(("ref", "name"), [("zoo/kin", "w0"), ("small[1]", "b/-/ir")])
def test_a_tensor_is_read_whole_or_in_part(served, ref, name, wanted, status, part):
    whole, shape = (WEIGHT, f"{SIDE},{SIDE}") if name == "w0" else (SMALL.tobytes(), "3")
    response = served.get(model_url(ref, f"tensors/{name}"), headers={"Range": wanted} if wanted else {})
    assert (response.status_code, response.content) == (status, whole[part])
    assert (response.headers["Tensor-Dtype"], response.headers["Tensor-Shape"]) == ("float32", shape)
    start, stop, _ = part.indices(len(whole))
    assert response.headers.get("Content-Range") == (
        f"bytes {start}-{stop - 1}/{len(whole)}" if status == 206 else None
    )


def test_a_range_past_the_end_is_refused(served):
    response = served.get(model_url("small[1]", "tensors/b/-/ir"), headers={"Range": "bytes=12-"})
    assert (response.status_code, response.headers["Content-Range"]) == (416, "bytes */12")


def test_tensors_history_diff_and_sharing(served):
    def read(resource, **query):
        return served.get(model_url("zoo/Big", resource), params=query).json()

    assert read("tensors")[0] == {
        "name": "w0",
        "dtype": "float32",
        "shape": [SIDE, SIDE],
        "nbytes": len(WEIGHT),
    }
    assert [(row["version"], row["nodes"]) for row in read("versions")] == [(1, 2), (2, 3)]
    changes = read("diff", base="zoo/Big@1")
    assert [change["name"] for change in changes if change["section"] == "tensor"] == ["w1", "w2"]
    sharing = read("sharing")
    assert (sharing["shared_bytes"], list(sharing["users"].values())) == (len(WEIGHT), [2])
    assert [other["ref"] for other in sharing["largest"]] == ["zoo/Big@1", "zoo/kin@1"]


def test_the_cost(served):
    def read(**query):
        return served.get(model_url("zoo/Big", "cost"), params=query)

    assert read().json()["macs"] == f"{3 * SIDE**2} * N"
    cost = read(dim="N=2").json()
    assert (cost["parameters"], cost["macs"], cost["uncounted"]) == (3 * SIDE**2, 6 * SIDE**2, [])
    assert [read(**query).status_code for query in ({"dim": "N"}, {"dim": "q=1"}, {"part": "x"})] == [
        400,
        400,
        404,
    ]


def test_aliases_tags_and_deletion(served):
    for seed in (7, 8):
        served.publish("kept", layers(seed))
    assert served.put(model_url("kept@1", "aliases/prod")).json() == {"prod": 1}
    served.patch(model_url("kept@prod", "tags"), json={"a": "1", "b": "2"})
    served.patch(model_url("kept@prod", "tags"), json={"a": None})
    version = served.get(model_url("kept@prod")).json()
    assert (version["version"], version["aliases"], version["tags"]) == (1, ["prod"], {"b": "2"})
    assert refusal(served.delete(model_url("kept@1"))) == (409, "aliased")
    assert served.delete(model_url("kept", "aliases/prod")).json() == {}
    assert served.delete(model_url("kept"), params={"all_versions": True}).json() == {
        "removed": ["kept@1", "kept@2"]
    }
    assert refusal(served.get(model_url("kept@1", "ir"))) == (404, "unknown-model")


@pytest.mark.parametrize(
    ("method", "path", "body", "expected"),
    [
        ("GET", "/v1/models/absent", None, (404, "unknown-model")),
        ("GET", "/v1/models/zoo/kin@1.5", None, (400, "invalid-name")),
        ("GET", "/v1/models/zoo/kin/-/tensors/absent", None, (404, "not-found")),
        ("GET", "/v1/models?limit=0", None, (400, "invalid-request")),
        ("PUT", "/v1/models/zoo/kin/-/aliases/1st", None, (400, "invalid-name")),
        ("PATCH", "/v1/models/zoo/kin/-/tags", b'{"a": 1}', (400, "invalid-request")),
        ("POST", "/v1/jobs", b" " * 70_000, (413, "limit-exceeded")),
        ("GET", "/v1/jobs/absent/events", None, (404, "unknown-job")),
        ("GET", "/v1/models/zoo/kin@1/-/absent", None, (404, "not-found")),
        ("DELETE", "/v1/models/zoo/kin/-/tags", None, (404, "not-found")),
        ("GET", "/absent", None, (404, "not-found")),
    ],
    ids=lambda value: str(value)[:40],
)
def test_errors_have_codes(served, method, path, body, expected):
    assert refusal(served.request(method, path, content=body)) == expected


def test_a_damaged_tensor_is_an_error_and_no_download(tmp_path):
    with serving(tmp_path) as served:
        served.publish("m", layers(1))
        [chunk] = served.registry.glob("values/*/*/c*")
        chunk.chmod(0o600)
        chunk.write_bytes(b"?" + chunk.read_bytes()[1:])
        for resource in ("tensors/w0", "onnx", "original"):
            assert refusal(served.get(model_url("m", resource))) == (500, "damaged")

        served.publish("long", layers(2, 3, 4, side=SIDE))
        flip(chunk_file(ingest.Registry(served.registry), "long", 2), 0)
        served.log.write_text("")
        with pytest.raises(httpx2.RemoteProtocolError):
            served.get(model_url("long", "original"))
        assert "code=damaged" in served.log.read_text()
