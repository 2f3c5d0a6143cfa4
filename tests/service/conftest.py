import pytest

from tests.support.serving import serving


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """With no token. Nothing that a module's tests send may make it log an error."""
    with serving(tmp_path_factory.mktemp("service"), upload_bytes=8 << 20) as served:
        yield served
        assert "[error" not in served.log.read_text()
