"""Keeps cloud clients to loopback."""

import os

import pytest

from ingest.net import retry

NOWHERE = "127.0.0.1:1"
"""A port on which nothing listens."""

_CLOUD_PREFIXES = (
    *("AWS_", "BOTO_"),
    *("GOOGLE_", "GCE_", "CLOUDSDK_", "SERVICE_ACCOUNT", "STORAGE_EMULATOR_HOST"),
    *("AZURE_", "AZURITE_", "IDENTITY_", "MSI_"),
)
_NO_FILE = f"{os.devnull}/none"

DEFAULT_STORES = {
    "AWS_ENDPOINT_URL": f"http://{NOWHERE}",
    "AWS_ACCESS_KEY_ID": "nobody",
    "AWS_SECRET_ACCESS_KEY": "not-a-secret",
    "STORAGE_EMULATOR_HOST": NOWHERE,
    "AZURE_STORAGE_CONNECTION_STRING": f"AccountName=nobody;AccountKey=a2V5;BlobEndpoint=http://{NOWHERE}",
}
"""An endpoint and a static key for each scheme, for a test that sets none."""

_NO_IDENTITIES = {
    **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], _NO_FILE),
    **dict.fromkeys(["GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG", "AZURE_CONFIG_DIR"], _NO_FILE),
    **dict.fromkeys(["AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT"], f"http://{NOWHERE}"),
    **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], NOWHERE),
    **dict.fromkeys(["AZURE_MSI_ENDPOINT", "AZURE_AUTHORITY_HOST"], f"http://{NOWHERE}"),
    "AWS_EC2_METADATA_DISABLED": "true",
}
"""Hides the user's logins and the machine's role, also from a test that unsets the `DEFAULT_STORES`."""


def hide_clouds(environment):
    """Replace every cloud's variables. Done once for the whole run, so that shared servers inherit it."""
    for name in [name for name in environment if name.startswith(_CLOUD_PREFIXES)]:
        del environment[name]
    environment.update(DEFAULT_STORES | _NO_IDENTITIES)


@pytest.fixture(autouse=True)
def no_cloud_settings(monkeypatch, tmp_path, request):
    """None of the user's tokens, hubs or proxies apply either, and a retry does not wait."""
    if "zoo" not in request.keywords:
        for name in list(os.environ):
            if name.startswith("HF_") or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        monkeypatch.setenv("NETRC", str(tmp_path / "NETRC"))
        monkeypatch.setenv("ONNX_INGEST_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.delenv("ONNX_INGEST_TOKEN", raising=False)
        monkeypatch.setattr(retry, "_FIRST_PAUSE", 0.001)
