import pytest

import ingest
from tests.support.buckets import anywhere, in_bucket, proxy, s3_server  # noqa: F401
from tests.support.clouds import no_cloud_settings  # noqa: F401


@pytest.fixture
def registry(tmp_path):
    return ingest.Registry(tmp_path / "registry")
