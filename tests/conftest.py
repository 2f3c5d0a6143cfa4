import logging
import os
import tempfile

import pytest
from hypothesis import settings

import ingest
from tests.support.clouds import hide_clouds
from tests.support.mappings import lies_in_memory

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import
hide_clouds(os.environ)
if lies_in_memory(tempfile.gettempdir()):  # where sources get no receipts
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/var/tmp")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_log():
    """A command that runs in this process sets up the log, which would print during later tests."""
    yield
    logging.root.handlers = [one for one in logging.root.handlers if type(one).__module__ != "workers.logs"]
    for name in ("ingest", "workers"):
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture
def registry(tmp_path):
    return ingest.Registry(tmp_path / "registry")
