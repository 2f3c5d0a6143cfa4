import httpx2
import pytest

import ingest
from tests.support.bundles import make_bundle
from tests.support.registries import add, chunk_file, flip, layers
from tests.support.running import add_model, run_cli
from tests.support.serving import model_url, refusal, serving, tar_of

SIDE = 600
RESOURCES = ["ir", "onnx", "onnx?form=tar", "original", "original?form=tar", "tensors/w0"]


@pytest.fixture(scope="module", autouse=True)
def published(served):
    served.publish("m", layers(1, 2, side=SIDE))
    served.publish("m", layers(3, 4, side=SIDE))


@pytest.mark.parametrize("resource", RESOURCES)
def test_any_range_is_that_of_the_whole(served, resource):
    whole = served.get(url := model_url("m", resource))
    size = len(whole.content)
    for start, stop in [(0, size), (0, 1), (size // 3, size), (511, size - 1), (size // 2, size // 2 + 9)]:
        part = served.get(
            url, headers={"Range": f"bytes={start}-{stop - 1}", "If-Range": whole.headers["ETag"]}
        )
        assert (part.status_code, part.content == whole.content[start:stop]) == (206, True)
        assert part.headers["Content-Range"] == f"bytes {start}-{stop - 1}/{size}"
    past = served.get(url, headers={"Range": f"bytes={size}-"})
    assert (past.status_code, past.headers["Content-Range"]) == (416, f"bytes */{size}")


def test_a_tar_with_data_files_is_resumed(served, tmp_path):
    folder = add_model(tmp_path / "m.onnx", external=True).parent
    served.outcome(served.upload("split", tar_of(*[(p.name, p.read_bytes()) for p in folder.iterdir()])))
    whole = served.get(url := model_url("split", "original")).content
    assert served.get(url, headers={"Range": "bytes=700-"}).content == whole[700:]


@pytest.mark.parametrize("resource", RESOURCES)
def test_a_download_is_never_resumed_from_another_version(served, resource):
    old, new = (served.get(model_url(ref, resource)) for ref in ("m@1", "m@2"))
    resumed = served.get(
        model_url("m", resource), headers={"Range": "bytes=9-", "If-Range": old.headers["ETag"]}
    )
    assert (resumed.status_code, resumed.content == new.content) == (200, True)
    assert resumed.headers["ETag"] == new.headers["ETag"] != old.headers["ETag"]


def test_two_irs_that_differ_only_in_a_warning_have_two_tags(served):
    registry = ingest.Registry(served.registry)
    plain = add(registry, layers(9), "plain").manifest
    warned = add(registry, layers(9), "warned", ingest.Options(dims={"unused": 1})).manifest
    first, second = (served.get(model_url(name, "ir")) for name in ("plain", "warned"))
    assert (plain.digest, first.content == second.content) == (warned.digest, False)
    assert first.headers["ETag"] != second.headers["ETag"]


def test_each_resource_has_its_own_tag(served):
    tags = {served.head(model_url("m", resource)).headers["ETag"] for resource in [*RESOURCES, "tensors/w1"]}
    assert len(tags) == len(RESOURCES) + 1


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"If-None-Match": "{}"}, 304),
        ({"If-None-Match": '"a,b", W/{}', "Range": "bytes=1-"}, 304),
        ({"If-None-Match": "*"}, 304),
        ({"If-None-Match": '"other"'}, 200),
        ({"If-Match": '"other", {}'}, 200),
        ({"If-Match": "*"}, 200),
        ({"If-Match": "W/{}"}, 412),
        ({"If-Match": '"other"', "If-None-Match": "{}"}, 412),
        ({"Range": "bytes=1-", "If-Range": "W/{}"}, 200),
        ({"Range": "bytes=1-", "If-Range": "Sun, 06 Nov 2094 08:49:37 GMT"}, 200),
        ({"Range": "BYTES=1-"}, 206),
        ({"Range": "bytes=9-3"}, 200),
        ({"Range": "lines=1-"}, 200),
        ({"Range": "bytes=-0"}, 416),
    ],
    ids=str,
)
def test_preconditions(served, headers, status):
    tag = served.head(url := model_url("m", "original")).headers["ETag"]
    response = served.get(url, headers={key: value.format(tag) for key, value in headers.items()})
    assert (response.status_code, response.headers["ETag"]) == (status, tag)
    assert bool(response.content) == (status != 304)


@pytest.mark.parametrize(
    "path", [*(model_url("m", each) for each in RESOURCES), "/v1/models", "/healthz", "/x"]
)
def test_head_gives_the_headers_of_get(served, path):
    head, get = served.head(path, headers={"Range": "bytes=1-2"}), served.get(path)
    for response in (head, get):
        del response.headers["Date"]
    assert (head.status_code, head.headers, head.content) == (get.status_code, get.headers, b"")


def test_head_ends_an_endless_route(served):
    assert [served.head("/v1/jobs/events").status_code for _ in range(2)] == [200, 200]


def test_resuming_does_not_complete_a_damaged_download(tmp_path):
    with serving(tmp_path) as served:
        served.publish("m", layers(2, 3, 4, 5, 6, 7, 8, side=SIDE))
        flip(chunk_file(ingest.Registry(served.registry), "m", 2), 0)
        size = 0
        with (
            pytest.raises(httpx2.RemoteProtocolError),
            served.stream("GET", model_url("m", "original")) as whole,
        ):
            for chunk in whole.iter_bytes():
                size += len(chunk)
        resumed = served.get(model_url("m", "original"), headers={"Range": f"bytes={size}-"})
        assert refusal(resumed) == (500, "damaged")
        for span in ("100-", "100-200"):
            part = served.get(model_url("m", "tensors/w2"), headers={"Range": f"bytes={span}"})
            assert refusal(part) == (500, "damaged")


def test_messages_do_not_show_where_the_registry_is(served):
    response = served.get(model_url("absent", "original"))
    assert refusal(response) == (404, "unknown-model")
    assert str(served.registry) not in response.text


def test_no_two_downloads_of_a_version_have_one_name(served, tmp_path):
    add_model(make_bundle(tmp_path / "named") / "onnx/encoder.onnx", 5)
    assert run_cli(tmp_path, "add", "named", "--bundle", "--registry", served.registry).returncode == 0
    parts = ("encoder.onnx", "onnx/encoder.onnx")
    exports = [
        {},
        {"opset": 13},
        {"opset": "source"},
        {"standard": True},
        {"operators": "Add"},
        {"form": "graph"},
    ]
    asked = [
        *(("onnx", {**query, "part": part}) for query in exports for part in parts),
        *((resource, {"part": part}) for resource in ("original", "ir", "numpy") for part in parts),
        *((resource, {}) for resource in ("onnx", "original", *(f"files/{part}" for part in parts))),
    ]
    names = set()
    for resource, query in asked:
        whole = served.get(url := model_url("named", resource), params=query).raise_for_status()
        dry_run = served.get(url, params={**query, "dry_run": True}).json()
        assert (dry_run["nbytes"], dry_run["error"]) == (len(whole.content), None)
        assert f'filename="{dry_run["name"]}"' in whole.headers["Content-Disposition"]
        names.add(dry_run["name"])
    assert len(names) == len(asked)
