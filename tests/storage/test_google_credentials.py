"""Which credentials a gs:// client gets. Only a client with the dummy token sends a request."""

import json
from datetime import UTC, datetime
from urllib.parse import parse_qs

import pytest

from ingest.net import gcs
from ingest.net.clouds import obstore_for
from ingest.net.urls import BucketUrl
from tests.support.registries import refused
from tests.support.web import private_tls, serving, status

IMPERSONATION = "/v1/projects/-/serviceAccounts/models@team.example:generateAccessToken"
DUMMY = {"token": "anonymous", "expires_at": None}


@pytest.fixture
def issuer(tmp_path, monkeypatch):
    """Plays Google's token services."""
    context, certificate = private_tls(tmp_path)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    with serving(context) as site:
        site.files["/token"] = json.dumps({"access_token": "federated", "expires_in": 3600}).encode()
        token = {"accessToken": "impersonated", "expireTime": "2999-01-01T00:00:00Z"}
        site.files[IMPERSONATION] = json.dumps(token).encode()
        yield site


@pytest.fixture
def log_in(tmp_path, monkeypatch):
    """Writes a credentials file, and leaves the client with Google's own endpoint."""

    def write(content):
        (path := tmp_path / "application_default_credentials.json").write_text(json.dumps(content))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
        return path

    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    return write


@pytest.fixture
def federation(issuer, tmp_path):
    (tmp_path / "subject").write_text("SECRET")
    return {
        "type": "external_account",
        "audience": "//pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{issuer.url}/token",
        "credential_source": {"file": str(tmp_path / "subject")},
    }


def test_an_emulator_gets_a_dummy_token_whatever_else_is_set(log_in, federation, issuer, monkeypatch):
    log_in(federation)
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "SECRET")
    with serving() as site:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", site.url.removeprefix("http://"))
        store = obstore_for(BucketUrl("gs", "b")).single
        assert (store.config["base_url"], store.credential_provider()) == (site.url, DUMMY)
        site.files["/b/k"] = b""
        store.put("k", b"content")
        store.delete("k")
    assert [request.headers["authorization"] for request in site.requests] == ["Bearer anonymous"] * 2
    assert issuer.requests == []


def test_a_public_bucket_gets_a_dummy_token(log_in, monkeypatch):
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    settings = gcs.store_settings()
    assert (settings["skip_signature"], settings["credential_provider"]()) == (True, DUMMY)


def test_without_a_file_the_instances_account_is_left_to_obstore(log_in, monkeypatch):
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    assert gcs.store_settings() == {}


@pytest.mark.parametrize("folder", ["CLOUDSDK_CONFIG", "HOME"])
def test_the_login_of_gcloud_is_found(log_in, monkeypatch, tmp_path, folder):
    path = log_in({"type": "authorized_user"})
    for name in ("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"):
        monkeypatch.delenv(name)
    monkeypatch.setenv(folder, str(tmp_path))
    if folder == "HOME":
        (tmp_path / ".config/gcloud").mkdir(parents=True)
        path = path.rename(tmp_path / ".config/gcloud" / path.name)
    assert gcs.store_settings() == {"application_credentials": str(path)}


def test_a_federated_identity_gets_its_token_once_and_outlasts_an_outage(log_in, federation, issuer):
    log_in(federation)
    issuer.script["/token"] = [lambda handler: None]  # hangs up
    found = obstore_for(BucketUrl("gs", "b")).single.credential_provider()
    assert (found["token"], found["expires_at"] > datetime.now(UTC)) == ("federated", True)
    _, exchange = issuer.requests
    form = parse_qs(exchange.body.decode())
    assert (form["subject_token"], form["scope"]) == (["SECRET"], [gcs._SCOPE])


def test_a_token_that_expires_is_renewed(log_in, federation, issuer):
    log_in(federation)
    brief = json.dumps({"access_token": "brief", "expires_in": 1}).encode()
    issuer.script["/token"] = [lambda handler: handler.answer(200, body=brief)]
    assert (gcs.store_settings()["credential_provider"]()["token"], len(issuer.requests)) == ("federated", 2)


@pytest.mark.parametrize("kind", ["external_account", "impersonated_service_account"])
def test_a_service_account_is_impersonated(log_in, federation, issuer, kind):
    user = {"refresh_token": "SECRET", "client_id": "c", "client_secret": "SECRET"}
    source = {"type": "external_account_authorized_user", "token_url": federation["token_url"], **user}
    content = federation if kind == "external_account" else {"type": kind, "source_credentials": source}
    log_in({**content, "service_account_impersonation_url": issuer.url + IMPERSONATION})
    assert gcs.store_settings()["credential_provider"]()["token"] == "impersonated"
    assert issuer.asked(IMPERSONATION)[0].headers["authorization"] == "Bearer federated"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, "give no token"),
        ({"type": "unheard-of"}, "give no token"),
        ({"credential_source": None}, "give no token"),
        ({"credential_source": "SECRET"}, "give no token"),
        ({"type": None}, "not a JSON object with a `type`"),
    ],
    ids=str,
)
def test_credentials_that_fail_are_named_and_not_quoted(log_in, federation, issuer, change, words):
    log_in(federation | change)
    issuer.script["/token"] = [lambda handler: handler.answer(400, body=b'{"error": "SECRET"}')]
    with refused("access-denied", f"^(?!.*SECRET).*{words}"):
        gcs.store_settings()


def test_a_token_service_that_is_down_is_no_denial(log_in, federation, issuer):
    log_in(federation)
    issuer.script["/token"] = [status(503)] * 30
    with refused("unavailable", "token service"):
        gcs.store_settings()


def test_a_key_in_place_of_its_path_is_not_quoted(log_in, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", '{"private_key": "SECRET"}')
    with refused("unreadable", "^(?!.*SECRET).*GOOGLE_APPLICATION_CREDENTIALS"):
        gcs.store_settings()
