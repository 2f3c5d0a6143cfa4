import json

import anyio
import pytest
from huggingface_hub import constants

from ingest.net.retry import Backoff
from ingest.sources.remote.clients import Clients
from tests.support import zoo
from tests.support.bundles import make_bundle
from tests.support.registries import layers, save
from tests.support.running import PATIENCE, add_model, rows_of, run_cli, until
from tests.support.web import cut, status

pytestmark = pytest.mark.asyncio(loop_scope="module")

FIRST, SECOND = "1" * 40, "2" * 40


@pytest.fixture
def hub(site, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", site.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "hf_SECRET")
    return site


def commit(hub, folder, sha, revision="main"):
    hub.put(folder, lead := f"/org/repo/resolve/{sha}/")
    siblings = [{"rfilename": path.removeprefix(lead)} for path in hub.files if path.startswith(lead)]
    hub.files[f"/api/models/org/repo/revision/{revision}"] = json.dumps(
        {"sha": sha, "siblings": siblings}
    ).encode()


def tree_page(paths, following=None):
    body = json.dumps([{"type": "file", "path": path, "size": 1} for path in paths]).encode()
    return lambda handler: handler.answer(
        200, {"Link": f'<{following}>; rel="next"'} if following else {}, body
    )


@pytest.mark.parametrize(
    ("rest", "exclude", "names"),
    [
        ("", (), ["onnx/a b", "onnx/q8", "top"]),
        ("/onnx/", ("q8.onnx",), ["onnx/a b"]),
        ("@v1.0/top.onnx", (), ["top"]),
        ("@refs/pr/3/onnx", (), ["onnx/a b", "onnx/q8"]),
        ("@dev%2Fx/top.onnx", (), ["top"]),
    ],
)
async def test_a_url_names_a_repository_a_folder_or_a_file(
    hub, tmp_path, results_of, digest_of, rest, exclude, names
):
    for seed, name in enumerate(["top", "onnx/a b", "onnx/q8", ".hidden/x"]):
        add_model(tmp_path / f"{name}.onnx", seed, external=True)
    for revision in ("main", "v1.0", "refs/pr/3", "dev/x"):
        commit(hub, tmp_path, FIRST, revision)
    results = await results_of(f"hf://org/repo{rest}", exclude=exclude, force=True)
    expected = [(f"org/repo/{name}", await digest_of(tmp_path / f"{name}.onnx")) for name in names]
    assert [(result.name, result.digest) for result in results] == expected


@pytest.mark.parametrize("url", ["hf://org/other", "hf://org/repo@nowhere", "hf://org/repo/m"])
async def test_what_is_not_there(hub, tmp_path, results_of, url):
    commit(hub, add_model(tmp_path / "m.onnx").parent, FIRST)
    [result] = await results_of(url)
    assert (result.source, result.error.code) == (url, "not-found")


async def test_one_commit_serves_a_model_and_is_not_downloaded_twice(pipeline, hub, tmp_path, digest_of):
    old, new = (add_model(tmp_path / str(seed) / "m.onnx", seed, external=True) for seed in (1, 2))
    commit(hub, old.parent, FIRST)
    moves_on = [lambda handler: handler.serve(midway=lambda: commit(hub, new.parent, SECOND))]
    hub.script[f"/org/repo/resolve/{FIRST}/m.onnx"] = moves_on
    hub.script[f"/org/repo/resolve/{FIRST}/m.onnx.data"] = [cut(100)]
    hub.script["/api/models/org/repo/revision/main"] = [status(502), cut(10)]
    first, second = [await pipeline.add("hf://org/repo/m.onnx", "pinned") for _ in range(2)]
    assert [first.digest, second.digest] == [await digest_of(old), await digest_of(new)]
    assert pipeline.registry.open("pinned@1").manifest.provenance.source == f"hf://org/repo@{FIRST}/m.onnx"
    hub.requests.clear()
    assert (await pipeline.add("hf://org/repo/m.onnx", "pinned")).skipped
    assert len(hub.requests) == 1
    assert not (await pipeline.add("hf://org/repo/m.onnx", "pinned", force=True)).skipped


@pytest.mark.parametrize("url", ["hf://org/repo", "hf://models/org/repo"])
async def test_a_large_repository_is_paged_through(hub, tmp_path, results_of, url):
    commit(hub, add_model(tmp_path / "a.onnx").parent, FIRST)
    hub.put(add_model(tmp_path / "z.onnx").parent, f"/org/repo/resolve/{FIRST}/")
    tree = f"/api/models/org/repo/tree/{FIRST}"
    hub.script[tree] = [
        tree_page(["a.onnx"], f"{hub.url}{tree}?cursor=1"),
        status(503),
        tree_page(["z.onnx"]),
    ]
    results = await results_of(url)
    assert [(result.name, result.error) for result in results] == [("org/repo/a", None), ("org/repo/z", None)]
    assert [request.query for request in hub.asked(tree)] == ["recursive=true", "cursor=1", "cursor=1"]


async def test_a_repository_is_listed_whole(hub, tmp_path):
    (add_model(tmp_path / "onnx/m.onnx").parent.parent / "config.json").write_text("{}")
    commit(hub, tmp_path, FIRST)
    folder = await anyio.to_thread.run_sync((clients := Clients()).listing, "hf://org/repo", None)
    await clients.aclose()
    assert folder[:3] == ("hf://org/repo", "org/repo", f"hf://org/repo@{FIRST}")
    assert [member.path for member in folder.files] == ["config.json", "onnx/m.onnx"]


@pytest.mark.parametrize(
    ("answer", "code", "words"),
    [
        (status(403, X_Error_Code="GatedRepo"), "access-denied", "gated"),
        (status(401, X_Error_Code="GatedRepo"), "access-denied", "gated"),
        (status(401), "not-found", "private"),
        (
            status(401, X_Error_Message="Invalid credentials in Authorization header"),
            "access-denied",
            "token",
        ),
        (status(407), "access-denied", "proxy"),
    ],
)
async def test_a_refusal_has_its_cause(hub, tmp_path, results_of, answer, code, words):
    commit(hub, add_model(tmp_path / "m.onnx").parent, FIRST)
    hub.script[f"/org/repo/resolve/{FIRST}/m.onnx"] = [answer]
    [result] = await results_of("hf://org/repo/m.onnx", force=True)
    assert (result.error.code, words in result.error.message) == (code, True)


async def test_a_spent_rate_limit_is_waited_out(hub, tmp_path, results_of, monkeypatch):
    pauses, pause_after = [], Backoff.pause_after
    monkeypatch.setattr(Backoff, "pause_after", lambda *given: pauses.append(pause_after(*given)) or 0)
    commit(hub, add_model(tmp_path / "m.onnx").parent, FIRST)
    hub.script["/api/models/org/repo/revision/main"] = [status(429, RateLimit='"api";r=0;t=280')]
    [result] = await results_of("hf://org/repo/m.onnx")
    assert (result.error, pauses) == (None, [281])


async def test_the_listing_is_vetted_too(hub, results_of):
    [result] = await results_of("hf://org/repo", allow_url=lambda url: False)
    assert (result.error.code, hub.requests) == ("url-refused", [])


async def test_a_stalled_listing_can_be_cancelled(pipeline, hub, results_of):
    hub.script["/api/models/org/repo/revision/main"] = [lambda _: hub.go.wait(2 * PATIENCE)] * 2
    with anyio.fail_after(PATIENCE / 4):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pipeline.add, "hf://org/repo")
            tasks.start_soon(results_of, "hf://org/repo")
            await until(lambda: len(hub.requests) == 2)
            tasks.cancel_scope.cancel()
        await anyio.lowlevel.checkpoint()
    assert len(hub.requests) == 2


async def test_a_client_that_cannot_be_set_up_fails_only_its_source(hub, tmp_path, monkeypatch, results_of):
    monkeypatch.setattr(constants, "ENDPOINT", "http://127.0.0.1:SECRET")
    failed, local = await results_of("hf://org/repo", add_model(tmp_path / "beside.onnx"))
    assert (failed.error.code, local.status) == ("download-failed", "published")
    assert "SECRET" not in failed.error.message


async def test_the_command_sends_the_token_to_the_hub_alone(site, other_site, tmp_path):
    commit(site, add_model(tmp_path / "repo/m.onnx").parent, FIRST)
    other_site.put(tmp_path / "repo")
    site.script[f"/org/repo/resolve/{FIRST}/m.onnx"] = [
        status(302, Location=f"{other_site.url}/m.onnx?SECRET")
    ]
    variables = {"HF_ENDPOINT": site.url, "HF_TOKEN": "hf_SECRET"}
    run = run_cli(tmp_path, "add", "hf://org/repo", "--json", "--log-level", "debug", **variables)
    assert [(row["source"], row["status"]) for row in rows_of(run.stdout)] == [
        ("hf://org/repo/m.onnx", "published")
    ]
    assert {request.headers["authorization"] for request in site.requests} == {"Bearer hf_SECRET"}
    assert ["authorization" in request.headers for request in other_site.requests] == [False]
    assert "SECRET" not in run.stdout + run.stderr


@pytest.mark.zoo
async def test_a_published_model(results_of, digest_of):
    [result] = await results_of("hf://Xenova/all-MiniLM-L6-v2/onnx", include="model_quantized.onnx")
    assert result.name == "Xenova/all-MiniLM-L6-v2/onnx/model_quantized"
    assert result.digest == await digest_of(zoo.path("minilm-q8"))


async def test_a_repository_is_one_bundle(pipeline, hub, tmp_path):
    commit(hub, make_bundle(tmp_path), FIRST)
    hub.script[f"/org/repo/resolve/{FIRST}/onnx/decoder.onnx.data"] = [cut(100)]
    result = await pipeline.add("hf://org/repo", bundle=True)
    assert (result.name, result.digest) == (
        "org/repo",
        (await pipeline.add(tmp_path, "b", bundle=True)).digest,
    )
    assert pipeline.registry.open("org/repo").manifest.provenance.source == f"hf://org/repo@{FIRST}"
    hub.requests.clear()
    assert (await pipeline.add("hf://org/repo", bundle=True)).skipped
    assert not [request for request in hub.requests if "/resolve/" in str(request)]
    async with pipeline.add_many("hf://org/repo", exclude="docs") as results:
        assert len([result async for result in results]) == 3
    assert results.left_out == ["hf://org/repo/empty", "hf://org/repo/tokenizer.json"]


async def test_a_repositorys_hidden_files_are_told_of(pipeline, hub, tmp_path):
    save(layers(1), tmp_path / "m.onnx", ".weights")
    for path in (".gitattributes", ".github/a", ".github/b"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text("x")
    commit(hub, tmp_path, FIRST)
    for is_skipped in (False, True):
        async with pipeline.add_many("hf://org/repo", name="hidden", bundle=True) as results:
            [result] = [result async for result in results]
        [warning] = result.warnings
        assert result.skipped == is_skipped and "(.gitattributes, .github/)" in warning.message
        assert results.left_out == ["hf://org/repo/.gitattributes", "hf://org/repo/.github/"]
