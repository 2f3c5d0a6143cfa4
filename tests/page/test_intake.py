"""Getting models in: the plan, transfers and jobs."""

import gzip
import os
import shutil

import pytest
from playwright.sync_api import expect

import ingest
from tests.page.hands import button, choose, drop, expect_planned, expect_status, job_row, press, sign_in
from tests.page.proxy import buffering
from tests.support.registries import layers, original, save, tree
from tests.support.running import PATIENCE
from tests.support.serving import TOKEN, block, serving, tar_of

pytestmark = pytest.mark.slow


def test_every_chosen_file_is_planned_and_ends_with_an_outcome(page, served, tmp_path):
    for name in ("UP.ONNX", "real.pb", "noext"):
        save(layers(1), tmp_path / name)
    (tmp_path / "x.onnx.html").write_text("<!DOCTYPE html><html></html>")
    (tmp_path / "cut.onnx").write_bytes(layers(1).SerializeToString()[:2000])
    zipped = save(layers(2), tmp_path / "apart/zipped.onnx", "sub/zipped.bin")
    (tmp_path / "zipped.onnx.gz").write_bytes(gzip.compress(zipped.read_bytes()))
    page.goto(served.url)
    choose(page, *(file for file in tmp_path.iterdir() if file.is_file()))
    expect_planned(page, "UP", "cut", "noext", "real", "zipped")
    expect(page.locator(".left-out")).to_contain_text("x.onnx.html")
    expect(page.locator(".plan")).to_contain_text("It needs the data file sub/zipped.bin")
    expect(button(page, "Upload 5 models")).to_be_disabled()

    choose(page, tmp_path / "apart/sub/zipped.bin")
    for name, cause in (("a@b", "cannot hold '@'"), ("UP", "has the same name")):
        page.get_by_label("Name for noext").fill(name)
        expect(page.locator(".plan")).to_contain_text(cause)
    page.get_by_label("Name for noext").fill("team/typed")
    press(page, "Upload 5 models")
    for name in ("UP@1", "team/typed@1", "real@1", "zipped@1"):
        expect_status(page, name, "published")
    expect(job_row(page, "cut")).to_contain_text("cut.onnx: the file is cut off after 2,000 bytes: copy or")
    expect(job_row(page, "1 file")).to_contain_text("x.onnx.html: no ONNX model")
    assert original(ingest.Registry(served.registry), "zipped") == zipped.read_bytes()
    page.get_by_label("Only the 1 failed").check()
    expect(page.locator(".activity .name")).to_have_text(["cut"])

    choose(page, tmp_path / "UP.ONNX")
    expect_planned(page, "UP")
    expect(page.locator(".verdict")).to_have_text("next version, after UP@1")


def test_a_folder_goes_in_as_models_or_as_a_bundle(page, served, tmp_path):
    folder = tmp_path / "bert"
    for seed, name in enumerate(("encoder", "decoder")):
        save(layers(seed), folder / f"onnx/{name}.onnx", "weights/shared.bin")
    for file in ("tokenizer.json", f'the "{"ü" * 99}".txt', ".git/HEAD", "config.json.part"):
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text("{}")
    page.goto(served.url)
    drop(page, folder)
    expect_planned(page, "bert/onnx/decoder", "bert/onnx/encoder")
    expect(page.locator(".left-out li")).to_have_count(4)
    press(page, "Upload 2 models")
    for name in ("bert/onnx/decoder@1", "bert/onnx/encoder@1"):
        expect_status(page, name, "published")

    page.get_by_label("Choose a folder").set_input_files(folder)
    page.get_by_label("is a bundle").check()
    expect_planned(page, "bert")
    expect(page.locator(".left-out li")).to_have_count(2)
    press(page, "Upload 1 model")
    job_row(page, "bert@1").get_by_role("link").click()
    shutil.rmtree(folder / ".git")
    (folder / "config.json.part").unlink()
    stored = ingest.Registry(served.registry).open("bert").files
    assert {path: file.read_bytes() for path, file in stored.items()} == tree(folder)

    page.get_by_role("link", name="onnx/encoder.onnx", exact=True).click()
    expect(page.locator(".signature var").first).to_have_text("N")
    page.get_by_role("tab", name="Files").click()
    with page.expect_download() as download:
        press(page, "Download tokenizer.json")
    assert download.value.path().read_text() == "{}"


def test_data_files_of_one_name_are_never_guessed(page, served, tmp_path):
    pairs = [
        (save(layers(seed), tmp_path / f"{name}/{name}.onnx", "w.bin"), tmp_path / name / "w.bin")
        for seed, name in enumerate(("left", "right"))
    ]
    page.goto(served.url)
    for file in (*pairs[0], *pairs[1]):
        choose(page, file)
    expect(page.locator(".left-out li")).to_contain_text(["not clear which model it belongs to"] * 2)
    expect(page.locator(".plan p.bad")).to_contain_text(["It is not clear which w.bin is its own"] * 2)
    expect(button(page, "Upload 2 models")).to_be_disabled()

    press(page, "Discard")
    for pair in pairs:
        choose(page, *pair)
    press(page, "Upload 2 models")
    for model, data in pairs:
        expect_status(page, f"{model.stem}@1", "published")
        stored = ingest.Registry(served.registry).open(model.stem).files
        assert stored["w.bin"].read_bytes() == data.read_bytes()


@pytest.mark.parametrize(
    "steps",
    [
        ["a/a.onnx b/b.onnx", "a/w.bin"],
        ["a/a.onnx b/b.onnx a/w.bin", "b/w.bin"],
        ["a/a.onnx", "b/b.onnx", "a/w.bin"],
    ],
    ids=["one file for both", "the second file comes late", "each by itself"],
)
def test_no_model_gets_the_data_file_of_another(page, served, tmp_path, steps):
    for seed, name in enumerate("ab"):
        save(layers(seed), tmp_path / f"{name}/{name}.onnx", "w.bin")
    page.goto(served.url)
    for step in steps:
        drop(page, *(tmp_path / file for file in step.split()))
    expect(page.locator(".left-out")).to_contain_text("w.bin")
    expect(page.locator(".plan p.bad")).to_contain_text(["It is not clear which w.bin is its own"] * 2)
    expect(button(page, "Upload 2 models")).to_be_disabled()


def test_the_page_lists_the_files_that_it_sends(page, served, tmp_path):
    """The page's own tar is sent with one member's name altered, as no checksum of a tar would notice."""
    folder = save(layers(1), tmp_path / "listed/m.onnx").parent
    (folder / "notes.txt").write_text("x")
    page.add_init_script("""
        const send = XMLHttpRequest.prototype.send;
        XMLHttpRequest.prototype.send = async function (body) {
            const bytes = new Uint8Array(await body.arrayBuffer());
            bytes[new TextDecoder("latin1").decode(bytes).indexOf("notes.txt")] ^= 1;
            send.call(this, new Blob([bytes], { type: body.type }));
        };
    """)
    page.goto(served.url)
    drop(page, folder)
    page.get_by_label("is a bundle").check()
    expect_planned(page, "listed")
    press(page, "Upload 1 model")
    expect(job_row(page, "listed")).to_contain_text("'notes.txt' is in the list of files, but did not arrive")


def test_a_tensor_that_only_remembers_a_data_file_needs_none(page, served, tmp_path):
    proto = layers(1)
    proto.graph.initializer[0].external_data.add(key="location", value="once.bin")
    page.goto(served.url)
    choose(page, save(proto, tmp_path / "loaded.onnx"))
    press(page, "Upload 1 model")
    expect_status(page, "loaded@1", "published")


def test_a_retried_job_keeps_its_labels(page, served):
    (source := served.registry.parent / "root/mended.onnx").write_bytes(b"junk")
    served.outcome(served.post("/v1/jobs", json={"source": str(source), "aliases": ["prod"]}))
    save(layers(1), source)
    page.goto(served.url)
    press(job_row(page, "mended"), "Retry")
    expect_status(page, "mended@1", "published")
    assert ingest.Registry(served.registry).aliases("mended") == {"prod": 1}


def test_an_event_source_stops_when_its_job_has_ended(page, served):
    follow = """url => new Promise((resolve) => {
        const [source, statuses] = [new EventSource(url), []];
        source.onmessage = ({ data }) => statuses.push(JSON.parse(data).status) > 1 && resolve(statuses);
        source.onerror = () => source.readyState === EventSource.CLOSED && resolve(statuses);
    })"""
    job = served.publish("followed", layers(1))
    page.goto(served.url)
    assert page.evaluate(follow, f"v1/jobs/{job['id']}/events") == ["published"]


def test_a_late_or_failed_answer_leaves_no_stale_plan(page, served, tmp_path):
    held = []
    first, second, third = (save(layers(1), tmp_path / f"{name}.onnx") for name in ("one", "two", "three"))
    page.route("**/v1/plan", lambda route: held.append(route) if is_grouping(route) else route.continue_())

    def is_grouping(route):
        return isinstance(route.request.post_data_json, dict)

    def next_held():
        while not held:
            page.wait_for_timeout(20)
        return held.pop()

    page.goto(served.url)
    choose(page, first)
    discarded = next_held()
    press(page, "Discard")
    choose(page, second)
    earlier = next_held()
    choose(page, third)
    earlier.continue_()
    latest = next_held()
    discarded.continue_()
    expect(page.locator(".verdict")).to_have_text(["new model"])
    expect_planned(page, "two")
    expect(button(page, "Upload 1 model")).to_be_disabled()

    latest.fulfill(status=500)
    expect(page.locator(".plan").get_by_role("alert")).to_be_visible()
    expect(button(page, "Upload 1 model")).to_be_disabled()
    press(page.locator(".plan"), "Try again")
    next_held().continue_()
    expect_planned(page, "two", "three")
    expect(button(page, "Upload 2 models")).to_be_enabled()


def test_thousands_of_files_are_planned(page, served, tmp_path):
    save(layers(1), tmp_path / "many/model.onnx")
    for number in range(2000):
        (tmp_path / f"many/note-{number}.txt").touch()
    page.goto(served.url)
    page.get_by_label("Choose a folder").set_input_files(tmp_path / "many")
    expect(page.locator(".left-out")).to_contain_text("2,000 files would be left out")
    page.get_by_label("is a bundle").check()
    expect(page.locator(".plan")).to_contain_text("bundle · 2,001 files")


def test_an_archive_of_several_models_can_follow_its_remedy(page, served, tmp_path):
    content = layers(1).SerializeToString()
    (tmp_path / "pair.tar.gz").write_bytes(tar_of(("a.onnx", content), ("b.onnx", content), mode="w:gz"))
    (tmp_path / "huge.onnx").write_bytes(bytes(9 << 20))
    page.goto(served.url)
    choose(page, *tmp_path.iterdir())
    expect(page.locator(".plan")).to_contain_text("over the limit")
    page.get_by_label("Upload huge.onnx").uncheck()
    press(page, "Upload 1 model")
    expect(job_row(page, "1 file")).to_contain_text("huge.onnx: unticked")
    expect(job_row(page, "pair").get_by_role("alert")).to_have_text(
        "invalid-request the upload has 2 .onnx files: send one model at a time, or all as a bundle"
    )
    press(page, "Send as a bundle")
    expect_status(page, "pair@1", "published")


def test_a_transfer_shows_its_bytes_and_is_cancelled_and_retried(page, served, tmp_path):
    network = page.context.new_cdp_session(page)
    network.send("Network.enable")
    limits = {"offline": False, "latency": 0, "downloadThroughput": -1}
    page.goto(served.url)
    choose(page, save(layers(1, side=1024), tmp_path / "slow.onnx"))
    network.send("Network.emulateNetworkConditions", {**limits, "uploadThroughput": 30_000})
    press(page, "Upload 1 model")
    expect(row := job_row(page, "slow")).to_contain_text("kB of 4.2 MB")
    with page.expect_event("dialog", lambda dialog: dialog.type == "beforeunload"):
        page.evaluate("setTimeout(() => location.reload())")
    press(row, "Cancel")
    expect_status(page, "slow", "cancelled")
    network.send("Network.emulateNetworkConditions", {**limits, "uploadThroughput": -1})
    press(row, "Retry")
    expect_status(page, "slow@1", "published")


def test_a_cancel_reaches_a_job_whose_answer_has_not_come(page, served, tmp_path):
    """The first cancel is lost, as when it reaches another replica."""
    _, release = block(served, tmp_path)
    content = (source := save(layers(6), tmp_path / "late.onnx")).read_bytes()
    page.route("**/v1/models/late?*", lambda route: None)
    page.route("**/v1/jobs?mark=*", lambda route: route.fulfill(status=204))
    page.goto(served.url)
    choose(page, source)
    with page.expect_request("**/v1/models/late?*") as sent:
        press(page, "Upload 1 model")
    press(job_row(page, "late"), "Cancel")
    with page.expect_response(
        lambda response: response.request.method == "DELETE" and "?" not in response.url
    ):
        accepted = served.put(sent.value.url, content=content)  # the bytes had left the browser
    release()
    assert served.outcome(accepted)["status"] == "cancelled"
    expect_status(page, "late", "cancelled")


def test_clicks_focus_and_selections_survive_events(page, served, tmp_path):
    _, release = block(served, tmp_path)
    source = save(layers(5), served.registry.parent / "root/named.onnx")
    served.post("/v1/jobs", json={"source": str(source)}).raise_for_status()
    page.goto(served.url)
    (cancel := button(job_row(page, "named"), "Cancel")).focus()
    job_row(page, "blocker").first.locator(".name").evaluate("name => getSelection().selectAllChildren(name)")
    served.delete(served.upload("passing", source.read_bytes()).headers["Location"])
    expect_status(page, "passing", "cancelled")
    expect(cancel).to_be_focused()
    assert page.evaluate("String(getSelection())") == "blocker"

    cancel.hover()
    page.mouse.down()
    served.upload("pushing", source.read_bytes())  # its row would push the button away
    page.wait_for_timeout(250)
    page.mouse.up()
    expect_status(page, "named", "cancelled")

    press(job_row(page, "named"), "Retry")
    expect(job_row(page, "named").locator(".chip")).to_have_text(["queued", "cancelled"])
    job_row(page, "passing").get_by_label("Choose it again").set_input_files(source)
    expect_planned(page, "passing")
    press(page, "Upload 1 model")
    expect(page.locator(".activity")).to_contain_text("the service's queue is full")
    release()
    for name in ("named@1", "passing@1"):
        expect_status(page, name, "published")


def test_the_service_goes_away_and_comes_back(page, tmp_path):
    (tmp_path / "inbox").mkdir()
    (tmp_path / "service.toml").write_text("[watch]\nsettle = 1\n")
    with serving(tmp_path) as served:
        served.publish("before", layers(1))
        page.goto(served.url)
        choose(page, save(layers(2), tmp_path / "during.onnx"))
        expect(button(page, "Upload 1 model")).to_be_enabled()
        expect(page.locator("main td a")).to_have_text(["before"])
        page.route("**/v1/models/during?*", lambda route: (served.process.kill(), route.abort()), times=1)
        press(page, "Upload 1 model")
        expect(job_row(page, "during")).to_contain_text("the service is away")
    expect(page.locator("header")).to_contain_text("Reconnecting")
    page.locator("main td a").click()
    expect(page.locator("main").get_by_role("alert")).to_contain_text("The service does not answer")
    expect(button(page, "Try again")).to_be_visible()

    with serving(tmp_path, "--port", served.base_url.port, "--watch", "inbox", "--config", "service.toml"):
        expect(page.locator(".signature")).to_be_visible()
        expect_status(page, "during@1", "published")
        expect(page.locator("header")).not_to_contain_text("Reconnecting")

        content = layers(3).SerializeToString()
        (tmp_path / "start").write_bytes(content[:2000])
        os.rename(tmp_path / "start", arriving := tmp_path / "inbox/arriving.onnx")
        expect(job_row(page, "arriving").first).to_contain_text("watched folder")
        expect(job_row(page, "arriving").get_by_role("button")).to_have_count(0)
        with arriving.open("ab", buffering=0) as file:
            while job_row(page, "arriving").locator(".chip").all_inner_texts() != ["incomplete"]:
                assert file.write(content[file.tell() : -1][:1]), "the copy never showed as incomplete"
                page.wait_for_timeout(50)
            file.write(content[file.tell() :])
        expect_status(page, "arriving", "published")


def test_hidden_tabs_leave_the_browsers_connections_free(page, served):
    """A headless browser hides no tab, so the test says so in its place."""
    hide = """hidden => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    for tab in [page, *(page.context.new_page() for _ in range(6))]:
        with tab.expect_response("**/v1/jobs/events"):
            tab.goto(served.url)
        tab.evaluate(hide, True)
    served.publish("meanwhile", layers(1))
    page.evaluate(hide, False)
    expect_status(page, "meanwhile@1", "published")


def test_a_cancel_stops_an_upload_that_a_buffering_proxy_passes_on_later(page, served, tmp_path):
    with buffering(served.url) as proxy:
        page.goto(proxy.url)
        choose(page, save(layers(7), tmp_path / "buffered.onnx"))
        press(page, "Upload 1 model")
        assert proxy.has_upload.wait(PATIENCE)
        with page.expect_response(lambda response: response.request.method == "DELETE"):
            press(job_row(page, "buffered"), "Cancel")
        assert served.outcome(proxy.pass_on())["status"] == "cancelled"
        expect_status(page, "buffered", "cancelled")
    assert served.get("/v1/models/buffered").status_code == 404


def test_a_refused_archive_keeps_its_row_and_can_be_chosen_again(page, served, tmp_path):
    whole = tar_of(("model.onnx", layers(1).SerializeToString()), mode="w:gz")
    (archive := tmp_path / "cut.tar.gz").write_bytes(whole[:-20])
    os.utime(archive, (1e9, 1e9))  # Chromium sees no change of a file within the same second
    page.goto(served.url)
    choose(page, archive)
    for name in (".", ".."):
        page.get_by_label("Name for").fill(name)
        expect(page.locator(".plan")).to_contain_text(f"the name '{name}' for a step in a path")
    page.get_by_label("Name for").fill("repacked")
    press(page, "Upload 1 model")
    expect(row := job_row(page, "repacked")).to_contain_text("Pack the files again")
    archive.write_bytes(whole)
    press(row, "Retry")
    expect(row).to_contain_text("has changed or gone")
    expect(button(row, "Retry")).to_have_count(0)
    page.reload()
    row.get_by_label("Choose it again").set_input_files(archive)
    expect_planned(page, "repacked")
    press(page, "Upload 1 model")
    expect_status(page, "repacked@1", "published")


def test_the_row_of_a_watched_file_goes_when_that_is_deleted_or_repaired(page, tmp_path):
    (inbox := tmp_path / "inbox").mkdir()
    for name in ("deleted", "repaired"):
        (inbox / f"{name}.onnx").write_text("<html>")
    with serving(tmp_path, "--watch", inbox, variables={"ONNX_INGEST_WATCH_SETTLE": "0.05"}) as served:
        page.goto(served.url)
        expect(chips := page.locator(".activity li .chip")).to_have_text(["failed", "failed"])
        (inbox / "deleted.onnx").unlink()
        save(layers(1), tmp_path / "good.onnx").replace(inbox / "repaired.onnx")
        expect(chips).to_have_text(["published"])


def test_staying_after_a_sign_out_keeps_the_token(page, tmp_path):
    with serving(tmp_path, token=TOKEN) as served:
        page.goto(served.url)
        sign_in(page, TOKEN)
        choose(page, save(layers(1), tmp_path / "kept.onnx"))
        expect_planned(page, "kept")
        with page.expect_event("dialog"):
            button(page, "Sign out").click(no_wait_after=True)
        press(page, "Upload 1 model")
        expect_status(page, "kept@1", "published")
        press(page, "Sign out")
        expect(page.get_by_label("Token")).to_be_visible()


def test_a_proxys_own_json_is_not_taken_for_the_services(page, served, tmp_path):
    def refuse(route):
        route.fulfill(status=413, json={"error": "Payload Too Large"})

    page.route("**/v1/models/proxied*", refuse)
    page.goto(served.url)
    choose(page, save(layers(8), tmp_path / "proxied.onnx"))
    press(page, "Upload 1 model")
    for _ in range(2):
        expect(job_row(page, "proxied")).to_contain_text("A proxy before the service refuses")
        page.reload()
