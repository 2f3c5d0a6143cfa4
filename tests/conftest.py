import gc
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


def pytest_collection_finish():
    """As a worker does after its imports. Else each `gc.collect` would walk every test and its models."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Each registry that is listed leaves a catalogue in the user's cache. Downloaded models stay there."""
    users = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", f"{users}/huggingface")
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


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
