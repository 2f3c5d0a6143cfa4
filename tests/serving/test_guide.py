"""The application of docs/guides/serving.md, under a stream of requests."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx2
import numpy as np
import pytest

import ingest
from tests.support.buckets import BUCKET, free_port, make_bucket, minio, s3_variables
from tests.support.manual import examples
from tests.support.registries import add, layers, save, square
from tests.support.running import PATIENCE, environment, wait_until

SIDE = 600
ROW = np.arange(SIDE, dtype=np.float32)[None] / SIDE


def seeds_of(version):
    """Two weights each, so that a mixture of versions would give another output."""
    return version, 10 + version


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("TEST_MINIO"), reason="TEST_MINIO names no server to stop")
def test_no_request_fails_through_promotions_rollbacks_and_an_outage(tmp_path, monkeypatch):
    def ask():
        with httpx2.Client(timeout=PATIENCE, trust_env=False) as client:
            while not is_over.is_set():
                answers.append(client.post(url, json={"rows": ROW.tolist()}).raise_for_status().json())

    def wait_for_answers(version):
        """So many in a row that each client has had some."""

        def have_come():
            assert not any(client.done() and client.result() for client in clients)
            return [each["version"] for each in answers[start:][-20:]] == [version] * 20

        start = len(answers)
        wait_until(have_come)

    def is_up():
        assert server.poll() is None, log.read_text()
        with suppress(httpx2.ConnectError):
            return httpx2.get(url.replace("predict", "ready"), trust_env=False).is_success

    def promote(version):
        return registry.alias(
            add(registry, layers(*seeds_of(version), side=SIDE), "model").manifest.ref, "prod"
        )

    answers, is_over, log = [], threading.Event(), tmp_path / "log"
    url = f"http://127.0.0.1:{(port := free_port())}/predict"
    with examples("docs/guides/serving.md", tmp_path) as page, ExitStack() as bucket, ExitStack() as stack:
        (tmp_path / "app.py").write_text(page.code("python"))
        make_bucket(address := bucket.enter_context(minio(os.environ["TEST_MINIO"], tmp_path)))
        for name, value in s3_variables(address).items():
            monkeypatch.setenv(name, value)
        registry = ingest.Registry(f"s3://{BUCKET}/registry")
        promote(1)
        command = [sys.executable, "-m", "uvicorn", "app:app", "--port", str(port), "--no-access-log"]
        variables = environment(
            ONNX_INGEST_REGISTRY=registry.url, ONNX_INGEST_CACHE_DIR=str(tmp_path / "own")
        )
        output = stack.enter_context(log.open("w"))
        server = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=variables, stderr=output))
        stack.callback(server.kill)
        wait_until(is_up)
        pool = stack.enter_context(ThreadPoolExecutor(3))
        stack.callback(is_over.set)
        clients = [pool.submit(ask) for _ in range(3)]
        wait_for_answers(1)
        promote(2)
        wait_for_answers(2)
        registry.rollback("model", "prod", expect=2)
        wait_for_answers(1)

        bucket.close()
        wait_until(lambda: "cannot follow" in log.read_text())
        wait_for_answers(1)
        bucket.enter_context(minio(os.environ["TEST_MINIO"], tmp_path, address))
        promote(3)
        wait_for_answers(3)
        save(layers(*seeds_of(4), side=SIDE), tmp_path / "better.onnx")
        page.sh(ONNX_INGEST_REGISTRY=registry.url)
        wait_for_answers(3)

        is_over.set()
        assert [client.result() for client in clients] == [None] * 3
        server.terminate()
        server.wait(PATIENCE)
        manifests = registry.versions("model")
    assert "following model@prod again" in log.read_text() and "Traceback" not in log.read_text()
    for manifest in manifests:
        first, second = (square(seed, SIDE) for seed in seeds_of(manifest.version))
        for answer in (each for each in answers if each["version"] == manifest.version):
            assert answer["digest"] == manifest.digest
            np.testing.assert_allclose(answer["output"], ROW @ first @ second, atol=1e-3)
