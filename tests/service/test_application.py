"""The service as others take it: by its description, mounted, and from the wheel."""

import sys
import zipfile

import httpx2
import pytest
from fastapi import FastAPI

from tests.support.registries import layers
from tests.support.running import ROOT, run_program
from tests.support.serving import events_of, refusal
from workers.config import ServiceSettings, Settings
from workers.service.app import Service

# Most calls get a model that exists, and so reach past the look-up.
SCHEMATHESIS = """
[dictionaries.refs]
values = ["m", "m@1", "m@2"]

[parameters]
"path.ref" = { dictionary = "refs", probability = 0.7 }
"query.base" = { dictionary = "refs", probability = 0.7 }
"path.tensor" = "w0"
"""


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_no_undescribed_answer(served, tmp_path):
    for seed in (1, 2):
        served.publish("m", layers(seed))
    (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{served.url}/openapi.json"]
    command += ["--checks", "not_a_server_error,response_schema_conformance,content_type_conformance"]
    command += ["--phases", "coverage,fuzzing", "--max-examples", "10", "--seed", "1"]
    command += ["--suppress-health-check", "all", "--request-timeout", "100"]
    for chosen in (
        ["--exclude-operation-id", "follow_jobs", "--exclude-operation-id", "delete_version"],
        ["--include-operation-id", "delete_version"],  # last, since it takes the model from the others
    ):
        ran = run_program([*command, *chosen], tmp_path, no_proxy="*")
        assert ran.returncode == 0, ran.stdout + ran.stderr


async def test_a_platform_mounts_it(tmp_path):
    settings = Settings(
        registry=str(tmp_path), jobs=1, service=ServiceSettings(host_names=("platform.test",))
    )
    service = Service(settings)
    platform = FastAPI(lifespan=lambda _: service.running())
    platform.mount("/ingest", service.app)
    async with httpx2.AsyncClient(
        transport=httpx2.ASGITransport(platform), base_url="http://platform.test"
    ) as client:
        assert refusal(await client.get("/ingest/readyz")) == (503, "unavailable")
        async with platform.router.lifespan_context(platform):
            accepted = await client.put("/ingest/v1/models/a/b", content=layers(1).SerializeToString())
            *_, last = events_of(await client.get(f"{accepted.headers['Location']}/events"))
            assert last["status"] == "published"
            assert (await client.get("/ingest/v1/models/a/b/-/tensors")).json()[0]["name"] == "w0"
            assert (await client.get("/ingest/openapi.json")).json()["servers"] == [{"url": "/ingest"}]
            for path in ("readyz", "", "static/main.js", "viewer/index.js"):
                assert (await client.get(f"/ingest/{path}")).status_code == 200


@pytest.mark.parametrize(
    ("peer", "host_names", "status"),
    [("192.0.2.1", (), 403), ("192.0.2.1", ("localhost",), 200), ("::ffff:127.0.0.1", (), 200)],
)
async def test_without_a_token_it_answers_no_other_machine_by_default(tmp_path, peer, host_names, status):
    service = Service(
        Settings(registry=str(tmp_path), jobs=1, service=ServiceSettings(host_names=host_names))
    )
    transport = httpx2.ASGITransport(service.app, client=(peer, 1))  # in this process, with no socket
    async with service.running(), httpx2.AsyncClient(transport=transport) as client:
        assert (await client.get("http://localhost/v1/models")).status_code == status


def test_the_wheel_has_the_page(tmp_path):
    ran = run_program([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], ROOT)
    assert ran.returncode == 0, ran.stderr
    page = {str(path.relative_to(ROOT)) for path in (ROOT / "workers/service/static").rglob("*.*")}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "workers/service/static/index.html" in page <= set(wheel.namelist())
