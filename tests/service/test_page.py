"""The page in headless Chromium."""

import os
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.registries import layers, save
from tests.support.running import PATIENCE
from tests.support.serving import TOKEN, serving

HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
LOOPBACK_ONLY = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip)("there is no `chromium` on PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        # Chromium's sandbox cannot start as root, and only then does Playwright get to pass --no-sandbox.
        yield playwright.chromium.launch(
            executable_path=chromium, args=QUIET + LOOPBACK_ONLY, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def page(browser):
    """It must run no script of a model's, throw nothing, and not even try another origin."""
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        page, faults, hosts = context.new_page(), [], set()
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        yield page
    assert (faults, len(hosts - {""})) == ([], 1)


@pytest.mark.parametrize("token", [None, TOKEN])
def test_a_model_is_uploaded_and_explored(page, tmp_path, token):
    source = save(layers(1, 3, 4), tmp_path / "net.onnx", "weights.bin")
    with serving(tmp_path, token=token) as served:
        served.publish(HOSTILE, layers(1, 2))
        assert "default-src 'self'" in page.goto(served.url).headers["content-security-policy"]
        if token:
            for attempt in ("wrong", token):
                expect(page.locator("#refused")).to_be_visible(visible=attempt == token)
                page.get_by_label("Token").fill(attempt)
                page.get_by_role("button", name="Sign in").click()
        expect(page.locator("main td a")).to_have_text([HOSTILE])
        page.get_by_label("Name of the upload").fill(HOSTILE)
        page.locator("#files").set_input_files([source, tmp_path / "weights.bin"])
        expect(page.locator("main td").nth(1)).to_have_text("2")

        page.locator("main td a").click()
        expect(page.locator("h1")).to_have_text(f"{HOSTILE}@2")
        expect(page.locator(".signature var").first).to_have_text("N")
        expect(page.locator(".chart span")).to_have_text(["Linear", "3"])
        expect(page.locator("tr", has_text="w0")).to_contain_text("shared")
        page.get_by_text("Changes from version 1").click()
        expect(page.locator(".history tr", has_text="Linear").locator("del, ins")).to_have_text(["2", "3"])
        with page.expect_download() as download:
            page.get_by_role("button", name="IR", exact=True).click()
        assert download.value.path().read_bytes() == served.get("/v1/models/" + HOSTILE + "/-/ir").content

        page.get_by_role("tab", name="Graph").click()
        netron = page.frame_locator("iframe")
        expect(netron.locator(".node", has_text="32\N{MULTIPLICATION SIGN}32")).to_have_count(3)
        expect(netron.locator("#message-text")).to_be_hidden()


def test_the_list_is_searched_and_paged_and_a_dropped_file_shows_its_failure(page, served):
    body = layers(1).SerializeToString()
    for accepted in [served.upload(f"zoo/m{number:02}", body) for number in range(52)]:
        served.outcome(accepted)
    page.goto(served.url)
    names = page.locator("main td a")
    expect(names).to_have_count(50)
    page.get_by_role("button", name="Next").click()
    expect(names).to_have_text(["zoo/m50", "zoo/m51"])
    page.get_by_label("Search").fill("M07 op:Linear")
    expect(names).to_have_text(["zoo/m07"])

    dropped = page.evaluate_handle("""() => {
        const transfer = new DataTransfer();
        transfer.items.add(new File(["<!DOCTYPE html><html></html>"], "page.onnx"));
        return transfer;
    }""")
    page.dispatch_event("body", "drop", {"dataTransfer": dropped})
    expect(page.locator("#jobs li", has_text="failed")).to_contain_text("not-onnx")
    page.get_by_label("Only the 1 failed").check()
    expect(page.locator("#jobs li .name")).to_have_text(["page"])

    page.goto(f"{served.url}/#100%")
    expect(page.locator("main")).to_contain_text("there is no model 100%")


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
    expect(page.locator("#jobs li").first).to_contain_text("meanwhile@1")
