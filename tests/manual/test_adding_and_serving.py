"""The examples on the pages about adding models and about the service."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from gzip import compress

import boto3
import pytest
from blake3 import blake3
from starlette.testclient import TestClient

from tests.service.test_webhooks import SECRET, receiving
from tests.support import web
from tests.support.buckets import BUCKET, KEY, free_port, s3_server, s3_variables  # noqa: F401
from tests.support.buckets import SECRET as BUCKET_SECRET
from tests.support.clouds import no_cloud_settings  # noqa: F401
from tests.support.manual import examples, shell_variables
from tests.support.models import model
from tests.support.registries import add, layers, refused, save, tree
from tests.support.running import PATIENCE, rows_of, run_cli, wait_until
from tests.support.serving import Served, refusal, serving, tar_of
from workers.config import load_settings

pytestmark = pytest.mark.slow


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"there is no `{program}` on PATH")


@contextmanager
def in_background(script, folder, **variables):
    """Runs an example that does not end by itself, and gives its stdout."""
    settings = {"cwd": folder, "env": shell_variables(**variables), "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["sh", "-ec", script], start_new_session=True, **settings) as shell:
        try:
            yield shell.stdout
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)
            shell.communicate(timeout=PATIENCE)


def settings_from(text, folder):
    (file := folder / "config.toml").write_text(text)
    return load_settings(file, environ={})


def names_in(registry):
    return [manifest.name for manifest in registry.list()]


def make_t5(folder):
    save(layers(1), folder / "t5-small/encoder_model.onnx")
    save(layers(2), folder / "t5-small/decoder_model.onnx")
    (folder / "t5-small/tokenizer.json").write_text("{}")
    return folder / "t5-small"


def test_the_command_line(folder):
    with examples("docs/cli.md", folder) as page:
        assert "float32[batch, 3, 8, 8]" in page.sh()
        shown = json.loads(page.code("json"))
    [row] = rows_of(run_cli(folder, "add", shown["source"], "--json").stdout)
    assert shown | {"digest": row["digest"]} == row
    assert (folder / "out.onnx").exists()


def test_the_configuration(folder):
    with examples("docs/configuration.md", folder) as page:
        settings = settings_from(page.code("toml"), folder)
    assert (settings.jobs, settings.dims, settings.limits.seconds) == (8, {"batch": 1}, 900)


def test_adding_a_folder_and_a_bundle(folder, registry):
    save(layers(0), folder / "zoo/checkpoints/early.onnx")
    files = tree(make_t5(folder))
    with examples("docs/adding.md", folder) as page:
        page.sh(0)
        page.sh(1)
        page.python()
    assert names_in(registry) == ["t5-small", "team/other"]
    assert tree(folder / "back") == files and tree(folder / "out").keys() == files.keys()


@needs("zcat")
def test_remote_sources(folder, registry, s3_server):  # noqa: F811
    content, commit = layers(0).SerializeToString(), "1" * 40
    repository, path = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
    session = boto3.Session(KEY, BUCKET_SECRET, region_name="us-east-1")
    for key in ("zoo/a.onnx", "zoo/checkpoints/b.onnx"):
        session.client("s3", endpoint_url=f"http://{s3_server}").put_object(
            Bucket=BUCKET, Key=key, Body=content
        )
    (folder / "net.onnx.gz").write_bytes(compress(content))
    with web.serving() as hub, examples("docs/remote.md", folder) as page:
        listing = {"sha": commit, "siblings": [{"rfilename": path}]}
        hub.files[f"/api/models/{repository}/revision/main"] = json.dumps(listing).encode()
        hub.files[f"/{repository}/resolve/{commit}/{path}"] = content
        page.sh(HF_ENDPOINT=hub.url, HF_TOKEN="hf_none", **s3_variables(s3_server))
    assert names_in(registry) == [f"{repository}/onnx/model_quantized", "a", "net"]


def test_watching(folder, registry):
    save(layers(0), folder / "incoming/first.onnx")
    with examples("docs/watch.md", folder) as page:
        page.python()
        with in_background(page.code("sh"), folder):
            wait_until(lambda: names_in(registry) == ["first", "team/first"])


def test_the_policy(folder, registry):
    with examples("docs/policy.md", folder) as page:
        policy = settings_from(page.code("toml"), folder).policy
    with refused("policy", "max_opset"):
        add(registry, model("g (float[2] x) => (float[2] y) { y = Relu(x) }", 18), policy=policy)


def test_the_service(folder, monkeypatch):
    with examples("docs/service.md", folder) as page:
        (folder / "service.toml").write_text(page.code("toml"))
        variables = {
            "ONNX_INGEST_CONFIG": "service.toml",
            "ONNX_INGEST_SERVICE_PORT": "0",
            "CI_TOKEN": "secret",
        }
        with (
            in_background(page.code("sh"), folder, **variables) as output,
            Served(output.readline().split()[-1], folder, token="secret") as served,
        ):
            assert served.get("/v1/whoami").json() == {"name": "ci", "role": "write"}
            served.publish("m", layers(0))
        monkeypatch.chdir(folder)
        exec(page.code("python"), names := {})
    with TestClient(names["app"], "http://platform.example") as client:
        assert client.get("/ingest/v1/models").json()["total"] == 1


@needs("curl")
def test_the_http_api(folder, registry):
    save(layers(0, side=128), folder / "model.onnx")
    save(layers(1), folder / "big.onnx", "big.onnx.data")
    files = tree(make_t5(folder))
    with serving(folder) as served, examples("docs/http-api.md", folder) as page:
        assert '"published"' in page.sh(0, URL=served.url)
        page.sh(1, URL=served.url)
        [upload] = json.loads(page.sh(2, URL=served.url))["uploads"]
        assert upload["members"] == {"model.onnx": 0, "w.bin": 1}
        assert '"published"' in page.sh(3, URL=served.url)

        listed = json.loads(page.code("json"))
        members = tree(save(layers(2), folder / "listed/model.onnx", "data/w.bin").parent)
        for file in listed:
            file["size"] = len(members[file["path"]])
        listed[0]["digest"] = blake3(members["model.onnx"]).hexdigest()
        archive = tar_of(*members.items(), ("list", json.dumps(listed).encode()))
        assert served.outcome(served.upload("listed", archive, params={"list": "list"}))["error"] is None
        wait_until(lambda: all(job["finished"] for job in served.get("/v1/jobs").json()["jobs"]))
    assert names_in(registry) == ["big", "listed", "t5-small", "team/model", "team/model-q8"]
    assert registry.aliases("big") == {"prod": 1} and registry.open("t5-small").files.keys() == files.keys()
    assert add(registry, folder / "out.onnx").manifest.nodes == 1


def test_webhooks(folder, registry):
    messages = []
    add(registry, layers(0))
    with (
        receiving(lambda message: messages.append(message) or 204) as receiver,
        examples("docs/webhooks.md", folder) as page,
    ):
        table, shown = page.code("toml"), json.loads(page.code("json"))
        [hook] = settings_from(table, folder).service.webhooks
        (folder / "hook.toml").write_text(table.replace(hook.url, receiver.url))
        with serving(folder, "--config", "hook.toml", variables={hook.env: SECRET}):
            registry.alias("m", "prod")
            [sent] = wait_until(lambda: messages)
    assert (sent["type"], [*sent], [*sent["data"]]) == (shown["type"], [*shown], [*shown["data"]])


@needs("jq")
def test_the_ci_guide_deploys_what_it_built_and_stops_on_a_refusal(folder, registry):
    def build(content, status=0):
        (folder / "build/ranker/model.onnx").write_bytes(content)
        page.sh(0, status=status, GIT_SHA="abc")

    (folder / "build/ranker").mkdir(parents=True)
    with examples("docs/guides/ci.md", folder) as page:
        build(layers(1).SerializeToString())
        registry.alias("team/ranker", "prod")
        build(built := layers(2).SerializeToString())
        add(registry, layers(3), "team/ranker")
        build(b"<html>", status=1)
        page.sh(1, RELEASE="r1")
        assert (folder / "releases/r1/model.onnx").read_bytes() == built
        page.sh(2)
    assert [entry.version for entry in registry.log("team/ranker") if entry.alias == "prod"] == [1, 2, 1]
    assert registry.aliases("team/ranker") == {"prod": 1, "staging": 2}


@needs("openssl")
def test_the_service_guide(folder, s3_server):  # noqa: F811
    variables = {"ONNX_INGEST_SERVICE_PORT": "0", **s3_variables(s3_server)}
    with (
        examples("docs/guides/service.md", folder) as page,
        in_background(page.code("sh"), folder, **variables) as output,
    ):
        token, url = output.readline().strip(), output.readline().split()[-1]
        with Served(url, folder) as stranger:
            assert refusal(stranger.get("/v1/models")) == (401, "unauthorized")
        added = run_cli(folder, "add", "model.onnx", "--registry", url, "--json", ONNX_INGEST_TOKEN=token)
    assert [row["status"] for row in rows_of(added.stdout)] == ["published"]


def test_the_zoo_guide(folder):
    (folder / "zoo/ocr").mkdir()
    shutil.copy(folder / "model.onnx", folder / "zoo/ocr/det.onnx")
    with examples("docs/guides/zoo.md", folder) as page:
        assert "ocr/det" in page.sh(0)
        answers = page.sh(1)
        assert "2 of 2 models would export" in answers and "x: float32[batch, 3, 8, 8]" in answers
        page.sh(2)
    assert len((folder / "zoo.csv").read_text().splitlines()) == 3
    assert (folder / "back.onnx").read_bytes() == (folder / "model.onnx").read_bytes()
