"""Fixtures for the tests that run a pipeline."""

import pytest
import pytest_asyncio

import ingest
from ingest.ops import catalog
from tests.support.misbehaving import Misbehave
from tests.support.running import debris


@pytest.fixture(autouse=True)
def misbehaving_operator(monkeypatch):
    monkeypatch.setattr(catalog, "_registered", {})
    catalog.register(Misbehave)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pipeline(tmp_path_factory):
    """One for a whole module, since workers take a moment to start."""
    registry = tmp_path_factory.mktemp("registry")
    async with ingest.Pipeline(registry, jobs=2) as opened:
        yield opened
    assert debris(registry) == []
