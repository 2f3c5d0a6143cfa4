"""The pages that list what the code defines."""

import re
from pathlib import Path

from ingest.errors import Code
from tests.support import operator_table

ROOT = Path(__file__).parent.parent


def test_the_operator_table_is_current():
    assert (ROOT / "docs/operators.md").read_text() == operator_table.page(), "run `make docs`"


def test_every_code_is_documented():
    documented = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(Code)


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages = sorted((ROOT / "docs").glob("*.md"))
    linked = {
        page: {
            (page.parent / link).resolve()
            for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
        }
        for page in (ROOT / "README.md", *pages)
    }
    assert [target for targets in linked.values() for target in targets if not target.exists()] == []
    assert set(pages) - linked[ROOT / "README.md"] == set()
