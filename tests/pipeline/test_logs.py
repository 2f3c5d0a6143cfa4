"""Each finished model gets one record. All records reach the logger `ingest`, with the caller's context."""

import logging
from contextlib import aclosing
from functools import partial

import pytest
import structlog

import ingest
from ingest.errors import as_ingest_error
from ingest.net.retry import Backoff, TransientError
from ingest.processes.pool import WorkerPool
from tests.support.registries import add, layers, refused
from tests.support.running import add_model


@pytest.fixture
def records(caplog):
    caplog.set_level(logging.INFO, "ingest")
    return lambda: [record for record in caplog.records if record.name == "ingest"]


async def test_a_record_has_the_result_and_the_callers_context(tmp_path, records, capsys):
    paths = [add_model(tmp_path / f"m{number}.onnx", number) for number in range(20)]
    async with ingest.Pipeline(tmp_path / "registry", jobs=1) as pipeline:
        with structlog.contextvars.bound_contextvars(request="r1", module="caller"):
            async with pipeline.add_many([*paths, tmp_path / "absent.onnx"]) as results:
                names = [result.name async for result in results]
        await pipeline.add(paths[0])
    *bulk, again = records()
    assert sorted(record.model for record in bulk) == sorted(names)
    assert {(record.levelname, record.request, record.module_) for record in bulk} == {
        ("INFO", "r1", "caller")
    }
    first, absent = (next(record for record in bulk if record.model == name) for name in ("m0", "absent"))
    assert (first.getMessage(), first.status, first.version) == ("published", "published", 1)
    assert (first.bytes, first.seconds > 0) == (paths[0].stat().st_size, True)
    assert (absent.status, absent.error["code"]) == ("failed", "not-found")
    assert (again.status, hasattr(again, "request")) == ("unchanged", False)
    assert capsys.readouterr() == ("", "")


def test_copies_and_rebuilds_are_logged_too(tmp_path, records):
    add(registry := ingest.Registry(tmp_path / "registry"), layers(1))
    registry.copy("m", tmp_path / "other", name="copy")
    registry.rebuild("m")
    with refused("unknown-model"):
        registry.copy("absent", tmp_path / "other")
    found = [(record.model, record.status) for record in records()]
    assert found == [("copy", "published"), ("m", "unchanged"), ("absent", "failed")]


@pytest.mark.parametrize("source", ["e", "file", "empty"])
async def test_a_failure_starts_with_its_source_even_if_the_cause_has_that_word(
    tmp_path, monkeypatch, source
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / source).touch()
    async with ingest.Pipeline(tmp_path / "registry", jobs=1) as pipeline:
        with refused("empty-file", f"^{source}: the file is empty"):
            await pipeline.add(source)


@pytest.mark.parametrize("key", ["/values/", "/models/m/1"], ids=["in a worker", "in the commit"])
async def test_a_retry_is_logged_with_the_callers_context(in_bucket, proxy, records, key):
    faults = [503]
    proxy.before = lambda method, path: faults.pop() if faults and method == "PUT" and key in path else None
    async with ingest.Pipeline(in_bucket, jobs=1) as pipeline:
        with structlog.contextvars.bound_contextvars(request="r1"):
            await pipeline.add(layers(1), "m")
    retry, published = records()
    assert (retry.getMessage(), retry.request, key in retry.url) == ("retrying", "r1", True)
    assert published.status == "published"


def test_the_context_reaches_the_threads_of_a_blocking_call(tmp_path, in_bucket, proxy, records):
    add(registry := ingest.Registry(tmp_path / "registry"), layers(1, 2))
    faults = [503]
    proxy.before = lambda method, path: (
        faults.pop() if faults and method == "PUT" and "/values/" in path else None
    )
    with structlog.contextvars.bound_contextvars(request="r1"):
        registry.mirror(in_bucket)
    assert [(record.getMessage(), record.request) for record in records()] == [
        ("retrying", "r1"),
        ("published", "r1"),
    ]


async def test_a_workers_record_keeps_its_traceback_and_obeys_the_callers_level(caplog):
    async with aclosing(WorkerPool(1)) as pool, pool.worker("m", ingest.Limits()) as call:
        await call(partial(Backoff("url").pause_after, TransientError("below the level")))
        with refused("internal"):
            await call(partial(as_ingest_error, KeyError("lost"), "m"))
    [record] = caplog.records
    assert (record.name, record.levelname, record.model) == ("ingest", "ERROR", "m")
    assert "KeyError: 'lost'" in record.traceback
