"""No label or version goes by a slip of the hand, or unseen."""

import pytest
from playwright.sync_api import expect

import ingest
from tests.page.hands import button, press
from tests.support.registries import add, layers

pytestmark = pytest.mark.slow


@pytest.fixture
def registry(served):
    return ingest.Registry(served.registry)


def with_versions(registry, name, *aliases):
    """Two versions, of which the first has the aliases."""
    for seed in (1, 2):
        add(registry, layers(seed), name)
    for alias in aliases:
        registry.alias(f"{name}@1", alias)


@pytest.mark.parametrize("drift", [0, 8])
def test_a_click_does_not_land_on_what_has_slid_to_the_pointer(page, served, registry, drift):
    """With a drift, the second alias is wider, and its button arrives just beside the pointer."""
    with_versions(registry, name := f"slide{drift}", "a1", second := "a2w" if drift else "a2")
    page.goto(f"{served.url}/#{name}@1")
    session = page.context.new_cdp_session(page)
    session.send("Animation.setPlaybackRate", {"playbackRate": 0})  # the moment lasts, in a slow test too

    def click_on(alias):
        box = button(page, f"Delete the alias {alias}").bounding_box()
        page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        return box

    first = click_on("a1")
    expect(page.locator(".labels .chip")).to_have_text([f"@{second}\N{MULTIPLICATION SIGN}"])
    assert click_on(second)["x"] - first["x"] >= drift
    session.send("Animation.setPlaybackRate", {"playbackRate": 1})
    press(page, "Undo")
    expect(page.locator(".done")).to_have_text(["Undone. Set @a1 on version 1."])
    assert registry.aliases(name) == {"a1": 1, second: 1}


def test_an_undo_keeps_a_tag_that_someone_has_set_since(page, served, registry):
    with_versions(registry, "rival")
    registry.tag("rival", {"owner": "me"})
    page.goto(f"{served.url}/#rival")
    press(page, "Delete the tag owner")
    expect(page.locator(".done")).to_contain_text("Deleted the tag")
    registry.tag("rival", {"owner": "you"})
    press(page, "Undo")
    expect(page.get_by_role("alert")).to_contain_text("has set the tag owner=you")
    assert registry.open("rival").tags == {"owner": "you"}


def test_a_deleted_or_moved_alias_is_put_back(page, served, registry):
    with_versions(registry, "undo", "prod")
    registry.tag("undo@1", {"owner": "me"})
    page.goto(f"{served.url}/#undo@prod")
    for label, said in (("alias prod", "Deleted @prod from version 1."), ("tag owner", "the tag owner=me")):
        press(page, f"Delete the {label}")
        press(page.locator(".done", has_text=said), "Undo")
        expect(button(page, f"Delete the {label}")).to_be_visible()
    assert (registry.aliases("undo"), registry.open("undo@1").tags) == ({"prod": 1}, {"owner": "me"})

    page.goto(f"{served.url}/#undo@2")
    press(page, "+ Alias")
    page.get_by_label("Alias", exact=True).fill("prod")
    press(page, "Move from version 1")
    expect(page.locator(".done").last).to_contain_text("Moved @prod from version 1 to 2.")
    registry.alias(add(registry, layers(3), "undo").manifest.ref, "prod")
    press(page, "Undo")
    expect(page.get_by_role("alert")).to_contain_text("alias-moved")
    registry.alias("undo@2", "prod")
    press(page, "Undo")
    expect(page.locator(".done").last).to_have_text("Undone. Moved @prod from version 2 to 1.")
    assert registry.aliases("undo") == {"prod": 1}


def test_a_removal_takes_only_the_aliases_that_the_dialog_showed(page, served, registry):
    with_versions(registry, "gone", "old")
    page.goto(f"{served.url}/#gone@1")
    press(page, "Remove…")
    expect(dialog := page.get_by_role("dialog")).to_contain_text("@old goes with it")
    registry.alias("gone@1", "prod")
    expect(page.locator(".labels")).to_contain_text("@prod")
    press(page, "Remove for good")
    expect(dialog).to_contain_text("Nothing was removed")
    expect(dialog).to_contain_text("@prod goes with it")
    assert registry.aliases("gone") == {"old": 1, "prod": 1}
    press(page, "Remove for good")
    expect(page.locator("h1")).to_have_text("gone@2")
