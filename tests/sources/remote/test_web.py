import base64
import gzip
import logging
import socket
import traceback

import anyio
import numpy as np
import onnx
import pytest

import ingest
from tests.support.running import add_model, debris, until
from tests.support.web import cut, status

pytestmark = pytest.mark.asyncio(loop_scope="module")

ROWS = 100
HALF = ROWS * 2048
BASIC = "Basic " + base64.b64encode(b"me:SECRET/1").decode()


def with_location(path, location, *, padding=0):
    """A model whose data file has this location, followed by an inline tensor of `padding` bytes."""
    model = onnx.load(add_model(path, external=True), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(padding, np.uint8), "padding"))
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("location", ["w.bin", "./sub//w #?%2e é.bin", "model.onnx", "http:/w"])
async def test_a_download_has_the_digest_and_the_files_of_a_local_model(
    pipeline, site, tmp_path, digest_of, location
):
    path = with_location(tmp_path / "my net.v2.onnx", location)
    (data := tmp_path / location).parent.mkdir(exist_ok=True)
    (tmp_path / "my net.v2.onnx.data").rename(data)
    site.put(tmp_path, "/zoo/")
    result = await pipeline.add(f"{site.url}/zoo/my%20net.v2.onnx")
    assert (result.name, result.digest, result.files) == ("my net.v2", await digest_of(path), ())
    files = pipeline.registry.open(result.name).original_files()
    assert [b"".join(map(bytes, file.chunks())) for file in files] == [path.read_bytes(), data.read_bytes()]


@pytest.mark.parametrize(
    ("location", "code"),
    [
        ("../w.bin", "external-data-outside"),
        ("a/../../w.bin", "external-data-outside"),
        ("..\\w.bin", "external-data-outside"),
        ("{folder}/m.onnx.data", "external-data-outside"),
        ("a\0b", "invalid-tensor"),
        ("x" * 300, "invalid-tensor"),
        (".", "invalid-tensor"),
    ],
)
async def test_a_location_cannot_leave_the_folder(site, tmp_path, results_of, location, code):
    with_location(tmp_path / "m.onnx", location.format(folder=tmp_path))
    site.put(tmp_path, "/zoo/")
    [result] = await results_of(f"{site.url}/zoo/m.onnx", options=ingest.Options(data_roots=(str(tmp_path),)))
    assert result.error.code == code
    assert [request.path for request in site.requests] == ["/zoo/m.onnx"]


@pytest.mark.parametrize("file", ["/m.onnx", "/m.onnx.data"])
@pytest.mark.parametrize(
    ("abilities", "starts"),
    [({}, [None, None, HALF]), ({"ranges": False}, [None, None, HALF]), ({"tags": False}, [None] * 3)],
)
async def test_a_broken_download_goes_on_or_starts_over(
    pipeline, site, tmp_path, digest_of, file, abilities, starts
):
    path = add_model(tmp_path / "m.onnx", rows=ROWS, external=file != "/m.onnx")
    site.put(tmp_path)
    vars(site).update(abilities)
    site.script[file] = [status(503), cut(HALF)]
    assert (await pipeline.add(f"{site.url}/m.onnx")).digest == await digest_of(path)
    ranges = [request.headers.get("range") for request in site.asked(file)[:3]]
    assert ranges == [start and f"bytes={start}-" for start in starts]


@pytest.mark.parametrize("rows", [1, ROWS], ids=["shorter", "as long"])
@pytest.mark.parametrize("abilities", [{}, {"ranges": False}, {"tags": False}], ids=str)
async def test_a_file_that_changes_is_not_spliced(pipeline, site, tmp_path, digest_of, rows, abilities):
    site.put(add_model(tmp_path / "old/m.onnx", 1, rows=ROWS).parent)
    new = add_model(tmp_path / "new/m.onnx", 2, rows=rows)
    vars(site).update(abilities)
    site.script["/m.onnx"] = [lambda handler: handler.serve(cut=HALF, midway=lambda: site.put(new.parent))]
    assert (await pipeline.add(f"{site.url}/m.onnx")).digest == await digest_of(new)


async def test_an_old_graph_does_not_get_new_weights(pipeline, site, tmp_path, digest_of):
    site.put(add_model(tmp_path / "old/m.onnx", 1, external=True).parent)
    new = add_model(tmp_path / "new/m.onnx", 2, external=True, input_name="new")
    site.script["/m.onnx"] = [lambda handler: handler.serve(midway=lambda: site.put(new.parent))]
    assert (await pipeline.add(f"{site.url}/m.onnx")).digest == await digest_of(new)


async def test_a_compressed_body_is_decoded(pipeline, site, tmp_path, digest_of):
    packed = gzip.compress((path := add_model(tmp_path / "m.onnx")).read_bytes())
    site.script["/m.onnx"] = [lambda handler: handler.answer(200, {"Content-Encoding": "gzip"}, packed)]
    assert (await pipeline.add(f"{site.url}/m.onnx")).digest == await digest_of(path)


FAILURES = {
    "missing": ("/m.onnx", [status(404)], "not-found", 1),
    "denied": ("/m.onnx", [status(403)], "access-denied", 1),
    "bad request": ("/m.onnx", [status(400)], "download-failed", 1),
    "always busy": ("/m.onnx", [status(429, Retry_After=0)] * 9, "download-failed", 5),
    "redirect loop": ("/m.onnx", [status(302, Location="m.onnx?SECRET")] * 20, "download-failed", 11),
    "other scheme": ("/m.onnx", [status(302, Location="file:///SECRET")], "url-refused", 1),
    "bad redirect": ("/m.onnx", [status(302, Location="http://127.0.0.1:SECRET")], "download-failed", 1),
    "empty": ("/m.onnx", [status(200)], "empty-file", 1),
    "missing data": ("/m.onnx.data", [status(404)], "external-data-missing", 1),
    "short body": ("/m.onnx.data", [cut(100)] * 9, "download-failed", 5),
}


@pytest.mark.parametrize(("file", "script", "code", "tries"), FAILURES.values(), ids=FAILURES)
async def test_a_failure_is_named_without_secrets(
    pipeline, site, tmp_path, caplog, file, script, code, tries
):
    caplog.set_level(logging.DEBUG)
    site.put(add_model(tmp_path / "m.onnx", external=True).parent)
    site.script[file] = list(script)
    url = site.url.replace("//", "//me:SECRET@") + "/m.onnx?signature=SECRET#SECRET"
    with pytest.raises(ingest.IngestError) as caught:
        await pipeline.add(url, "failure")
    assert (caught.value.code, len(site.asked(file))) == (code, tries)
    assert f"{site.url}/m.onnx" in caught.value.message
    assert "SECRET" not in repr([traceback.format_exception(caught.value), [*map(vars, caplog.records)]])


@pytest.mark.parametrize(
    ("url", "code"),
    [
        ("http://me:SECRET/x@127.0.0.1/m.onnx", "invalid-url"),
        ("https:///m.onnx?SECRET", "invalid-url"),
        ("s3://key:SECRET@bucket/m.onnx", "invalid-url"),
        ("s3://bucket/m.onnx?SECRET", "invalid-url"),
        ("hf://SECRET@org/repo", "invalid-url"),
        ("hf://org/repo/../SECRET", "invalid-url"),
        ("ftp://me:SECRET@127.0.0.1/m.onnx", "invalid-url"),
    ],
)
async def test_a_bad_url_is_not_repeated(results_of, url, code):
    [result] = await results_of(url, allow_url=lambda _: False)
    assert result.error.code == code
    assert "SECRET" not in str(result.row())


async def test_a_server_that_is_down(results_of):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        [result] = await results_of(f"http://127.0.0.1:{deaf.getsockname()[1]}/m.onnx")
    assert result.error.code == "download-failed"
    assert "cannot connect" in result.error.message


@pytest.mark.parametrize("userinfo", ["me:SECRET%2F1@", ""], ids=["userinfo", "netrc"])
async def test_credentials_stay_with_their_server(pipeline, site, other_site, tmp_path, caplog, userinfo):
    caplog.set_level(logging.DEBUG)
    site.put(add_model(tmp_path / "zoo/m.onnx", external=True).parent)
    (tmp_path / "NETRC").write_text("" if userinfo else "machine 127.0.0.1 login me password SECRET/1")
    name = "userinfo" if userinfo else "netrc"
    other_site.files["/blob"] = site.files["/m.onnx"]
    site.script["/m.onnx"] = [status(302, Location="/next", Set_Cookie="session=SECRET")]
    site.script["/next"] = [status(307, Location=f"{other_site.url}/blob?own=SECRET")]
    result = await pipeline.add(site.url.replace("//", f"//{userinfo}") + "/m.onnx?key=SECRET", name)
    assert {request.headers["authorization"] for request in site.requests} == {BASIC}
    assert site.asked("/m.onnx.data")[0].query == "key=SECRET"
    [(_, query, headers, _)] = other_site.requests
    assert query == "own=SECRET"
    assert not {"authorization", "cookie", "referer"} & headers.keys()
    assert result.source == f"{site.url}/m.onnx"
    stored = gzip.decompress((pipeline.registry.path / "models" / name / "1").read_bytes())
    stored += b"".join(path.read_bytes() for path in pipeline.registry.path.glob("receipts/*"))
    assert result.source.encode() in stored
    assert "SECRET" not in repr([stored, result, [*map(vars, caplog.records)]])


@pytest.mark.parametrize("file", ["/m.onnx", "/m.onnx.data"])
async def test_every_url_is_vetted_before_it_is_requested(site, other_site, tmp_path, results_of, file):
    site.put(add_model(tmp_path / "m.onnx", external=True).parent)
    site.script[file] = [status(302, Location=f"{other_site.url}/blob?SECRET")]
    asked = []

    def allow(url):
        asked.append(url)
        return url.startswith(f"{site.url}/")

    [result] = await results_of(f"{site.url}/m.onnx?SECRET", allow_url=allow)
    assert (result.error.code, other_site.requests) == ("url-refused", [])
    assert asked == [*(site.url + request.path for request in site.requests), f"{other_site.url}/blob"]


async def test_what_is_no_model_is_refused_before_its_end(site, results_of):
    site.files["/page.onnx"] = b"<html>" * 100_000
    ended = []
    site.script["/page.onnx"] = [lambda handler: ended.append(site.stalled(handler))]
    [result] = await results_of(f"{site.url}/page.onnx")
    assert (result.error.code, ended) == ("not-onnx", [])


async def test_data_files_come_while_the_model_does(pipeline, site, tmp_path, digest_of):
    path = with_location(tmp_path / "m.onnx", "m.onnx.data", padding=4 << 20)
    site.put(tmp_path)
    overlapped = []
    site.script["/m.onnx"] = [lambda h: h.serve(midway=lambda: overlapped.append(site.go.wait(60)))]
    site.script["/m.onnx.data"] = [lambda handler: handler.serve(midway=site.go.set)]
    assert (await pipeline.add(f"{site.url}/m.onnx")).digest == await digest_of(path)
    assert overlapped == [True]


async def test_slow_downloads_are_bounded_hold_no_worker_and_can_be_cancelled(pipeline, site, tmp_path):
    site.put((path := add_model(tmp_path / "m.onnx", rows=ROWS)).parent)
    site.script["/m.onnx"] = [site.stalled] * 20
    async with anyio.create_task_group() as tasks:
        for index in range(20):
            tasks.start_soon(pipeline.add, f"{site.url}/m.onnx", f"slow/{index}")
        await until(lambda: len(site.requests) >= 4 * pipeline.jobs)
        assert (await pipeline.add(path, "quick")).status == "published"
        assert len(site.requests) == 4 * pipeline.jobs
        tasks.cancel_scope.cancel()
    assert not [folder for folder in debris(pipeline.registry.path) if (folder / "source").exists()]
