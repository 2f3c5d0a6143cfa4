"""Azure's emulator on loopback, if the variable TEST_AZURITE names the program `azurite-blob`."""

import base64
import hmac
import http.client
import os
import subprocess
import uuid
from contextlib import closing, suppress
from email.utils import formatdate

import pytest

import ingest
from tests.support.buckets import BUCKET, KEY, SECRET, free_port
from tests.support.running import wait_until

_ACCOUNT, _ACCOUNT_KEY = KEY, base64.b64encode(SECRET.encode()).decode()


def connection_string(address):
    return f"AccountName={_ACCOUNT};AccountKey={_ACCOUNT_KEY};BlobEndpoint=http://{address}/{_ACCOUNT}"


def _make_container(address):
    """The answer's status, or None while nothing listens. obstore cannot make a container."""
    path, headers = (
        f"/{_ACCOUNT}/{BUCKET}",
        {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"},
    )
    signed = ["PUT", *[""] * 11, *map(":".join, headers.items()), f"/{_ACCOUNT}{path}", "restype:container"]
    signature = base64.b64encode(hmac.digest(SECRET.encode(), "\n".join(signed).encode(), "sha256"))
    headers["Authorization"] = f"SharedKey {_ACCOUNT}:{signature.decode()}"
    with suppress(ConnectionError), closing(http.client.HTTPConnection(address)) as connection:
        connection.request("PUT", f"{path}?restype=container", headers=headers)
        return connection.getresponse().status


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    if not (program := os.environ.get("TEST_AZURITE")):
        pytest.skip("TEST_AZURITE is not set")
    address = f"127.0.0.1:{(port := free_port())}"
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry", "--silent"]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck"]
    variables = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{_ACCOUNT}:{_ACCOUNT_KEY}"}
    folder = tmp_path_factory.mktemp("azurite")
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL) as server:
        try:
            assert wait_until(lambda: server.poll() or _make_container(address)) == 201
            yield address
        finally:
            server.kill()


@pytest.fixture
def in_azurite(azurite, no_cloud_settings, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(azurite))
    return ingest.Registry(f"az://{BUCKET}/{uuid.uuid4().hex}/registry")
