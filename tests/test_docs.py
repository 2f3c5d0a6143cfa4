"""The pages list what the code defines, and their links lead somewhere."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

from ingest.errors import Code
from tests.support import operator_table
from tests.support.manual import blocks_of
from workers.cli import main

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))


@cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links_of(page):
    """The file and the anchor of each link and image that stays in the project."""
    inline = [child for token in tokens_of(page) for child in token.children or ()]
    urls = [urlsplit(url) for child in inline if (url := child.attrGet("href") or child.attrGet("src"))]
    return [
        ((page.parent / url.path).resolve() if url.path else page, url.fragment)
        for url in urls
        if not url.scheme
    ]


def anchors_of(page):
    """As GitHub derives them from the headings."""
    tokens = tokens_of(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_operator_table_is_current():
    assert (ROOT / "docs/operators.md").read_text() == operator_table.page(), "run `make docs`"


def test_every_code_is_documented():
    documented = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(Code)


def test_one_table_lists_every_command():
    section = (ROOT / "docs/cli.md").read_text().split("## Commands")[1].split("\n## ")[0]
    assert sorted(re.findall(r"^\| \[?`([a-z]+)", section, re.MULTILINE)) == sorted(main.list_commands(None))


def test_the_readme_lists_every_page():
    assert set(PAGES) - {target for target, _ in links_of(README)} == set()


def test_every_page_with_examples_has_a_test():
    """`examples` itself fails a test that leaves out one of its page's."""
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    names = [str(page.relative_to(ROOT)) for page in (README, *PAGES) if blocks_of(page)]
    assert [name for name in names if f'examples("{name}"' not in tests] == []


def test_the_manual_stays_short():
    pages = [page for page in (README, *PAGES) if page.name != "operators.md"]
    assert sum(len(page.read_text().split()) for page in pages) <= 28_000


@pytest.mark.parametrize(
    "page", [README, ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: str(page.relative_to(ROOT))
)
class TestEachPage:
    def test_links_lead_to_a_file_and_a_heading(self, page):
        links = links_of(page)
        assert [target for target, _ in links if not target.exists()] == []
        assert [
            (target, anchor) for target, anchor in links if anchor and anchor not in anchors_of(target)
        ] == []

    def test_commands_have_the_flags_that_are_shown(self, page):
        scripts = "\n".join(token.content for token in tokens_of(page) if token.info in ("sh", "console"))
        for name, rest in re.findall(r"(?:^|[ (])onnx-ingest ([a-z]+)\b([^|#\n]*)", scripts, re.MULTILINE):
            command = main.get_command(None, name)
            assert command is not None, name
            flags = {
                flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)
            }
            assert set(re.findall(r" (--[a-z-]+)", rest)) <= flags, name
