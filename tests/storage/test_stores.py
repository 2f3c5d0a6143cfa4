"""Where S3, Google Cloud Storage and Azure differ: rival uploads, refusals and caches."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ingest
from ingest.net.clouds import obstore_for
from ingest.net.urls import BucketUrl
from tests.support.azurite import connection_string
from tests.support.buckets import Proxy, running
from tests.support.registries import add, layers, original, refused, save
from tests.support.running import PATIENCE
from tests.support.web import serving

LARGE = np.random.default_rng(0).bytes(18 << 20)  # goes up in parts
LARGE_SIDE = 2200  # of a square tensor that does


@pytest.fixture(params=["bucket", "azurite", "gcs"])
def registry(request):
    return request.getfixturevalue(f"in_{request.param}")


@pytest.fixture
def azure_proxy(in_azurite, azurite, monkeypatch):
    with running(server := Proxy(azurite)) as address:
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(address))
        yield server


@pytest.fixture
def site(monkeypatch):
    """Plays S3 and Azure."""
    with serving() as site:
        monkeypatch.setenv("AWS_ENDPOINT_URL", site.url)
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"AccountKey=a2V5;BlobEndpoint={site.url}")
        yield site


def storage_at(url):
    return ingest.Registry(url).repository.storage


def test_writers_race_for_a_large_tensor_and_gc_keeps_it(registry, tmp_path):
    def publish(name):
        start.wait(PATIENCE)
        return add(ingest.Registry(registry.url), proto, name).manifest.ref

    proto, start = layers(1, side=LARGE_SIDE), threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(publish, "abc")) == ["a@1", "b@1", "c@1"]
    add(registry, layers(2, side=600), "a")
    registry.alias("b", "prod")
    for ref in ("a@2", "a@1"):
        registry.remove(ref)
    assert (registry.gc().arrays, registry.verify().ok) == (1, True)
    assert original(ingest.Registry(registry.url, cache_dir=tmp_path), "b@prod") == proto.SerializeToString()
    assert (add(registry, proto, "d").new_bytes, registry.repository.storage.names("staging")) == (0, [])


async def test_a_prefix_is_a_source(registry, tmp_path):
    storage, path = registry.repository.storage, save(layers(1), tmp_path / "in/m.onnx", "m.data")
    for file in path.parent.iterdir():
        storage.put(f"zoo/{file.name}", file.read_bytes())
    async with ingest.Pipeline(tmp_path / "local", jobs=1) as pipeline:
        results = [await pipeline.add(source) for source in (f"{registry.url}/zoo", path)]
    assert [(result.name, result.status) for result in results] == [("m", "published"), ("m", "unchanged")]


def test_no_object_may_be_served_from_a_cache(registry):
    storage, store = registry.repository.storage, obstore_for(BucketUrl.parse(registry.url)).single
    storage.put("plain", b"")
    storage.put_if_absent("conditional", b"")
    storage.put_stream("large", lambda: [LARGE], len(LARGE))
    heads = [store.get(key, options={"head": True}) for key in ("plain", "conditional", "large")]
    assert [head.attributes.get("Cache-Control") for head in heads] == ["no-cache"] * 3


@pytest.mark.parametrize(("rivals", "commits"), [(LARGE, 2), (LARGE[::-1], 3)], ids=["same", "other bytes"])
def test_on_azure_a_rival_that_finishes_first_fails_no_upload(in_azurite, azure_proxy, rivals, commits):
    def rival_first(method, key):
        if "comp=blocklist" in key:
            azure_proxy.before = lambda method, key: None
            storage_at(in_azurite.url).put_stream("d/k", lambda: [rivals], len(rivals))

    azure_proxy.before, storage = rival_first, in_azurite.repository.storage
    tag = storage.put_stream("d/k", lambda: [LARGE], len(LARGE))
    assert sum("comp=blocklist" in key for _, key in azure_proxy.requests) == commits
    assert (storage.tagged("d"), storage.get("d/k") == LARGE) == ([("d/k", len(LARGE), tag, True)], True)


def test_an_upload_whose_last_answer_is_lost_has_succeeded(in_bucket, proxy):
    answers, storage = ["drop"], in_bucket.repository.storage
    proxy.after = lambda method, key: (
        answers.pop() if method == "POST" and "uploadId" in key and answers else None
    )
    tag = storage.put_stream("d/k", lambda: [LARGE], len(LARGE))
    assert (answers, storage.tagged("d"), storage.get("d/k") == LARGE) == (
        [],
        [("d/k", len(LARGE), tag, True)],
        True,
    )


def test_a_store_may_drop_the_connection_after_each_put_that_it_refuses(in_bucket, proxy):
    storage = in_bucket.repository.storage
    assert storage.put_if_absent("k", b"first")
    proxy.before = lambda method, key: "drop" if (proxy.requests[-2][0], method) == ("PUT", "GET") else None
    assert (storage.put_if_absent("k", b"rival"), storage.get("k")) == (False, b"first")


@pytest.mark.parametrize("content", [b"small", LARGE], ids=["small", "large"])
def test_on_gcs_a_name_that_is_too_busy_is_written_only_if_it_must_be(in_gcs, gcs_mock, content):
    storage = in_gcs.repository.storage
    tag = storage.put_stream("d/k", lambda: [content], len(content))
    gcs_mock.is_throttled = lambda key: True
    assert storage.put_stream("d/k", lambda: [content], len(content)) == tag
    with refused("unwritable", "429"):
        storage.put("d/k", b"other")


def test_on_gcs_every_change_outlasts_a_throttled_try(in_gcs, gcs_mock):
    def every_other(key):
        throttled.symmetric_difference_update([key])
        return key in throttled

    throttled, gcs_mock.is_throttled = set(), every_other
    for seed in (1, 2):
        in_gcs.alias(add(in_gcs, layers(seed)).manifest.ref, "prod")
    in_gcs.remove("m@1")
    assert (in_gcs.gc().arrays, in_gcs.verify().ok) == (1, True)
    assert [manifest.ref for manifest in in_gcs.list(all_versions=True)] == ["m@2"]


@pytest.mark.parametrize("code", ["RequestTimeout", "IncompleteBody"])
@pytest.mark.parametrize("put", ["put", "put_if_absent"])
def test_a_put_that_s3_did_not_get_whole_is_sent_again(site, put, code):
    def refuse(handler):
        handler.answer(400, body=f"<Error><Code>{code}</Code></Error>".encode())

    site.script["/b/k"], site.files["/b/k"] = [refuse], b"old"
    getattr(storage_at("s3://b"), put)("k", b"new")
    assert [request.body for request in site.requests if request.body] == [b"new"] * 2


def s3_batch(code):
    failure = f"<Error><Key>k</Key><Code>{code}</Code><Message>SECRET</Message></Error>"
    return lambda handler: handler.answer(200, body=f"<DeleteResult>{failure}</DeleteResult>".encode())


def azure_batch(status):
    part = f"--x\r\nContent-ID: 0\r\n\r\nHTTP/1.1 {status} SECRET\r\nServer: test\r\n\r\n\r\n--x--\r\n"
    return lambda handler: handler.answer(202, {"Content-Type": "multipart/mixed; boundary=x"}, part.encode())


@pytest.mark.parametrize(
    ("scheme", "answer", "code", "words", "tries"),
    [
        ("s3", s3_batch("AccessDenied"), "access-denied", "403", 1),
        ("s3", s3_batch("InvalidRequest"), "unwritable", "cannot be deleted .InvalidRequest", 1),
        ("s3", s3_batch("SlowDown"), "unwritable", "503", 10),
        ("az", azure_batch(403), "access-denied", "403", 1),
        ("az", azure_batch(409), "unwritable", "cannot be deleted .409", 1),
        ("az", azure_batch(500), "unwritable", "500", 10),
    ],
)
def test_a_delete_that_fails_in_a_batch_has_its_cause(site, scheme, answer, code, words, tries):
    site.script["/b"] = [answer] * 20
    with refused(code, f"^(?!.*SECRET).*{words}"):
        storage_at(f"{scheme}://b").delete("k")
    assert len(site.requests) == tries
