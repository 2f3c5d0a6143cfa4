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


def test_a_click_does_not_land_on_what_has_slid_under_the_pointer(page, served, registry):
    with_versions(registry, "slide", "a1", "a2")
    page.goto(f"{served.url}/#slide@1")
    box = button(page, "Delete the alias a1").bounding_box()
    spot = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    session = page.context.new_cdp_session(page)
    session.send(
        "Animation.setPlaybackRate", {"playbackRate": 0}
    )  # the moment lasts, however slow the test is
    page.mouse.click(*spot)
    expect(page.locator(".labels .chip")).to_have_text(["@a2\N{MULTIPLICATION SIGN}"])
    assert button(page, "Delete the alias a2").bounding_box() == box
    page.mouse.click(*spot)
    press(page, "Undo")
    expect(page.locator(".done")).to_have_text(["Undone. Set @a1 on version 1."])
    assert registry.aliases("slide") == {"a1": 1, "a2": 1}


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
