"""The receivers are the test's own, on loopback, and compute each signature themselves."""

import base64
import hmac
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import ingest
from ingest.registry.feed import Feed
from tests.support.registries import add, layers, refused, tree
from tests.support.running import ROOT, wait_until
from tests.support.serving import model_url, serving
from tests.support.threaded import in_thread
from workers.config import ServiceSettings, Settings, WebhookSettings
from workers.service.app import Service
from workers.service.webhook_schedule import Schedule

pytestmark = pytest.mark.slow

KEY = b"0123456789abcdefghijklmn"  # the shortest that is allowed
SECRET = f"whsec_{base64.b64encode(KEY).decode()}"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        identity, sent = self.headers["webhook-id"], self.headers["webhook-timestamp"]
        signature = hmac.digest(KEY, f"{identity}.{sent}.".encode() + body, "sha256")
        assert self.headers["webhook-signature"] == f"v1,{base64.b64encode(signature).decode()}"
        assert abs(time.time() - int(sent)) < 300
        status = self.server.answer(message := json.loads(body))
        self.server.tries.append((self.path, identity, time.monotonic()))
        status, retry_after = status if isinstance(status, tuple) else (status, 0)
        if status == 204:
            self.server.taken.append((message["type"], message["data"]["name"], message["data"]["version"]))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Retry-After", str(retry_after))
        self.end_headers()

    def log_message(self, *_):
        pass


def receiving(answer=lambda message: 204):
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.answer, server.tries, server.taken = answer, [], []
    server.url = f"http://127.0.0.1:{server.server_address[1]}/hush"
    return in_thread(server)


def hooked(folder, *receivers):
    tables = (f'[[service.webhooks]]\nurl = "{receiver.url}"\nenv = "SECRET"\n' for receiver in receivers)
    (folder / "c.toml").write_text("".join(tables))
    return serving(folder, "--config", "c.toml", "--log-level", "debug", variables={"SECRET": SECRET})


def test_every_writers_changes_come_in_order_while_another_receiver_hangs(tmp_path):
    registry, released = ingest.Registry(tmp_path / "registry"), threading.Event()
    add(registry, layers(0))
    registry.alias("m", "prod")
    with (
        receiving(lambda _: released.wait() and 204) as hanging,
        receiving() as receiver,
        hooked(tmp_path, hanging, receiver) as served,
        hooked(tmp_path, hanging, receiver) as replica,
    ):
        replica.publish("m", layers(1))
        served.put(model_url("m", "aliases/prod")).raise_for_status()
        add(registry, layers(2))
        registry.tag("m", {"k": "v"})
        registry.remove("m@3")
        registry.remove("m@2", force=True)
        wait_until(lambda: len(receiver.taken) == 6)
        released.set()
        wait_until(lambda: ("version.removed", "m", 2) in hanging.taken)
        assert 'outcome="delivered"' in served.get("/metrics").text + replica.get("/metrics").text
    assert [(kind, number) for kind, _, number in receiver.taken] == [
        ("version.published", 2),
        ("alias.moved", 2),
        ("version.published", 3),
        ("version.removed", 3),
        ("alias.deleted", 2),
        ("version.removed", 2),
    ]
    assert [name for name, text in tree(tmp_path).items() if b"hush" in text or b"whsec" in text] == [
        "c.toml"
    ]


def test_failures_back_off_hold_up_no_other_model_and_outlast_a_kill(tmp_path):
    registry = ingest.Registry(tmp_path / "registry")
    with receiving(lambda message: 307) as receiver:
        with hooked(tmp_path, receiver) as served:
            add(registry, layers(1), "refused")
            wait_until(lambda: len(receiver.tries) == 3)
        (_, identity, first), (*_, second), (*_, third) = receiver.tries
        assert {tried[:2] for tried in receiver.tries} == {("/hush", identity)}
        assert second - first >= 1 and third - second >= 2
        assert "status 307" in served.log.read_text() and "hush" not in served.log.read_text()

        add(registry, layers(1), "while-down")
        shutil.rmtree(registry.path / "journal")
        receiver.answer = lambda message: (
            400 if message["data"]["name"] == "refused" and not receiver.taken else 204
        )
        with hooked(tmp_path, receiver):
            wait_until(lambda: len(receiver.taken) == 2)
    assert [name for _, name, _ in receiver.taken] == ["while-down", "refused"]
    assert receiver.tries[-1][1] == identity


def test_a_refused_message_holds_back_only_its_own_model(tmp_path):
    """Its pause is longer than the test's patience."""
    registry = ingest.Registry(tmp_path / "registry")
    with (
        receiving(lambda message: (500, 300) if message["data"]["name"] == "refused" else 204) as receiver,
        hooked(tmp_path, receiver),
    ):
        add(registry, layers(1), "refused")
        wait_until(lambda: receiver.tries)
        for name in ("refused", "other"):
            add(registry, layers(2), name)
        wait_until(lambda: receiver.taken)
    assert (receiver.taken, len(receiver.tries)) == ([("version.published", "other", 1)], 2)


def test_a_receiver_that_is_gone_gets_nothing_until_the_next_start(tmp_path):
    registry = ingest.Registry(tmp_path / "registry")
    with receiving(lambda message: 410) as gone, receiving() as other:
        with hooked(tmp_path, gone, other) as served:
            add(registry, layers(1), "a")
            wait_until(lambda: "off until a restart" in served.log.read_text())
            add(registry, layers(1), "b")
            wait_until(lambda: len(other.taken) == 2)
        assert len(gone.tries) == 1
        gone.answer = lambda message: 204
        with hooked(tmp_path, gone):
            wait_until(lambda: len(gone.taken) == 2)
    assert sorted(gone.taken) == sorted(other.taken)  # only one model's messages have an order


def test_a_service_that_has_lost_its_turn_does_not_retry(tmp_path):
    def revoke(message):
        added.wait()  # or its lease would go too
        shutil.rmtree(registry.path / "staging", ignore_errors=True)
        return 500

    registry, added = ingest.Registry(tmp_path / "registry"), threading.Event()
    with receiving(revoke) as receiver, hooked(tmp_path, receiver) as served:
        add(registry, layers(1))
        added.set()
        wait_until(lambda: "lost its lease" in served.log.read_text())
    assert served.log.read_text().partition("lost its lease")[0].count("was not delivered") == 1


def tries_of(models, seconds, *, is_outage):
    """The schedule after every try has failed for this long, and the times of those tries."""
    (schedule := Schedule()).add(models)
    times = []
    for now in range(seconds):
        while (name := schedule.take(now)) is not None:
            schedule.failed(name, now, 0, is_outage=is_outage)
            times.append(now)
    return schedule, times


@pytest.mark.parametrize(("failing", "is_outage"), [(50, False), (1, True)], ids=["refusals", "one timeout"])
def test_a_new_message_does_not_wait_for_those_that_keep_failing(failing, is_outage):
    schedule, times = tries_of(map(str, range(failing)), 3600, is_outage=is_outage)
    schedule.add(["new"])
    assert (schedule.take(3602), 15 < len(times) / failing < 25) == ("new", True)


def test_a_receiver_that_is_down_gets_as_few_tries_for_many_models_as_for_one():
    schedule, times = tries_of(map(str, range(1000)), 3600, is_outage=True)
    assert (15 < len(times) < 25, times[-1] - times[-2]) == (True, 300)
    schedule.accepted(schedule.take(3900))
    assert len(set(iter(lambda: schedule.take(3900), None))) == 999


def test_a_busy_receivers_wish_for_a_pause_holds_for_all_models():
    (schedule := Schedule()).add(["a", "b"])
    schedule.failed(schedule.take(0), 0, 60, is_outage=True)
    assert [schedule.take(now) for now in (59, 60, 60, 60)] == [None, "b", "a", None]


def drained(feed):
    found = []
    for name in feed.changed():
        entries, place = feed.news(name)
        found += [(entry.action, entry.name, entry.version) for entry in entries]
        feed.advance(name, place)
    return found


def test_a_feed_gives_each_change_once_in_any_format(tmp_path):
    registry = ingest.Registry(shutil.copytree(ROOT / "tests/registry/format-1", tmp_path / "old"))
    feed, long_name = Feed(registry.repository, "reader"), "Long" * 50
    with feed.turn() as is_ours, Feed(registry.repository, "reader").turn() as is_theirs:
        assert (is_ours, is_theirs, drained(feed)) == (True, False, [])
        for number in range(70):  # the journal is folded on the way
            registry.alias("Org/net@2", f"a{number}")
        assert drained(feed) == [("alias", "Org/net", 2)] * 70
    registry.remove("Org/net@1", force=True)
    add(registry, layers(1), long_name)
    with feed.turn():
        assert {("remove", "Org/net", 1), ("publish", long_name, 1)} <= set(drained(feed))
    with feed.turn():
        assert drained(feed) == []
    assert registry.verify().ok


@pytest.mark.parametrize(
    ("url", "secret", "words"),
    [
        ("http://127.0.0.1:1", "", "SECRET is not set"),
        ("http://127.0.0.1:1", "pass-word", "whsec_"),
        ("http://127.0.0.1:1", "whsec_" + "A" * 31 + "=", "at least 24 bytes"),
        ("http://127.0.0.1:1", "whsec_" + "A" * 33, "in base64"),
        ("http://127.0.0.1:1", "whsec_" + "AAAA-" * 8, "in base64"),
        ("127.0.0.1:1/hook", SECRET, "needs a `url`"),
    ],
)
def test_a_wrong_webhook_is_refused_at_the_start(tmp_path, monkeypatch, url, secret, words):
    monkeypatch.setenv("SECRET", secret)
    service = ServiceSettings(webhooks=(WebhookSettings(url=url, env="SECRET"),))
    with refused("invalid-option", words):
        Service(Settings(registry=str(tmp_path), service=service))


def test_the_documented_message_has_the_fields_of_a_real_one():
    example = json.loads((ROOT / "docs/webhooks.md").read_text().split("```json")[1].split("```")[0])
    assert tuple(example["data"]) == ingest.LogEntry.__struct_fields__
