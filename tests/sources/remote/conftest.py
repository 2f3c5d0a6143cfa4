import pytest

from tests.support.clouds import no_cloud_settings  # noqa: F401
from tests.support.web import serving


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
