"""`timeout` ends a call that makes no progress, and no other."""

import asyncio
import itertools
import pickle
import socket
import threading
import time
from contextlib import contextmanager

import pytest

import ingest
from ingest.net.deadlines import Timeout
from ingest.net.retry import Backoff, TransientError
from tests.support.buckets import s3_variables
from tests.support.registries import add, layers, original, refused
from tests.support.relay import relaying
from tests.support.running import run_cli, wait_until
from tests.support.serving import PLUGIN, TOKEN, block, serving

pytestmark = pytest.mark.slow

TIMEOUT = 0.3
CALLS = {
    "aliases": lambda registry, out: registry.aliases("m"),
    "alias": lambda registry, out: registry.alias("m", "prod"),
    "rows": lambda registry, out: registry.rows(on_error=print),
    "export": lambda registry, out: registry.open("m").export(out / "m.onnx"),
    "add": lambda registry, out: add(registry, layers(3, 4, side=600)),
    "verify": lambda registry, out: registry.verify(),
}


@contextmanager
def silent_server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


@pytest.mark.parametrize("answered", [0, 4])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_bucket_that_falls_silent_is_unavailable(in_bucket, proxy, tmp_path, call, answered):
    add(in_bucket, layers(1, 2, side=600))
    (out := tmp_path / "out").mkdir()
    requests = itertools.count()
    with proxy.hanging(lambda *_: next(requests) >= answered), refused("unavailable"):
        call(ingest.Registry(in_bucket.url, timeout=TIMEOUT), out)
    assert (list(out.iterdir()), in_bucket.verify().ok) == ([], True)


@pytest.mark.parametrize("url", ["s3://models/registry", "http://{}"])
def test_the_setting_reaches_commands_and_python(tmp_path, monkeypatch, url):
    with silent_server() as address:
        for name, value in {**s3_variables(address), "ONNX_INGEST_TIMEOUT": str(TIMEOUT)}.items():
            monkeypatch.setenv(name, value)
        registry = pickle.loads(pickle.dumps(ingest.Registry(url := url.format(address))))
        with refused("unavailable", r"no progress for 0\.3 s"):
            registry.aliases("m")
        (tmp_path / "c.toml").write_text("timeout = 0.2")
        run = run_cli(tmp_path, "list", "--registry", url, "--config", "c.toml")
    assert (run.returncode, "no progress for 0.2 s" in run.stderr) == (1, True)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), "soon", True])
def test_a_wrong_timeout_is_refused(tmp_path, timeout):
    with refused("invalid-option", "timeout must be a number of seconds"):
        ingest.Registry(tmp_path, timeout=timeout)


def test_the_pauses_between_tries_count():
    def attempt():
        raise TransientError("busy", retry_after=300)

    with refused("unavailable", "busy"):
        Backoff("it", ingest.Code.UNWRITABLE, timeout=Timeout(TIMEOUT)).retry(attempt)


def test_an_outage_shortens_the_next_waits_until_the_server_answers():
    def request(wait):
        return Backoff("it", timeout=timeout).retry(wait)

    timeout, answer = Timeout(1.5), threading.Event()
    with refused("unavailable", r"no progress for 1\.5 s: it does not answer"):
        request(answer.wait)
    with refused("unavailable", "still does not answer"):
        request(answer.wait)
    answer.set()
    wait_until(lambda: timeout.outage_until is None)  # a request that was left has been answered
    with refused("unavailable", r"no progress for 1\.5 s: it does not answer"):
        request(lambda: time.sleep(10))


def test_the_time_to_make_an_uploads_chunks_does_not_count():
    backoff = Backoff("it", timeout=Timeout(TIMEOUT))
    assert (
        backoff.retry(lambda: [*backoff.deadline.sending(map(time.sleep, [2 * TIMEOUT] * 2))]) == [None] * 2
    )


@pytest.mark.parametrize("kind", ["bucket", "service"])
def test_a_slow_download_and_a_slow_reader_outlast_the_timeout(
    s3_server, in_bucket, served, monkeypatch, kind
):
    proto = layers(1, side=1200)
    direct = in_bucket if kind == "bucket" else ingest.Registry(served.registry)
    add(direct, proto)
    with relaying(f"http://{s3_server}" if kind == "bucket" else served.url) as relay:
        relay.alter = lambda way, data: time.sleep(0.05 * (len(data) > 10_000)) or data
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        registry = ingest.Registry(direct.url if kind == "bucket" else relay.url, token=TOKEN, timeout=2)
        assert original(registry, "m") == proto.SerializeToString()
        key, size = max(direct.repository.storage.walk("values"), key=lambda found: found.size)
        first = next(chunks := registry.repository.storage.stream(key))
        time.sleep(3)
        assert len(first) + sum(map(len, chunks)) == size


async def test_a_services_job_may_be_silent_for_longer_than_the_timeout(tmp_path):
    with serving(tmp_path, *PLUGIN) as served:
        _, release = block(served, tmp_path)
        async with ingest.Pipeline(ingest.Registry(served.url, timeout=1.5), jobs=1) as pipeline:
            asyncio.get_running_loop().call_later(5, release)
            assert (await pipeline.add(layers(1), "m")).status == "published"
