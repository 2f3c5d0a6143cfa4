import os

import pytest

from ingest.sources.remote import files
from tests.support.web import serving


@pytest.fixture(autouse=True)
def no_settings_of_the_user(monkeypatch, tmp_path, request):
    if "zoo" not in request.keywords:
        for name in list(os.environ):
            if name.startswith(("AWS_", "HF_")) or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        for name in ("NETRC", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            monkeypatch.setenv(name, str(tmp_path / name))
        monkeypatch.setattr(files, "_FIRST_PAUSE", 0.001)


@pytest.fixture
def site():
    with serving() as running:
        yield running


@pytest.fixture
def other_site():
    with serving() as running:
        yield running


@pytest.fixture
def digest_of(pipeline):
    async def local_digest(path):
        return (await pipeline.add(path, "local")).digest

    return local_digest


@pytest.fixture
def results_of(pipeline):
    async def gathered(*sources, **settings):
        async with pipeline.add_many(sources, **settings) as results:
            return sorted([result async for result in results], key=lambda result: result.name)

    return gathered
