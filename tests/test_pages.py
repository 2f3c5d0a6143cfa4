"""The code in the docs runs, and prints what they show."""

import pytest

from tests.support.pages import run_page


@pytest.mark.parametrize("page", ["ir.md", "tracing.md", "backends.md", "adding-operators.md"])
def test_the_code_of_a_page_runs(page, tmp_path):
    run_page(page, tmp_path)
