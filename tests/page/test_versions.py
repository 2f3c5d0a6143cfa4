"""Finding, understanding and managing versions."""

import shlex
from urllib.parse import quote

import onnx
import pytest
from playwright.sync_api import expect

import ingest
from tests.page.hands import HOSTILE, button, choose, expect_status, open_tab, press, sign_in
from tests.support.models import model
from tests.support.registries import add, chunk_file, flip, layers, save, square
from tests.support.running import run_cli
from tests.support.serving import TOKEN, serving

pytestmark = pytest.mark.slow

ROLES = "".join(
    f'[[service.tokens]]\nname = "{role}r"\nrole = "{role}"\nenv = "{role}"\n' for role in ("read", "write")
)


@pytest.fixture(scope="module")
def registry(served):
    registry = ingest.Registry(served.registry)
    for number in range(52):
        add(registry, layers(1), f"zoo/m{number:02}")
    return registry


def test_the_list_is_searched_and_paged_in_the_url(page, served, registry):
    add(registry, layers(2), "zoo/m07")
    registry.alias("zoo/m07@1", "prod")
    registry.tag("zoo/m07@1", {"owner": "Data Science"})
    page.goto(f"{served.url}/#?q=zoo")
    names = page.locator("main .name")
    expect(page.locator("main")).to_contain_text("1\N{EN DASH}50 of 52 models")
    expect(page.locator("main tr", has_text="m07").locator(".chip")).to_have_text(
        ["owner=Data Science on 1", "@prod → 1"]
    )
    press(page, "Next")
    page.reload()
    expect(names).to_have_text(["zoo/m50", "zoo/m51"])
    page.get_by_label("Search").fill("")
    page.get_by_label("Search").press_sequentially("tag:owner=Data Science", delay=15)
    expect(names).to_have_text(["zoo/m07"])
    names.get_by_role("link").click()
    expect(page.locator("h1")).to_have_text("zoo/m07@1")
    page.go_back()
    expect(page.get_by_label("Search")).to_have_value("tag:owner=Data Science")
    page.goto(f"{served.url}/#100%")
    expect(page.locator("main")).to_contain_text("there is no model 100%")


def test_a_version_is_explored_and_downloaded(page, served, registry, tmp_path):
    source = model("g (float[N, 32] x) => (float[N, 32] y) { y = MatMul(x, w0) }", opset=13, w0=square(1))
    add(registry, source, HOSTILE)
    answer = page.goto(f"{served.url}/#{quote(HOSTILE)}")
    assert "default-src 'self'" in answer.headers["content-security-policy"]
    expect(page.locator("h1")).to_have_text(f"{HOSTILE}@1")
    expect(page.locator(".chart span")).to_have_text(["Linear", "1"])
    expect(page.locator("tr", has_text="w0")).to_contain_text("shared")

    open_tab(page, "Cost")
    macs = page.locator("dl div", has_text="Multiply-accumulates").locator("dd")
    expect(macs).to_contain_text("N")
    page.get_by_label("N", exact=True).fill("x")
    expect(page.get_by_role("alert")).to_contain_text("N must be a whole number, not x")
    page.get_by_label("N", exact=True).fill("1,000")
    page.reload()
    expect(macs).to_have_text(f"{1000 * 32 * 32:,}")

    def downloaded():
        with page.expect_download() as download:
            press(page, "Download")
        return download.value.path().read_bytes()

    open_tab(page, "Download")
    expect(page.get_by_label("the source's opset (13)")).to_be_checked()
    assert onnx.load_from_string(downloaded()).opset_import[0].version == 13
    page.get_by_label("Opset", exact=True).fill("5")
    press(page, "Download")
    expect(page.get_by_role("alert")).to_contain_text("a number from 11")
    page.get_by_label("Opset", exact=True).fill("18")
    assert onnx.load_from_string(exported := downloaded()).opset_import[0].version == 18
    press(page, "Copy")
    _, *arguments = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert run_cli(tmp_path, *arguments).returncode == 0
    assert (tmp_path / arguments[2]).read_bytes() == exported
    page.get_by_label("The original").check()
    assert downloaded() == source.SerializeToString()


def test_any_two_versions_are_compared_to_the_last_row(page, served, registry):
    for seeds in (range(120), [1], range(200, 330)):
        add(registry, layers(*seeds, side=4), "deep")
    changes = registry.diff("deep@1", "deep@3")
    page.goto(f"{served.url}/#deep?tab=compare")
    expect(page.get_by_label("From")).to_have_value("deep@2")
    page.get_by_label("From").select_option("deep@1")
    press(page, f"Show all {len(changes)}")
    expect(page.locator("tbody tr")).to_have_count(len(changes))
    expect(page.get_by_role("link", name="tensor 130")).to_be_visible()
    page.get_by_role("link", name="operator 1").click()
    page.reload()
    expect(page.locator("del, ins")).to_have_text(["120", "130"])
    page.get_by_label("From").select_option(label="another model…")
    page.get_by_label("The other model").fill("zoo/m00")
    press(page, "Compare")
    expect(page.locator("tr", has_text="Linear").locator("del, ins")).to_have_text(["1", "130"])


def test_damage_hides_only_what_is_damaged(page, served, registry):
    for seed in (71, 72):
        add(registry, layers(seed), "hurt")
    flip(served.registry / "models/hurt/1", 40)
    flip(chunk_file(registry, "hurt@2"), 0)
    page.goto(f"{served.url}/#hurt?tab=history")
    expect(page.locator("tr", has_text="Version 1")).to_contain_text("damaged")
    add(registry, layers(73), "hurt")
    expect(page.locator("h1")).to_have_text("hurt@3")
    page.goto(f"{served.url}/#hurt@2?tab=download&as=original")
    press(page, "Download")
    expect(page.get_by_role("alert")).to_contain_text("Upload its source again")
    flip(chunk_file(registry, "hurt@2"), 0)
    with page.expect_download():
        press(page, "Try again")
    page.goto(f"{served.url}/#hurt@1")
    press(page, "Remove…")
    press(page, "Remove for good")
    expect(page.locator("h1")).to_have_text("hurt@3")
    expect(page.locator("main")).not_to_contain_text("damaged")


def test_each_role_manages_as_far_as_it_may(page, tmp_path):
    registry = ingest.Registry(tmp_path / "registry")
    for seed in (1, 2, 3):
        add(registry, layers(seed), "m")
    registry.alias("m@1", "prod")
    (tmp_path / "c.toml").write_text(ROLES)
    with serving(
        tmp_path, "--config", "c.toml", token=TOKEN, variables={"read": "r", "write": "w"}
    ) as served:
        page.goto(f"{served.url}/#m@1?tab=graph")
        sign_in(page, "wrong")
        expect(page.get_by_text("That token was refused")).to_be_visible()
        sign_in(page, " r ")
        expect(page.locator(".labels")).to_have_text("@prod")
        expect(page.get_by_role("button")).to_have_text(["Sign out"])
        for tab in ("Overview", "Graph"):  # while it loads
            open_tab(page, tab)
        netron = page.frame_locator("iframe")
        netron.locator(".node").get_by_text("32\N{MULTIPLICATION SIGN}32").click()
        expect(netron.locator("#sidebar")).to_contain_text(str(square(1).max()))

        press(page, "Sign out")
        sign_in(page, "w")
        page.goto(f"{served.url}/#m@2?tab=history")
        press(page, "+ Alias")
        page.get_by_label("Alias", exact=True).fill("@prod ")
        page.route(
            "**/aliases/prod?*", lambda route: (registry.alias("m@3", "prod"), route.continue_()), times=1
        )
        press(page, "Move from version 1")
        expect(page.get_by_role("alert")).to_contain_text("alias-moved")
        press(page, "Move from version 3")
        expect(page.locator(".log tbody tr").first).to_contain_text("writermoved @prod from version 3 to 2")
        for label, text in (("Tag", "owner = Data Science"), ("Tag", "old"), ("Alias", "beta")):
            press(page, f"+ {label}")
            page.get_by_label(label, exact=True).fill(text)
            page.keyboard.press("Enter")
            expect(page.locator("main form")).to_have_count(0)
        for label in ("tag old", "alias beta"):
            press(page, f"Delete the {label}")
            expect(button(page, f"Delete the {label}")).to_have_count(0)
        assert (registry.aliases("m"), registry.open("m@2").tags) == ({"prod": 2}, {"owner": "Data Science"})
        expect(button(page, "Remove…")).to_have_count(0)

        press(page, "Sign out")
        sign_in(page, TOKEN)
        for answer in ("Keep it", "Remove for good"):
            assert len(registry.versions("m")) == 3
            press(page, "Remove…")
            expect(page.get_by_role("dialog")).to_contain_text("The alias @prod goes with it")
            press(page, answer)
        expect(page.locator(".log tbody tr").first).to_contain_text("removed version 2")
        assert [manifest.version for manifest in registry.versions("m")] == [1, 3]


BROKEN_WORDS = """() => {
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
    for (let text; (text = walker.nextNode()); ) {
        for (const word of text.data.matchAll(/[a-z]+/gi)) {
            const range = new Range();
            range.setStart(text, word.index);
            range.setEnd(text, word.index + word[0].length);
            if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word[0]);
        }
    }
    return broken;
}"""


def test_the_page_fits_a_phone(page, served, registry, tmp_path):
    def expect_to_fit():
        expect(page.get_by_text("Loading…")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert page.evaluate(BROKEN_WORDS) == []

    page.set_viewport_size({"width": 375, "height": 667})
    page.goto(served.url)
    expect(page.get_by_text("Choose files")).to_be_in_viewport()
    expect_to_fit()
    name = "zoo/sentence_transformers/paraphrase_multilingual"
    add(registry, layers(8), name)
    choose(page, save(layers(9, 9), tmp_path / "model.onnx"))
    page.get_by_label("Name for").fill(name)
    expect_to_fit()
    press(page, "Upload 1 model")
    expect_status(page, name, "published")
    page.get_by_role("link", name=f"{name}@2").click()
    for tab in ("Overview", "Files", "Cost", "Variants", "Related", "Compare", "History", "Download"):
        open_tab(page, tab)
        expect(page.get_by_role("tab", selected=True)).to_have_text(tab)
        expect_to_fit()


def test_a_digest_in_the_address_shows_its_version(page, served, registry):
    digest = add(registry, layers(1), "pinned").manifest.digest
    add(registry, layers(2), "pinned")
    page.goto(f"{served.url}/#pinned@blake3:{digest[:12]}")
    expect(page.locator("main h1")).to_have_text("pinned@1")
    expect(page.locator("main")).to_contain_text("The latest is version 2")
