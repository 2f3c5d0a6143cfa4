import fcntl
import os
import re

import anyio
import httpx2
import pytest
from fastapi.routing import APIRoute

import ingest
from tests.support.clouds import no_cloud_settings  # noqa: F401
from tests.support.registries import layers, refused, save
from tests.support.relay import relaying
from tests.support.running import run_cli
from tests.support.serving import TOKEN, Served, model_url, refusal, serving
from workers.config import ServiceSettings, Settings, TokenSettings
from workers.service import app
from workers.service.roles import STATED
from workers.service.server import check_address

CONFIG = """
[policy]
denied_operators = ["Relu"]

[[service.tokens]]
name = "viewer"
role = "read"
env = "READ_TOKEN"

[[service.tokens]]
name = "ci"
role = "write"
env = "WRITE_TOKEN"
"""
TOKENS = {"read": "r-secret", "write": "w-secret", "admin": TOKEN}


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    """Two services on one registry."""
    (folder := tmp_path_factory.mktemp("replicas")).joinpath("c.toml").write_text(CONFIG)
    variables = {"READ_TOKEN": TOKENS["read"], "WRITE_TOKEN": f"{TOKENS['write']}\n"}
    with (
        serving(folder, "--config", "c.toml", token=TOKEN, variables=variables) as first,
        serving(folder, "--config", "c.toml", token=TOKEN, variables=variables) as second,
    ):
        yield first, second


def client(served, role):
    return Served(served.url, served.registry.parent, token=TOKENS.get(role))


def test_every_route_states_its_role(replicas, tmp_path):
    paths = replicas[0].get("/openapi.json").json()["paths"]
    described = [operation for path in paths.values() for operation in path.values()]
    assert len(described) > 25 and [each["operationId"] for each in described if not each["x-role"]] == []
    routers = [value for module in vars(app).values() for value in getattr(module, "__dict__", {}).values()]
    routers = [value for value in routers if type(value).__name__ == "APIRouter"]
    own = app.Service(Settings(registry=str(tmp_path))).app.routes
    routes = [r for r in (*own, *(r for router in routers for r in router.routes)) if isinstance(r, APIRoute)]
    assert len(routes) > len(described) and [r.name for r in routes if r.endpoint not in STATED] == []


def test_a_role_opens_its_routes_and_no_others(replicas):
    paths = replicas[0].get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path != "/v1/jobs/events"]
    closed = {}
    for role in TOKENS:
        with client(replicas[0], role) as caller:
            assert caller.get("/v1/whoami").json()["role"] == role
            answers = {route: caller.request(route[0], re.sub("{.*?}", "none", route[1])) for route in routes}
        closed[role] = {route for route, answer in answers.items() if answer.status_code in (401, 403)}
    changing = {route for route in routes if route[0] != "get" and not route[1].endswith("/ticket")}
    assert closed == {"read": changing, "write": {("delete", "/v1/models/{ref}")}, "admin": set()}


def test_the_tokens_name_is_the_actor(replicas):
    admin = replicas[0]
    with client(admin, "write") as ci:
        assert ci.publish("a/b", layers(1))["actor"] == "ci"
        ci.put(model_url("a/b", "aliases/prod")).raise_for_status()
        admin.publish("a/b", layers(2))
        assert refusal(ci.put(model_url("a/b", "aliases/prod"), params={"expect": 0})) == (409, "alias-moved")
        ci.patch(model_url("a/b", "tags"), json={"k": "v"}).raise_for_status()
    admin.delete(model_url("a/b"), params={"all_versions": True, "force": True}).raise_for_status()
    log = [(entry["actor"], entry["action"]) for entry in admin.get(model_url("a/b", "log")).json()]
    assert log[:4] == [("ci", "publish"), ("ci", "alias"), ("admin", "publish"), ("ci", "tag")]
    assert log[4:] == [("admin", "unalias"), ("admin", "remove"), ("admin", "remove")]


def test_no_request_loosens_the_policy(replicas):
    denied = layers(1)
    denied.graph.node.add(op_type="Relu", input=["x0"], output=["unused"])
    accepted = replicas[0].upload("bad", denied.SerializeToString(), params={"policy": "", "force": True})
    assert replicas[0].outcome(accepted)["error"]["code"] == "policy"
    body = {"source": "/m.onnx", "policy": {}}
    assert refusal(replicas[0].post("/v1/jobs", json=body)) == (400, "invalid-request")


def test_a_ticket_holds_on_every_replica(replicas):
    replicas[0].publish("linked", layers(1))
    with client(replicas[0], "read") as viewer, client(replicas[1], None) as browser:
        ticket = viewer.post(model_url("linked", "ticket")).json()
        assert browser.get(model_url("linked", "original"), params=ticket).status_code == 200


async def test_the_client_works_behind_a_load_balancer(replicas, tmp_path):
    with relaying(*(replica.url for replica in replicas)) as balancer:
        ci, admin = (ingest.Registry(balancer.url, token=TOKENS[role]) for role in ("write", "admin"))
        async with ingest.Pipeline(ci, jobs=1) as pipeline:
            for seed in range(4):
                if seed == 2:
                    balancer.break_at(b'"published"')  # the replica that is asked next does not know the job
                result = await pipeline.add(save(layers(seed), tmp_path / f"{seed}.onnx"), "lb")
                assert (result.version, result.status) == (
                    seed + 1,
                    "unchanged" if seed == 2 else "published",
                )
        ci.alias("lb@1", "prod", expect=0)
        balancer.break_at(b'{"prod":2}')
        ci.alias("lb@2", "prod", expect=1)
        assert balancer.breaks == []
        with refused("alias-moved", "points at lb@2"):
            ci.alias("lb@3", "prod", expect=1)
        with refused("forbidden", "needs the role admin"):
            ci.prune("lb", keep=1)
        assert admin.prune("lb", keep=1) == ["lb@1", "lb@3"]
        assert [entry.actor for entry in ci.log("lb")] == ["ci"] * 6 + ["admin"] * 2
        with refused("invalid-option", "a policy"):
            ingest.Pipeline(ci, policy=ingest.Policy(max_opset=13))


def test_a_held_model_stalls_nothing_else_and_abandoned_changes_are_dropped(replicas):
    served, header = replicas[0], f"Authorization: Bearer {TOKEN}"
    for name in ("held", "free"):
        served.publish(name, layers(1))
    served.put(model_url("held", "aliases/first")).raise_for_status()
    descriptor = os.open(served.registry / "models/held/labels.json", os.O_RDWR)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    for number in range(60):
        served.begin(f"PUT {model_url('held', f'aliases/a{number}')}", header).close()
    for method, path in [
        ("GET", "/healthz"),
        ("GET", model_url("held")),
        ("PUT", model_url("free", "aliases/a")),
    ]:
        assert served.request(method, path).status_code == 200
    os.close(descriptor)
    assert len(served.put(model_url("held", "aliases/last")).json()) <= 3


async def test_health_fails_when_no_request_can_get_a_thread(tmp_path, monkeypatch):
    monkeypatch.setattr("workers.service.operation_routes._THREAD_SECONDS", 0.05)
    transport = httpx2.ASGITransport(app.Service(Settings(registry=str(tmp_path))).app)
    threads = anyio.to_thread.current_default_thread_limiter()
    for holder in range(int(threads.total_tokens)):
        threads.acquire_on_behalf_of_nowait(holder + 1)
    async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as kubelet:
        assert refusal(await kubelet.get("/healthz")) == (503, "unavailable")


def test_named_tokens_alone_allow_another_address():
    tokens = (TokenSettings(name="ci", role="write", env="T"),)
    check_address(Settings(service=ServiceSettings(host="192.0.2.1", tokens=tokens)))
    with refused("invalid-option"):
        check_address(Settings(service=ServiceSettings(host="192.0.2.1")))


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"READ_TOKEN": "hush"}, "the token 'ci': WRITE_TOKEN is not set"),
        ({"READ_TOKEN": "hush", "WRITE_TOKEN": "hush"}, "'viewer' and 'ci' are the same"),
    ],
)
def test_it_does_not_start_with_a_doubtful_token(tmp_path, variables, words):
    (tmp_path / "c.toml").write_text(CONFIG)
    ran = run_cli(tmp_path, "serve", "--port", 0, "--config", "c.toml", **variables)
    assert (ran.returncode, words in ran.stderr, "hush" in ran.stderr) == (2, True, False)
