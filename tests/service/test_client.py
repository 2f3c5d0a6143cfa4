"""A service as the registry of the CLI and of the Python API."""

import asyncio
import json
import pickle
import threading

import anyio
import numpy as np
import pytest

import ingest
from tests.support.buckets import new_url, proxy, s3_server  # noqa: F401
from tests.support.clouds import no_cloud_settings  # noqa: F401
from tests.support.registries import add, chunk_file, flip, layers, refused, save, square, tree
from tests.support.relay import relaying
from tests.support.running import custom_model, pids_in, rows_of, run_cli, until
from tests.support.serving import PLUGIN, TOKEN, refusal, serving, tar_of
from tests.support.tuning import net, tuned, weights
from tests.support.web import serving as serving_files
from tests.support.web import status

pytestmark = pytest.mark.slow

SIDE = 600
WEIGHT_BYTES = 4 * SIDE * SIDE


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("service"), *PLUGIN, token=TOKEN) as served:
        yield served


@pytest.fixture
def relay(served):
    with relaying(served.url) as relay:
        yield relay


@pytest.fixture
def remote(relay):
    return ingest.Registry(relay.url, token=TOKEN)


@pytest.fixture
def cli(served, tmp_path):
    variables = {"ONNX_INGEST_REGISTRY": served.url, **cache(tmp_path / "cache")}
    return lambda *words, token=TOKEN: run_cli(tmp_path, *words, **variables, ONNX_INGEST_TOKEN=token)


def cache(folder):
    return {"ONNX_INGEST_CACHE_DIR": str(folder)}


async def pushed(registry, source, name, **arguments):
    async with ingest.Pipeline(registry, jobs=1) as pipeline:
        return await pipeline.add(source, name, **arguments)


def test_the_commands_work_as_on_a_folder(cli, served, tmp_path):
    path = save(layers(1, 2), tmp_path / "zoo/good.onnx", "data/w.bin")
    (tmp_path / "zoo/bad.onnx").write_bytes(layers(1).SerializeToString().replace(b"w0", b"w9", 1))
    run = cli("add", "zoo", "--prefix", "cli", "--alias", "prod", "--tag", "commit=abc", "--json")
    bad, good = sorted(rows_of(run.stdout), key=lambda row: row["name"])
    assert (run.returncode, bad["status"], good["status"]) == (1, "failed", "published")
    assert bad["error"]["code"] == "invalid-graph"
    assert bad["error"]["message"].startswith("zoo/bad.onnx")
    assert good["digest"] == add(ingest.Registry(tmp_path / "local"), path).manifest.digest
    for words in (["list", "cli/*", "--tag", "commit"], ["show", "cli/good@prod"]):
        direct = run_cli(tmp_path, *words, "--json", "--registry", served.registry)
        assert cli(*words, "--json").stdout == direct.stdout != ""
    (tmp_path / "out").mkdir()
    assert cli("export", "cli/good@prod", "out/good.onnx", "--original").returncode == 0
    assert tree(tmp_path / "out") == {k: v for k, v in tree(tmp_path / "zoo").items() if k != "bad.onnx"}
    assert not (tmp_path / "registry").exists()


def test_the_token_of_a_configuration_file_counts_for_cost_too(cli, served, tmp_path):
    served.publish("configured", layers(1))
    (tmp_path / "client.toml").write_text(f'token = "{TOKEN}"')
    run = cli("cost", "configured", "--config", "client.toml", "--json", token="")
    assert rows_of(run.stdout)[0]["parameters"] == 32 * 32


def test_a_bundle_is_pushed_and_copied_whole(cli, served, tmp_path):
    folder = save(layers(1, 2), tmp_path / "bundle/onnx/a.onnx", "a.data").parent.parent
    save(layers(2, 3), folder / "onnx/b.onnx")
    (folder / "tokenizer.json").write_text("{}")
    [pushed] = rows_of(cli("add", "bundle", "--bundle", "--exclude", "*.data", "--json").stdout)
    [local] = rows_of(cli("add", "bundle", "--bundle", "--json", "--registry", "local").stdout)
    assert (pushed["name"], pushed["digest"]) == ("bundle", local["digest"])
    [copied] = rows_of(
        cli("copy", "bundle", "--registry", "local", "--to", served.url, "--name", "b2", "--json").stdout
    )
    assert (copied["status"], copied["digest"]) == ("published", local["digest"])
    assert cli("copy", "b2", "--to", "last").returncode == 0
    assert cli("export", "b2", "out", "--original", "--registry", "last").returncode == 0
    assert tree(tmp_path / "out") == tree(folder)


def test_push_from_ci_and_pull_on_deploy(proxy, tmp_path):  # noqa: F811
    save(layers(40, side=SIDE), tmp_path / "build/model.onnx", "model.data")
    (tmp_path / "build/config.json").write_text("{}")
    production = new_url()
    with serving(tmp_path, "--registry", new_url(), token=TOKEN) as served:
        ci = {"ONNX_INGEST_REGISTRY": served.url, "ONNX_INGEST_TOKEN": TOKEN, **cache(tmp_path / "ci")}
        assert run_cli(tmp_path, "add", "build", "--bundle", "--name", "ranker", **ci).returncode == 0
        assert (
            run_cli(tmp_path, "copy", "ranker", "--to", production, "--alias", "prod", **ci).returncode == 0
        )
    pull = "export", "ranker@prod", "out", "--original", "--registry", production
    assert run_cli(tmp_path, *pull, **cache(tmp_path / "fresh")).returncode == 0
    assert tree(tmp_path / "out") == tree(tmp_path / "build")


def test_a_service_is_a_source_and_a_target_of_copies(remote, relay, tmp_path):
    local = ingest.Registry(tmp_path / "local")
    first = add(local, save(layers(20, side=SIDE), tmp_path / "m.onnx", "w.data")).manifest
    local.tag("m", {"commit": "abc"})
    for status_then in ("published", "unchanged"):
        outcome = local.copy("m", remote, name="copied", aliases="prod")
        assert (outcome.status, outcome.manifest.digest, outcome.warnings) == (status_then, first.digest, [])
    assert (remote.open("copied@prod").tags, relay.moved["up"] < 1.1 * WEIGHT_BYTES) == (
        {"commit": "abc"},
        True,
    )
    assert remote.copy("copied", local, name="m").status == "unchanged"
    add(local, layers(21), options=ingest.Options(dims={"N": 2}))
    assert [warning.code for warning in local.copy("m", remote, name="copied").warnings] == ["other-digest"]


def test_a_copy_to_a_service_sends_only_what_it_lacks_or_has_damaged(remote, relay, served, tmp_path):
    local = ingest.Registry(tmp_path / "local")
    served.publish("base", layers(30, 31, side=SIDE))
    for seed, weights_sent in ((32, 1), (33, 1 + 3)):
        relay.moved["up"] = 0
        digest = add(
            local, save(layers(30, seed, 31, side=SIDE), tmp_path / f"{seed}/m.onnx", "w")
        ).manifest.digest
        assert local.copy("m", remote, name="tuned-copy").manifest.digest == digest
        assert relay.moved["up"] // WEIGHT_BYTES == weights_sent
        flip(chunk_file(ingest.Registry(served.registry), "base"), 5)


@pytest.mark.parametrize(
    ("splices", "expected"),
    [([[0, "0" * 64, 0, 1]], 400), ([[0, "../x", 0, 1]], 400), ([[0, "0" * 64, 0, 1 << 49]], 413), ([], 400)],
)
def test_a_service_takes_no_word_for_a_spliced_file(served, splices, expected):
    header = {"ONNX_INGEST.splicing": json.dumps({"digest": "0" * 64, "splices": splices})}
    body = tar_of(("m.onnx", layers(1).SerializeToString(), {"pax_headers": header}))
    assert served.upload("spliced", body).status_code == expected


@pytest.mark.parametrize(
    "command", ["gc", "verify", "rebuild m", "serve", "add m.onnx --dim N=1", "add m.onnx --scheduler local"]
)
def test_what_makes_no_sense_remotely_says_so(cli, command):
    run = cli(*command.split())
    assert (run.returncode, "service" in run.stderr) == (2, True)


@pytest.mark.parametrize("token", ["", "wrong"])
def test_a_refused_token_is_named(cli, token):
    run = cli("list", token=token)
    assert (run.returncode, "ONNX_INGEST_TOKEN" in run.stderr) == (1, True)


async def test_an_upload_reports_its_progress_and_is_not_repeated(remote, relay, tmp_path):
    path, events = save(layers(3, side=SIDE), tmp_path / "m.onnx"), []
    await anyio.sleep(0.05)  # a file this fresh could change unnoticed
    first = await pushed(remote, path, "é ?#%/../x", on_event=events.append)
    assert (first.status, first.new_bytes >= WEIGHT_BYTES) == ("published", True)
    assert "upload" in [event.phase for event in events if isinstance(event, ingest.events.Phase)]
    last = [event for event in events if isinstance(event, ingest.events.Bytes)][-1]
    assert last.done == last.total == path.stat().st_size
    again = await pushed(remote, path, first.name)
    assert (again.skipped, again.version, relay.moved["up"] < 1.1 * WEIGHT_BYTES) == (True, 1, True)


def replacing(*pairs):
    """For a relay: on the way up, each text becomes its partner, which is as long."""

    def alter(way, data):
        for old, new in pairs if way == "up" else ():
            data = data.replace(old, new)
        return data

    return alter


@pytest.fixture
def folder(tmp_path):
    """A bundle, in whose file `notes.txt` a relay finds a text however the stream is divided."""
    (save(layers(50), tmp_path / "m/m.onnx", "w.bin").parent / "notes.txt").write_bytes(b"as sent " * 2)
    return tmp_path / "m"


async def test_a_byte_that_changes_on_the_way_publishes_nothing(remote, relay, folder, tmp_path):
    await pushed(local := ingest.Registry(tmp_path / "local"), folder, "m", bundle=True)
    relay.alter = replacing((b"as sent", b"as lent"))
    with refused("source-changed", "notes.txt did not arrive as it was sent"):
        await pushed(remote, folder, "altered", bundle=True)
    with refused("source-changed", "notes.txt did not arrive as it was sent"):
        local.copy("m", remote, name="altered")
    assert [*remote.list("altered")] == []


async def test_a_file_that_changes_after_it_was_sent_publishes_nothing(remote, folder):
    def rewrite(event):
        if isinstance(event, ingest.events.Bytes) and event.done == event.total:
            (folder / "notes.txt").write_text("later")

    with refused("source-changed", "notes.txt changed while it was being read"):
        await pushed(remote, folder, "rewritten", bundle=True, on_event=rewrite)
    assert [*remote.list("rewritten")] == []


async def test_labels_go_with_the_upload(remote, served, folder, tmp_path):
    await pushed(local := ingest.Registry(tmp_path / "local"), folder / "m.onnx", "m", tags={"é": "a=b&c"})
    await pushed(remote, folder / "m.onnx", "labelled/added", aliases=["prod"], tags={"é": "a=b&c"})
    local.copy("m", remote, name="labelled/copied", aliases=["prod"])
    for job in served.get("/v1/jobs").json()["jobs"][:2]:
        assert (job["aliases"], job["tags"]) == (["prod"], {"é": "a=b&c"})
        assert remote.open(f"{job['name']}@prod").tags == {"é": "a=b&c"}


async def test_tags_that_no_url_could_hold_are_set_too(remote, folder):
    await pushed(
        remote, folder / "m.onnx", "wordy", aliases=["prod"], tags=(tags := {"card": "{ }" * 10_000})
    )
    assert remote.open("wordy@prod").tags == tags


async def test_a_service_that_ignores_the_list_and_the_labels_misleads_nobody(remote, relay, folder):
    ignored = (b"&list=", b"&xxxx="), (b"&alias=", b"&xxxxx="), (b"&tag=", b"&xxx=")
    relay.alter = replacing(*ignored)
    await pushed(remote, folder, "ignored", bundle=True, aliases=["prod"], tags={"a": "b"})
    model = remote.open("ignored@prod")
    assert (model.tags, model.files.keys()) == ({"a": "b"}, tree(folder).keys())

    relay.alter = replacing(*ignored, (b"as sent", b"as lent"))
    with refused("unsupported", "ignored@2 at .* lacks notes.txt as it was sent"):
        await pushed(remote, folder, "ignored", bundle=True, aliases=["prod"], force=True)
    assert remote.aliases("ignored") == {"prod": 1}


async def test_bytes_and_graphs_are_sent(remote):
    content = layers(4).SerializeToString()
    assert (await pushed(remote, content, "..")).status == "published"
    assert (await pushed(remote, ingest.parse(content), "graph")).status == "published"
    assert remote.open("graph").manifest.weights == remote.open("..").manifest.weights
    assert remote.open("graph").check().passed


def test_a_removal_takes_only_the_aliases_that_it_names(remote, served):
    served.publish("forced", layers(5))
    for alias in ("old", "prod"):
        remote.alias("forced", alias)
    for named in ([], ["old"]):
        with refused("aliased"):
            remote.remove("forced", force=named)
    assert remote.remove("forced", force={"old", "prod", "other"}) == ["forced@1"]


def test_a_tag_changes_only_from_its_expected_value(remote, served):
    served.publish("guarded", layers(1))
    for _ in range(2):  # a retry is safe
        assert remote.tag("guarded", {"owner": "me"}, expect={"owner": None}) == {"owner": "me"}
    with refused("tag-changed", "set the tag owner=me"):
        remote.tag("guarded", {"note": "lost", "owner": None}, expect={"owner": "you"})
    with refused("invalid-option", "'owner'"):
        remote.tag("guarded", {"note": "lost"}, expect={"owner": "me"})
    assert remote.tag("guarded", {"owner": None}, expect={"owner": "me"}) == {}


def test_labels_and_removals_survive_lost_answers(remote, relay, served):
    for seed in (5, 6, 7):
        served.publish("kept", layers(seed))
    remote.alias("kept@1", "prod")
    assert remote.tag("kept@prod", {"a": "1", "b": None}) == {"a": "1"}
    with refused("aliased"):
        remote.remove("kept@1")
    relay.break_at(b'"removed"')
    assert remote.remove("kept") == ["kept@3"]
    assert (relay.breaks, remote.open("kept").version) == ([], 2)
    remote.unalias("kept", "prod")
    with refused("unknown-model"):
        remote.unalias("kept", "prod")
    assert remote.remove("kept", all_versions=True) == ["kept@1", "kept@2"]


def test_a_read_resumes_and_fetches_only_what_is_new(remote, relay, served):
    served.publish("tuned", layers(8, 9, side=SIDE))
    served.publish("tuned", layers(8, 10, side=SIDE))
    relay.break_after("down", WEIGHT_BYTES * 3 // 4)
    np.testing.assert_array_equal(remote.open("tuned@1").tensors["w0"].numpy(), square(8, SIDE))
    assert (relay.breaks, relay.moved["down"] < 1.2 * WEIGHT_BYTES) == ([], True)
    x = np.ones((1, SIDE), np.float32)
    [y] = pickle.loads(pickle.dumps(remote)).open("tuned@2").session().run(None, {"x0": x})
    np.testing.assert_allclose(y, x @ square(8, SIDE) @ square(10, SIDE), rtol=1e-4, atol=1e-4)
    assert relay.moved["down"] < 2.3 * WEIGHT_BYTES


def test_a_tensor_of_many_pieces_is_resumed(remote, relay, served):
    add(ingest.Registry(served.registry), layers(11, side=2200), "long")
    relay.break_after("down", 9 << 20)
    np.testing.assert_array_equal(remote.open("long").tensors["w0"].numpy(), square(11, 2200))
    assert relay.breaks == []


def test_questions_are_answered_as_on_the_folder(remote, served):
    direct = ingest.Registry(served.registry)
    for name, tensors in (("base", weights()), ("tuned", tuned(weights(), 0))):
        add(direct, net(tensors), f"asked/{name}")
    direct.tag("asked/base", {"team": "a"})
    assert remote.rows("asked/*") == direct.rows("asked/*")
    assert [row["name"] for row in remote.rows("asked/*", where="tags ->> 'team' = 'a'")] == ["asked/base"]
    assert [row["fits"] for row in remote.fits("asked/*", opset=13)] == [True, True]
    assert [(row["name"], row["relation"]) for row in remote.related("asked/base")] == [
        ("asked/tuned", "fine-tune")
    ]


def test_a_list_goes_on_past_a_folder_that_the_service_cannot_read(remote, served):
    for name in ("sound", "looped"):
        add(ingest.Registry(served.registry), net(weights(1, 4)), f"listed/{name}")
    (loop := served.registry / "models/listed%2flooped/2").symlink_to("2")
    rows = remote.rows("listed/*", columns="name", on_error=(errors := []).append)
    loop.unlink()
    assert (rows, [error.code for error in errors]) == ([{"name": "listed/sound"}], ["unreadable"])


def test_what_is_read_is_checked(remote, served):
    served.publish("rotten", layers(12, side=SIDE))
    flip(chunk_file(ingest.Registry(served.registry), "rotten"), 5)
    with refused("damaged"):
        remote.open("rotten").tensors["w0"].numpy()


async def test_replicas_need_not_know_each_others_jobs(served, tmp_path):
    with (
        serving(tmp_path, "--registry", served.registry, token=TOKEN) as other,
        relaying(served.url, other.url) as balancer,
    ):
        balancer.break_after("up", WEIGHT_BYTES // 2)
        balancer.break_at(b'"published"')
        registry = ingest.Registry(balancer.url, token=TOKEN)
        result = await pushed(registry, layers(13, side=SIDE).SerializeToString(), "spread", aliases="prod")
        assert (result.version, balancer.breaks, registry.aliases("spread")) == (1, [], {"prod": 1})


async def test_a_refusal_in_mid_upload_is_heard_and_a_full_queue_is_waited_out(tmp_path, caplog):
    with serving(tmp_path, *PLUGIN, upload_bytes=1 << 20, queue=1) as small:
        with refused("limit-exceeded", "upload_bytes"):
            await pushed(small.url, layers(1, side=2500).SerializeToString(), "large")
        blocker = custom_model(tmp_path / "slow.onnx", "Misbehave", how="wait", mark=str(tmp_path / "mark"))
        small.upload("blocker", blocker.read_bytes())
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pushed, small.url, layers(1).SerializeToString(), "patient")
            await until(lambda: "waiting for the service" in caplog.text)
            (tmp_path / "mark.go").touch()
        assert ingest.Registry(small.url).open("patient").version == 1


def test_a_folder_is_no_object_and_an_object_no_folder(served):
    served.publish("plain", layers(1))
    assert served.get("/v1/storage/object?key=models").status_code == 204
    assert served.get("/v1/storage/object?key=models/plain/1/x").status_code == 204
    assert served.get("/v1/storage/entries?folder=registry.json").json() == []
    assert served.get("/v1/storage/object?key=registry.json&start=999999999999").content == b""


async def test_a_job_is_followed_through_many_broken_answers(remote, relay, tmp_path):
    mark = tmp_path / "mark"
    path = custom_model(tmp_path / "long.onnx", "Misbehave", how="wait", mark=str(mark))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(pushed, remote, path, "outlasting")
        await until(lambda: pids_in(mark))
        for _ in range(7):
            await anyio.sleep(0.2)
            relay.hang_up()
        (tmp_path / "mark.go").touch()
    assert remote.open("outlasting").version == 1


async def test_cancelling_the_call_cancels_the_job(remote, served, tmp_path):
    async with anyio.create_task_group() as tasks:
        path = custom_model(tmp_path / "slow.onnx", "Misbehave", how="wait", mark=str(tmp_path / "mark"))
        tasks.start_soon(pushed, remote, path, "slow")
        await until(lambda: pids_in(tmp_path / "mark"))
        await anyio.sleep(0.2)
        tasks.cancel_scope.cancel()
    assert served.get("/v1/jobs").json()["jobs"][0]["status"] == "cancelled"


async def test_cancelling_the_task_stops_the_upload(remote, relay, served, tmp_path):
    """The relay holds the upload back until the task is cancelled, and no socket buffers 64 MB."""
    path, cancelled = save(layers(1, side=4000), tmp_path / "large.onnx"), threading.Event()
    relay.breaks.append(lambda way, _: way == "up" and relay.moved["up"] > 1e6 and not cancelled.wait(60))
    task = asyncio.create_task(pushed(remote, path, "stopped"))
    await until(lambda: relay.moved["up"] > 1e6)
    uploader = relay.clients[-1]
    task.cancel()
    await asyncio.wait([task])
    cancelled.set()
    await until(lambda: uploader.fileno() < 0)
    assert (task.cancelled(), relay.moved["up"] < path.stat().st_size) == (True, True)
    assert "stopped" not in [job["name"] for job in served.get("/v1/jobs").json()["jobs"]]


async def test_a_job_whose_id_arrives_after_the_cancel_is_cancelled(remote, relay, served, tmp_path):
    path = custom_model(tmp_path / "slow.onnx", "Misbehave", how="wait", mark=str(tmp_path / "mark"))
    cancelled = threading.Event()
    relay.breaks.append(lambda way, data: way == "down" and b"data: " in data and not cancelled.wait(60))
    task = asyncio.create_task(pushed(remote, path, "late"))
    await until(lambda: pids_in(tmp_path / "mark"))
    task.cancel()
    await asyncio.wait([task])
    cancelled.set()
    await until(lambda: served.get("/v1/jobs").json()["jobs"][0]["status"] == "cancelled")


@pytest.mark.parametrize(
    "key",
    [
        "jobs",
        "staging",
        "receipts/00",
        "models/../jobs",
        "/etc/hostname",
        "models/m/receipt.json",
        "models//m",
    ],
)
def test_only_the_registrys_own_objects_are_served(served, key):
    for route, parameter in (("object", "key"), ("names", "folder"), ("entries", "folder")):
        assert refusal(served.get(f"/v1/storage/{route}", params={parameter: key})) == (
            400,
            "invalid-request",
        )


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (status(404), "not-a-registry"),
        (status(200), "not-a-registry"),
        (status(308, Location="https://127.0.0.1:1/"), "invalid-url"),
        (status(502), "unavailable"),
    ],
)
def test_another_server_is_told_from_a_service(answer, code):
    with serving_files() as site, refused(code):
        site.script["/v1/storage/object"] = [answer] * 5
        ingest.Registry(site.url).check()


@pytest.mark.parametrize("url", ["http://me:SECRET@127.0.0.1", "http://127.0.0.1/?SECRET", "https://"])
def test_a_url_holds_no_secret(url):
    with refused("invalid-url", "ONNX_INGEST_TOKEN"):
        ingest.Registry(url)
