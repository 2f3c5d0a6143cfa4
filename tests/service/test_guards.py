"""Every server here is the test's own, on loopback. Foreign names occur only in headers."""

import socket
import time

import pytest

from ingest.errors import IngestError
from tests.support import web
from tests.support.registries import layers
from tests.support.running import add_model, run_cli
from tests.support.serving import TOKEN, Served, model_url, refusal, serving
from workers.config import ServiceSettings, Settings
from workers.service.allowance import Allowance
from workers.service.guard import Guard
from workers.service.server import check_address, run_server

BODY = layers(1).SerializeToString()


def submit(served, source, **more):
    return served.post("/v1/jobs", json={"source": str(source), **more})


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
async def test_another_address_needs_a_token(host, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it went on to bind"))
    service = ServiceSettings(host=host)
    with pytest.raises(IngestError, match="ONNX_INGEST_TOKEN"):
        await run_server(Settings(registry=str(tmp_path), service=service), print)
    check_address(Settings(service=service, token=TOKEN))


def test_a_port_that_is_taken_is_a_plain_error(served, tmp_path):
    ran = run_cli(tmp_path, "serve", "--port", served.base_url.port)
    assert (ran.returncode, ran.stderr.count("\n"), "[unavailable]" in ran.stderr) == (1, 1, True)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:9", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:10"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_without_a_token_only_its_own_page_may_call(served, headers, status):
    assert served.get("/v1/models", headers=headers).status_code == status
    assert (
        served.put(model_url("m"), content=BODY, headers=headers).status_code == {200: 202, 403: 403}[status]
    )


def test_a_refused_host_is_named_as_the_setting_takes_it(served):
    assert "'models.example':" in served.get("/readyz", headers={"Host": "models.example:8000"}).text


def test_with_a_token_every_route_but_health_needs_it(tmp_path):
    with (
        serving(tmp_path, "--log-level", "debug", token=TOKEN) as served,
        Served(served.url, tmp_path) as stranger,
    ):
        served.publish("m", layers(1))
        paths = {**served.get("/openapi.json").json()["paths"], "/openapi.json": ["get"]}
        routes = [(method, path.replace("{ref}", "m")) for path in paths for method in paths[path]]
        for given in (None, "Bearer wrong", f"Bearer {TOKEN}x", f"Basic {TOKEN}", b"Bearer \xe9"):
            headers = {"Authorization": given} if given else {}
            passed = [
                route for route in routes if stranger.request(*route, headers=headers).status_code != 401
            ]
            assert passed == [("get", "/healthz")]
        assert stranger.head("/healthz").status_code == 200
        assert served.get("/readyz", headers={"Host": "models.example"}).status_code == 200

        served.publish("other", layers(2))
        ticket = served.post(model_url("m@1", "ticket")).json()
        assert stranger.get(model_url("m@1", "original"), params=ticket).content == BODY
        for method, path in [
            ("GET", model_url("other@1")),
            ("DELETE", model_url("m@1")),
            ("GET", model_url("other@1", "original")),
            ("GET", model_url("m@1", "diff")),
            ("GET", "/v1/jobs"),
        ]:
            assert stranger.request(method, path, params={**ticket, "base": "other"}).status_code == 401
    assert "published" in served.log.read_text()
    assert [
        path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()
    ] == []


def test_a_ticket_expires(monkeypatch):
    guard = Guard(Settings(token=TOKEN))
    assert guard.honours(ticket := guard.ticket("m", guard.identify(None, TOKEN)), "m")
    later = time.time() + 301
    monkeypatch.setattr(time, "time", lambda: later)
    assert not guard.honours(ticket, "m")


def test_no_path_and_no_url_is_allowed_by_default(served, tmp_path):
    assert refusal(submit(served, add_model(tmp_path / "m.onnx"))) == (403, "forbidden")
    with web.serving() as site:
        assert refusal(submit(served, f"{site.url}/m.onnx")) == (403, "url-refused")
    assert site.requests == []


def test_paths_stay_under_the_roots(tmp_path):
    root = tmp_path / "root"
    inside, outside = add_model(root / "m.onnx", external=True), add_model(tmp_path / "root2/m.onnx")
    (root / "out.onnx").symlink_to(outside)
    (outside.parent / "in.onnx").symlink_to(inside)
    with serving(tmp_path, "--root", root) as served:
        job = served.outcome(submit(served, inside, name="a/b"))
        assert (job["status"], job["name"], job["source"]) == ("published", "a/b", str(inside))
        refused = [outside, root / "../root2/m.onnx", root / "out.onnx", outside.parent / "in.onnx"]
        for path in [*refused, tmp_path / "absent.onnx", "root/m.onnx", f"{inside}\0"]:
            assert refusal(submit(served, path)) == (403, "forbidden")
        assert refusal(submit(served, f"file://{inside}")) == (403, "url-refused")
        assert refusal(submit(served, root / "absent.onnx")) == (404, "not-found")


def test_urls_and_their_redirects_stay_on_the_hosts(tmp_path):
    with web.serving() as near, web.serving() as far, serving(tmp_path, "--url-host", near.url) as served:
        allowed, foreign = (site.url.removeprefix("http://") for site in (near, far))
        near.files["/moved.onnx"] = far.files["/n.onnx"] = BODY
        near.script["/m.onnx"].append(web.status(302, Location="/moved.onnx?key=hush"))
        near.script["/n.onnx"].append(web.status(302, Location=f"{far.url}/n.onnx"))
        job = served.outcome(submit(served, f"http://me:hush@{allowed}/m.onnx?key=hush"))
        assert (job["status"], job["name"], job["source"]) == ("published", "m", f"{near.url}/m.onnx")
        led_away = served.outcome(submit(served, f"{near.url}/n.onnx"))
        assert led_away["error"]["code"] == "url-refused"
        for url in (f"http://{foreign}/m.onnx", f"http://{allowed}@{foreign}/m.onnx"):
            assert refusal(submit(served, url)) == (403, "url-refused")
    assert far.requests == []
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"hush" in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("host", "url", "expected"),
    [
        ("Models.example", "https://models.example/m", True),
        ("models.example", "https://models.example:8443/m", False),
        ("models.example", "s3://models.example/m", False),
        ("*.cdn.example", "https://eu.cdn.example/m", True),
        ("*.cdn.example", "https://other.example/.cdn.example", False),
        ("*.cdn.example", "s3://eu.cdn.example/m", False),
        ("https://models.example/", "https://models.example/m", True),
        ("https://models.example", "http://models.example/m", False),
        ("models.example:443", "https://models.example/m", True),
        ("models.example:443", "http://models.example/m", False),
        ("*", "s3://bucket/m", False),
        ("s3://bucket", "s3://other@bucket/m", False),
        ("s3://bucket", "s3://bucket/m", True),
        ("[::1]:9", "http://[::1]:9/m", True),
    ],
)
def test_how_hosts_match(host, url, expected):
    assert Allowance(ServiceSettings(url_hosts=(host,))).allows_url(url) is expected


def test_readers_are_held_to_the_limits(tmp_path):
    assert run_cli(tmp_path, "add", add_model(tmp_path / "m.onnx")).returncode == 0
    (tmp_path / "limits.toml").write_text("[limits]\nmemory_bytes = 1000000")
    with serving(tmp_path, "--config", "limits.toml") as served:
        assert "limits.memory_bytes" in served.get(model_url("m", "onnx")).json()["error"]["message"]
