import pytest

import ingest
from tests.support.buckets import in_bucket, proxy, s3_server  # noqa: F401
from tests.support.clouds import no_cloud_settings  # noqa: F401
from tests.support.serving import TOKEN, serving


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("service"), token=TOKEN) as served:
        yield served


@pytest.fixture(params=["folder", "bucket", "service"])
def pair(request, tmp_path):
    """A registry of each kind, and the same one as `add` can write it. Neither has the model `m` yet."""
    if request.param != "service":
        registry = request.getfixturevalue("registry" if request.param == "folder" else "in_bucket")
        yield registry, registry
        return
    with serving(tmp_path, token=TOKEN) as served:
        yield ingest.Registry(served.url, token=TOKEN), ingest.Registry(served.registry)
