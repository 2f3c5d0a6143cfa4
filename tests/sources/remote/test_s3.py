import itertools

import anyio
import boto3
import pytest
from moto.server import ThreadedMotoServer

from ingest.net import clouds
from ingest.sources.remote.clients import Clients
from tests.support.bundles import make_bundle
from tests.support.running import add_model
from tests.support.web import cut, status

pytestmark = pytest.mark.asyncio(loop_scope="module")

BUCKETS = (f"bucket-{number}" for number in itertools.count())
"""A pipeline keeps a bucket's client, so each test takes a new one."""


@pytest.fixture(scope="module")
def moto():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(moto, monkeypatch):
    variables = {"ENDPOINT_URL": moto, "ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "SECRET"}
    for name, value in {**variables, "REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    return next(BUCKETS)


@pytest.fixture
def upload(bucket, moto):
    client = boto3.Session().client("s3", endpoint_url=moto)
    client.create_bucket(Bucket=bucket)
    client.put_object(Bucket=bucket, Key="zoo/")

    def put(folder):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            client.put_object(Bucket=bucket, Key=str(path.relative_to(folder)), Body=path.read_bytes())

    return put


@pytest.mark.parametrize(
    ("key", "files"),
    [
        ("", {"zoo/a": "zoo/a.onnx", "zoo/deep/b é+%20#": "zoo/deep/b é+%20#.ONNX", "zoo2/c": "zoo2/c.onnx"}),
        ("/zoo", {"a": "zoo/a.onnx", "deep/b é+%20#": "zoo/deep/b é+%20#.ONNX"}),
        ("/zoo/a.onnx", {"a": "zoo/a.onnx"}),
        ("/zoo/other.bin", {"other": "zoo/other.bin"}),
    ],
)
async def test_a_url_names_a_bucket_a_prefix_or_an_object(
    bucket, upload, tmp_path, monkeypatch, results_of, digest_of, key, files
):
    monkeypatch.setattr(clouds, "_PAGE", 2)
    for seed, file in enumerate(["zoo/a.onnx", "zoo/deep/b é+%20#.ONNX", "zoo/other.bin", "zoo2/c.onnx"]):
        add_model(tmp_path / file, seed, external=True)
    upload(tmp_path)
    results = await results_of(f"s3://{bucket}{key}")
    expected = [
        (name, f"s3://{bucket}/{file}", await digest_of(tmp_path / file)) for name, file in files.items()
    ]
    assert [(result.name, result.source, result.digest) for result in results] == expected


@pytest.mark.parametrize(
    ("url", "code"),
    [
        ("s3://{}/none.onnx", "not-found"),
        ("s3://{}/none", "not-found"),
        ("s3://{}/zoo/", "not-found"),
        ("s3://{}-none", "not-found"),
        ("s3://{}/a/../m.onnx", "invalid-url"),
        ("s3://{}/m.onnx", "external-data-missing"),
    ],
)
async def test_what_is_not_there(bucket, upload, tmp_path, results_of, url, code):
    add_model(tmp_path / "m.onnx", external=True)
    (tmp_path / "m.onnx.data").unlink()
    upload(tmp_path)
    [result] = await results_of(url.format(bucket))
    assert result.error.code == code


async def test_only_what_changed_is_downloaded_again(pipeline, bucket, upload, tmp_path):
    outcomes = []
    for run, seed in enumerate([1, 1, 2]):
        upload(add_model(tmp_path / str(run) / "m.onnx", seed, external=True).parent)
        result = await pipeline.add(f"s3://{bucket}/m.onnx", "again")
        outcomes.append((result.version, result.skipped))
    assert outcomes == [(1, False), (1, True), (2, False)]


async def test_objects_are_vetted(bucket, upload, tmp_path, results_of):
    upload(add_model(tmp_path / "m.onnx", external=True).parent)
    [result] = await results_of(f"s3://{bucket}", allow_url=lambda url: not url.endswith(".data"))
    assert result.error.code == "url-refused"


@pytest.mark.parametrize("rows", [1000, 1], ids=["resumed", "shrunk"])
async def test_a_broken_download_is_retried(pipeline, bucket, site, tmp_path, monkeypatch, digest_of, rows):
    monkeypatch.setenv("AWS_ENDPOINT_URL", site.url)
    site.put(add_model(tmp_path / "old/m.onnx", rows=1000).parent, f"/{bucket}/")
    new = add_model(tmp_path / "new/m.onnx", rows=rows)
    site.script[f"/{bucket}/m.onnx"] = [
        status(503),
        cut(1_500_000),
        lambda handler: (site.put(new.parent, f"/{bucket}/"), handler.serve()),
    ]
    assert (await pipeline.add(f"s3://{bucket}/m.onnx")).digest == await digest_of(new)
    assert "range" in site.requests[2].headers


@pytest.mark.parametrize("key", ["m.onnx", ""])
@pytest.mark.parametrize(
    ("answer", "code", "words"),
    [(403, "access-denied", "403"), (400, "download-failed", "400"), (301, "download-failed", "AWS_REGION")],
)
async def test_a_refusal_is_not_quoted(bucket, site, monkeypatch, results_of, key, answer, code, words):
    monkeypatch.setenv("AWS_ENDPOINT_URL", site.url)
    for path in (f"/{bucket}/m.onnx", f"/{bucket}"):
        site.script[path] = [lambda handler: handler.answer(answer, body=b"<Error>SECRET</Error>")]
    [result] = await results_of(f"s3://{bucket}/{key}")
    assert (result.error.code, len(site.requests)) == (code, 1)
    assert words in result.error.message
    assert "SECRET" not in result.error.message


@pytest.mark.parametrize(
    ("answer", "cause", "code", "words"),
    [
        (403, "InvalidObjectState", "download-failed", "Glacier"),
        (400, "ExpiredToken", "access-denied", "expired"),
        (403, "RequestTimeTooSkewed", "access-denied", "clock"),
        (404, "NoSuchBucket", "not-found", "bucket that does not exist"),
        (407, "", "access-denied", "proxy"),
    ],
)
@pytest.mark.parametrize("key", ["m.onnx", ""])
async def test_a_refusal_has_its_cause(
    bucket, site, monkeypatch, results_of, key, answer, cause, code, words
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", site.url)
    body = f"<Error><Code>{cause}</Code></Error>".encode()
    for path in (f"/{bucket}/m.onnx", f"/{bucket}"):
        site.script[path] = [lambda handler: handler.answer(answer, body=body)] * 5
    [result] = await results_of(f"s3://{bucket}/{key}")
    assert (result.error.code, words in result.error.message) == (code, True)


@pytest.mark.parametrize("key", ["zoo/logs//run.txt", "zoo/a/./b", "zoo/odd//n.onnx"])
async def test_an_odd_key_fails_the_listing_and_is_named(bucket, upload, moto, tmp_path, results_of, key):
    upload(add_model(tmp_path / "zoo/good/m.onnx").parents[2])
    boto3.client("s3", endpoint_url=moto).put_object(Bucket=bucket, Key=key, Body=b"?")
    [result] = await results_of(f"s3://{bucket}/zoo")
    assert (result.error.code, key in result.error.message) == ("invalid-url", True)
    assert [result.error for result in await results_of(f"s3://{bucket}/zoo/good")] == [None]


async def test_an_empty_folder_is_no_file(bucket, upload, moto):
    for key in ("zoo/empty file", "zoo/empty folder/", "zoo/full/", "zoo/full/empty"):
        boto3.client("s3", endpoint_url=moto).put_object(Bucket=bucket, Key=key)
    folder = await anyio.to_thread.run_sync(Clients().listing, f"s3://{bucket}/zoo/", None)
    assert [member.path for member in folder.files] == ["empty file", "full/empty"]


@pytest.mark.parametrize("key", ["m.onnx", ""])
async def test_a_request_is_tried_five_times(bucket, site, monkeypatch, results_of, key):
    monkeypatch.setenv("AWS_ENDPOINT_URL", site.url)
    site.script[f"/{bucket}/{key}".rstrip("/")] = [status(503)] * 30
    [result] = await results_of(f"s3://{bucket}/{key}")
    assert (result.error.code, "503" in result.error.message) == ("download-failed", True)
    assert len(site.requests) == 5


async def test_a_listing_that_breaks_off_has_each_object_once(bucket, site, monkeypatch):
    def page(key, following="", missing=0):
        item = f"<Key>{key}</Key><Size>1</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
        body = f"<ListBucketResult><Contents>{item}</Contents>{following}</ListBucketResult>".encode()
        return lambda handler: handler.answer(200, {"Content-Length": len(body) + missing}, body)

    monkeypatch.setenv("AWS_ENDPOINT_URL", site.url)
    monkeypatch.setattr(clouds, "_PAGE", 1)
    first = page("a", "<NextContinuationToken>next</NextContinuationToken>")
    site.script[f"/{bucket}"] = [first, page("b", missing=9), first, status(503), page("b")]
    folder = await anyio.to_thread.run_sync(Clients().listing, f"s3://{bucket}", None)
    assert ([member.path for member in folder.files], len(site.requests)) == (["a", "b"], 5)


async def test_a_prefix_is_listed_whole(bucket, upload, tmp_path):
    (add_model(tmp_path / "zoo/onnx/m.onnx").parent.parent / "config.json").write_text("{}")
    upload(tmp_path)
    folder = await anyio.to_thread.run_sync(Clients().listing, f"s3://{bucket}/zoo/", None)
    assert (folder.source, folder.name) == (f"s3://{bucket}/zoo", "zoo")
    assert [member.path for member in folder.files] == ["config.json", "onnx/m.onnx"]
    assert (folder.files[0].size, folder.files[0].version) == (2, await folder.files[0].file.version())


async def test_a_prefix_holds_bundles(pipeline, bucket, upload, tmp_path, results_of):
    async def added(**patterns):
        return await results_of(f"s3://{bucket}/zoo", bundle=True, prefix=bucket, **patterns)

    first, second = (make_bundle(tmp_path / "zoo" / name) for name in ("a", "deep/b"))
    upload(tmp_path)
    digest = (await pipeline.add(first, "bundle", bundle=True)).digest
    assert [(r.name, r.digest) for r in await added()] == [(f"{bucket}/{n}", digest) for n in ("a", "deep/b")]
    (second / "tokenizer.json").write_text("{}")
    upload(tmp_path)
    assert [(result.skipped, result.version) for result in await added()] == [(True, 1), (False, 2)]
    [result] = await added(include="a/onnx/twin.onnx")
    assert list(pipeline.registry.open(result.name).files) == ["onnx/decoder.onnx.data", "onnx/twin.onnx"]
    (first / "encoder.onnx").write_text("<html>")
    upload(tmp_path)
    assert "a: encoder.onnx: " in (await added())[0].error.message


async def test_a_loose_model_beside_bundles_is_ambiguous(bucket, upload, tmp_path, results_of):
    for path in ("loose.onnx", "a/m.onnx"):
        add_model(tmp_path / "zoo" / path)
    upload(tmp_path)
    [result] = await results_of(f"s3://{bucket}/zoo", bundle=True)
    assert result.error.code == "invalid-option" and "both loose.onnx and a/m.onnx" in result.error.message
    [result] = await results_of(f"s3://{bucket}/zoo", bundle=True, name=bucket)
    assert result.status == "published"


async def test_what_lies_beside_the_models_is_listed(pipeline, bucket, upload, tmp_path):
    add_model(tmp_path / "zoo/b é+%20#/m.onnx", external=True)
    for path in ("README", "m.tmp.onnx"):
        (tmp_path / "zoo" / path).write_text("x")
    upload(tmp_path)
    for is_skipped in (False, True):
        async with pipeline.add_many(f"s3://{bucket}/zoo", prefix=bucket) as results:
            assert [result.skipped async for result in results] == [is_skipped]
        assert results.left_out == [f"s3://{bucket}/zoo/{path}" for path in ("README", "m.tmp.onnx")]
