"""What a person does on the page."""

from playwright.sync_api import expect

HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)>'"
HELD_MS = 120


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def press(within, name):
    """A person holds the button down for a while."""
    button(within, name).click(delay=HELD_MS)


def open_tab(page, name):
    page.get_by_role("tab", name=name).click(delay=HELD_MS)


def choose(page, *files):
    page.get_by_label("Choose files").set_input_files(files)


def drop(page, *paths):
    """As from a file manager, so that a folder is a real one."""
    expect(page.get_by_label("Choose files")).to_be_attached()
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [*map(str, paths)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 300, "y": 30, "data": data})


def job_row(page, name):
    return page.locator(".activity .rows > ul > li", has=page.locator(".name", has_text=name))


def expect_status(page, name, status):
    expect(job_row(page, name).locator(".chip")).to_have_text([status])


def expect_planned(page, *names):
    fields = page.locator(".plan input.grow")
    expect(fields).to_have_count(len(names))
    for field, name in zip(fields.all(), names, strict=True):
        expect(field).to_have_value(name)


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    press(page, "Sign in")
