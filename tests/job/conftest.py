import pytest

import ingest


@pytest.fixture
def registry(tmp_path):
    return ingest.Registry(tmp_path / "registry")
