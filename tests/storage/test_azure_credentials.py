"""Which credentials an az:// client gets. Only a client with a static key sends a request."""

import pytest

from ingest.net import azure
from ingest.net.clouds import obstore_for
from ingest.net.urls import BucketUrl
from tests.support.registries import refused
from tests.support.web import serving

LOCAL = "AccountName=team;BlobEndpoint=http://127.0.0.1:1"


@pytest.fixture
def settings_with(monkeypatch):
    def settings(connection, **variables):
        for name, value in {"STORAGE_CONNECTION_STRING": connection, **variables}.items():
            monkeypatch.setenv(f"AZURE_{name}", value)
        return azure.store_settings()

    return settings


@pytest.mark.parametrize(
    "connection",
    [
        LOCAL,
        "BlobEndpoint=https://127.0.0.1:1/team",
        "BlobEndpoint=http://team.blob.core.windows.net",
        "BlobEndpoint=https://team.blob.core.windows.net.store.example",
        "AccountName=team;EndpointSuffix=store.example",
    ],
)
def test_another_endpoint_gets_no_identitys_token(settings_with, connection):
    with refused("access-denied", "AccountKey or SharedAccessSignature"):
        settings_with(connection, STORAGE_TOKEN="SECRET")


@pytest.mark.parametrize(
    ("connection", "endpoint"),
    [
        ("", None),
        ("UseDevelopmentStorage=false", None),
        ("BlobEndpoint=https://team.blob.core.windows.net/", "https://team.blob.core.windows.net/"),
        ("EndpointSuffix=core.chinacloudapi.cn", "https://team.blob.core.chinacloudapi.cn"),
    ],
)
def test_for_azure_itself_the_identity_is_left_to_obstore(settings_with, connection, endpoint):
    settings = settings_with(connection, STORAGE_ACCOUNT="team")
    assert (settings.pop("endpoint", None), settings) == (endpoint, {"account_name": "team"})


@pytest.mark.parametrize(
    ("connection", "variables", "kind", "secret"),
    [
        (LOCAL, {"STORAGE_KEY": "a2V5"}, "access_key", "a2V5"),
        (LOCAL, {"STORAGE_SAS_TOKEN": "sig=1"}, "sas_token", "sig=1"),
        (f"{LOCAL};SharedAccessSignature=sig=2", {"STORAGE_KEY": "a2V5"}, "sas_token", "sig=2"),
        (LOCAL, {"SKIP_SIGNATURE": "true"}, "access_key", azure.EMULATOR_KEY),
        (LOCAL, {"STORAGE_USE_EMULATOR": "true"}, "access_key", azure.EMULATOR_KEY),
        ("UseDevelopmentStorage=true", {"STORAGE_KEY": "a2V5"}, "access_key", azure.EMULATOR_KEY),
    ],
)
def test_a_static_secret_is_the_only_credential(settings_with, connection, variables, kind, secret):
    settings_with(connection, **variables)
    config = obstore_for(BucketUrl("az", "b")).single.config
    assert (config["credential_type"], config["sas_key" if "sas" in kind else "account_key"]) == (
        kind,
        secret,
    )


@pytest.mark.parametrize("connection", ["AccountKey=a2V5;BlobEndpoint={}", "UseDevelopmentStorage=true"])
def test_a_token_in_the_environment_does_not_reach_an_emulator(settings_with, monkeypatch, connection):
    with serving() as site:
        site.files = dict.fromkeys(["/b/k", "/devstoreaccount1/b/k"], b"")
        monkeypatch.setenv("AZURITE_BLOB_STORAGE_URL", site.url)
        settings_with(connection.format(site.url), STORAGE_TOKEN="SECRET")
        obstore_for(BucketUrl("az", "b")).single.put("k", b"")
    assert [request.headers["authorization"].split()[0] for request in site.requests] == ["SharedKey"]
