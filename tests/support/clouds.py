"""Keeps cloud clients to loopback."""

import os

import pytest

from ingest.net import retry


@pytest.fixture(autouse=True)
def no_cloud_settings(monkeypatch, tmp_path, request):
    """None of the user's keys, endpoints or proxies apply, and a retry does not wait."""
    if "zoo" not in request.keywords:
        for name in list(os.environ):
            if name.startswith(("AWS_", "HF_", "AZURE_", "GOOGLE_")) or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        for name in ("NETRC", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            monkeypatch.setenv(name, str(tmp_path / name))
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", "http://127.0.0.1:1")  # obstore's, which has no switch
        monkeypatch.setenv("ONNX_INGEST_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.delenv("ONNX_INGEST_TOKEN", raising=False)
        monkeypatch.setattr(retry, "_FIRST_PAUSE", 0.001)
