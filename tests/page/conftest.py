"""The page in headless Chromium."""

import os
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.buckets import in_bucket, proxy, s3_server  # noqa: F401
from tests.support.clouds import no_cloud_settings  # noqa: F401
from tests.support.running import PATIENCE
from tests.support.serving import PLUGIN, serving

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


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """With no token, one worker, room for three jobs, and the folder `root` for jobs to name."""
    (root := (folder := tmp_path_factory.mktemp("page")) / "root").mkdir()
    with serving(folder, *PLUGIN, "--root", root, queue=3, upload_bytes=8 << 20) as served:
        yield served


@pytest.fixture
def page(browser):
    """It must run no script of a model's, throw nothing, and not even try another origin."""

    def answer(dialog):
        if dialog.type != "beforeunload":
            faults.append(dialog.message)
        dialog.dismiss()

    with browser.new_context(permissions=["clipboard-read"]) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page, faults, hosts = context.new_page(), [], set()
        page.on("dialog", answer)
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        yield page
    assert (faults, len(hosts - {""})) == ([], 1)
