"""Where requests go, and with what credentials."""

import json
import sys
from pathlib import Path

import httpx2
import pytest

import ingest
from ingest import IngestError
from ingest.net import aws
from ingest.net.clouds import explained, list_objects, obstore_for
from ingest.net.http import seconds_to_wait
from ingest.net.urls import BucketUrl, registry_scheme
from tests.support.clouds import DEFAULT_STORES
from tests.support.web import private_tls, serving

KEYS = {"AWS_ACCESS_KEY_ID": "ENVKEY", "AWS_SECRET_ACCESS_KEY": "SECRET"}
PROFILE_KEYS = "aws_access_key_id = TEAMKEY\naws_secret_access_key = SECRET\n"


@pytest.fixture
def site():
    with serving() as running:
        running.files["/b/k"] = b"content"
        yield running


@pytest.fixture
def configure(monkeypatch, tmp_path, site):
    """The test starts with no endpoint and no key for S3."""
    for name in DEFAULT_STORES:
        if name.startswith("AWS_"):
            monkeypatch.delenv(name)

    def write(profile=None, **variables):
        if profile is not None:
            (tmp_path / "AWS_CONFIG_FILE").write_text(f"[profile team]\n{profile}".format(site.url))
            monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "AWS_CONFIG_FILE"))
            monkeypatch.setenv("AWS_PROFILE", "team")
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(site.url))

    return write


def fetch(scheme="s3"):
    with explained("it"):
        return bytes(obstore_for(BucketUrl(scheme, "b")).single.get("k").bytes())


def listing(scheme="s3", key=""):
    return [*list_objects(obstore_for(BucketUrl(scheme, "b")), BucketUrl(scheme, "b", key))]


@pytest.mark.parametrize(
    ("profile", "variables", "key", "region"),
    [
        (None, {**KEYS, "AWS_ENDPOINT_URL": "{}/", "AWS_DEFAULT_REGION": "r-1"}, "ENVKEY", "r-1"),
        (f"{PROFILE_KEYS}endpoint_url = {{}}", {}, "TEAMKEY", "us-east-1"),
        (f"{PROFILE_KEYS}endpoint_url = {{}}\nregion = r-2", KEYS, "ENVKEY", "r-2"),
        ("region = r-2", {**KEYS, "AWS_REGION": "r-3", "AWS_ENDPOINT_URL": "{}"}, "ENVKEY", "r-3"),
        ("endpoint_url = http://127.0.0.1:1", {**KEYS, "AWS_ENDPOINT_URL_S3": "{}"}, "ENVKEY", "us-east-1"),
        ("services = own\n[services own]\ns3 =\n  endpoint_url = {}", KEYS, "ENVKEY", "us-east-1"),
    ],
)
def test_variables_win_over_the_profile(configure, site, profile, variables, key, region):
    configure(profile, **variables)
    connected = obstore_for(BucketUrl("s3", "b")).single
    assert connected.config["endpoint"] == site.url
    assert bytes(connected.get("k").bytes()) == b"content"
    scope = site.requests[0].headers["authorization"].partition("Credential=")[2].split("/")
    assert (scope[0], scope[2]) == (key, region)


@pytest.mark.parametrize(
    ("profile", "endpoint"),
    [
        ("region = eu-west-1", "https://s3.eu-west-1.amazonaws.com"),
        ("region = cn-north-1", "https://s3.cn-north-1.amazonaws.com.cn"),
        ("region = us-east-2\nuse_fips_endpoint = true", "https://s3-fips.us-east-2.amazonaws.com"),
        (
            "endpoint_url = https://store.example\ns3 =\n  addressing_style = virtual",
            "https://b.store.example",
        ),
    ],
)
def test_the_endpoint_is_that_of_the_aws_tools(configure, profile, endpoint):
    configure(profile, **KEYS)
    assert aws.store_settings("b")[0]["endpoint"] == endpoint


@pytest.mark.parametrize("spelling", ["true", "True", "1"])
def test_a_public_bucket_needs_no_credentials(configure, site, spelling):
    configure("endpoint_url = {}", AWS_SKIP_SIGNATURE=spelling)
    assert aws.store_settings("b")[0]["access_key_id"] == "anonymous"
    configure(**KEYS)
    assert (fetch(), "authorization" in site.requests[0].headers) == (b"content", False)


@pytest.mark.parametrize(
    ("profile", "variables", "words"),
    [
        (None, {}, "no credentials"),
        (None, {"AWS_PROFILE": "absent"}, "absent"),
        (
            "sso_session = s\nsso_account_id = 1\nsso_role_name = r\n"
            "[sso-session s]\nsso_region = us-east-1\nsso_start_url = {}",
            {},
            "aws sso login",
        ),
    ],
)
def test_missing_credentials_are_named(configure, site, profile, variables, words):
    configure(profile, AWS_ENDPOINT_URL="{}", **variables)
    with pytest.raises(IngestError, match=words) as caught:
        aws.store_settings("b")
    assert (caught.value.code, site.requests) == ("access-denied", [])


@pytest.fixture
def machine_role(configure, site, request):
    """The site plays the metadata service of an instance or of a container."""
    role = {
        "AccessKeyId": "ROLEKEY",
        "SecretAccessKey": "SECRET",
        "Token": "T",
        "Expiration": "2999-01-01T00:00Z",
    }
    roles = "/latest/meta-data/iam/security-credentials/"
    site.files |= {"/latest/api/token": b"t", roles: b"r", f"{roles}r": json.dumps(role).encode()}
    if request.param == "instance":
        configure(AWS_EC2_METADATA_SERVICE_ENDPOINT="{}", AWS_EC2_METADATA_DISABLED="false")
    else:
        configure(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{{}}{roles}r")


@pytest.mark.parametrize("machine_role", ["instance", "container"], indirect=True)
@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"AWS_REGION": "cn-north-1"},
        {"AWS_ENDPOINT_URL": "https://bucket.vpce-1a2b.s3.us-east-1.vpce.amazonaws.com"},
    ],
    ids=str,
)
def test_the_machines_role_signs_for_aws(configure, machine_role, variables):
    configure(**variables)
    assert aws.store_settings("b")[0]["credential_provider"]()["access_key_id"] == "ROLEKEY"


@pytest.mark.parametrize("machine_role", ["instance", "container"], indirect=True)
@pytest.mark.parametrize(
    ("profile", "variables"),
    [
        (None, {"AWS_ENDPOINT_URL": "{}"}),
        (None, {"AWS_ENDPOINT_URL_S3": "https://s3.amazonaws.com.store.example"}),
        (None, {"AWS_ENDPOINT_URL": "https://ec2-1-2-3-4.compute-1.amazonaws.com:9000"}),
        (None, {"AWS_ENDPOINT_URL": "http://s3.amazonaws.com"}),
        ("endpoint_url = {}\ndefaults_mode = auto", {}),
    ],
)
def test_the_machines_role_is_not_fetched_for_another_store(
    configure, site, machine_role, profile, variables
):
    configure(profile, **variables)
    with pytest.raises(IngestError, match="only for AWS's own endpoints") as caught:
        aws.store_settings("b")
    assert (caught.value.code, site.requests) == ("access-denied", [])


def test_variables_alone_do_not_load_botocore(configure, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    configure(**KEYS, AWS_ENDPOINT_URL="{}")
    assert fetch() == b"content"


@pytest.mark.parametrize(
    ("scheme", "other"),
    [
        ("s3", "AWS_ENDPOINT"),
        ("gs", "GOOGLE_BASE_URL"),
        ("az", "AZURE_ENDPOINT"),
        ("az", "AZURE_STORAGE_ENDPOINT"),
    ],
)
def test_an_endpoint_in_another_variable_is_never_ignored(configure, site, scheme, other):
    azure = "AccountName=team;AccountKey=a2V5;BlobEndpoint={}"
    configure(
        **KEYS, AWS_ENDPOINT_URL="{}", STORAGE_EMULATOR_HOST="{}", AZURE_STORAGE_CONNECTION_STRING=azure
    )
    configure(**{other: "{}/"})
    obstore_for(BucketUrl(scheme, "b"))
    configure(**{other: "http://127.0.0.1:1/other"})
    with pytest.raises(IngestError, match=f"{other} is not supported"):
        obstore_for(BucketUrl(scheme, "b"))


def test_a_private_authority_is_trusted_by_its_bundle(configure, tmp_path):
    context, certificate = private_tls(tmp_path)
    with serving(context) as site:
        site.files["/b/k"] = b"content"
        configure(**KEYS, AWS_ENDPOINT_URL=site.url)
        with pytest.raises(IngestError, match="AWS_CA_BUNDLE"):
            fetch()
        configure(AWS_CA_BUNDLE=str(certificate))
        site.files["/b"] = b"<ListBucketResult/>"
        assert (fetch(), listing()) == (b"content", [])


@pytest.mark.parametrize(
    "request_through",
    [
        fetch,
        listing,
        lambda: ingest.Registry("https://127.0.0.1:1").check(),
    ],
    ids=["object", "listing", "service"],
)
def test_a_proxy_that_wants_a_login_is_named(configure, site, request_through):
    answer = b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n"
    site.script["127.0.0.1:1"] = [lambda handler: handler.wfile.write(answer)] * 5
    configure(**KEYS, AWS_ENDPOINT_URL="https://127.0.0.1:1", HTTPS_PROXY="{}")
    with pytest.raises(IngestError, match="proxy wants a login"):
        request_through()


def test_google_and_azure_take_their_tools_variables(configure, site):
    azure = "AccountName=team;AccountKey=a2V5;BlobEndpoint={}"
    configure(STORAGE_EMULATOR_HOST="{}", AZURE_STORAGE_CONNECTION_STRING=azure)
    headers = {"ETag": '"1"', "Last-Modified": "Sun, 06 Nov 1994 08:49:37 GMT"}
    site.script["/b/k"] = [lambda handler: handler.answer(200, headers, b"content")] * 2
    assert [fetch("gs"), fetch("az")] == [b"content"] * 2
    assert site.requests[1].headers["authorization"].startswith("SharedKey team:")


def test_azure_goes_to_an_emulator_that_only_obstore_is_told_of(configure, site):
    azure = "AccountName=team;AccountKey=a2V5;BlobEndpoint=http://127.0.0.1:1"
    configure(AZURE_STORAGE_CONNECTION_STRING=azure, AZURE_STORAGE_USE_EMULATOR="true")
    configure(AZURITE_BLOB_STORAGE_URL="{}")
    with pytest.raises(IngestError, match="nothing at"):
        fetch("az")
    assert [request.path for request in site.requests] == ["/team/b/k"]


def test_azure_is_listed_without_folders_and_with_the_tags_of_its_headers(configure, site):
    configure(AZURE_STORAGE_CONNECTION_STRING="AccountName=team;AccountKey=a2V5;BlobEndpoint={}")
    blobs = "".join(
        f"<Blob><Name>{name}</Name><Properties><Last-Modified>Sun, 06 Nov 1994 08:49:37 GMT</Last-Modified>"
        f"<Etag>0x1</Etag><Content-Length>0</Content-Length><Content-Type>a/b</Content-Type></Properties></Blob>"
        for name in ("zoo/", "zoo/deep/", "zoo/deep/m.onnx", "zoo/empty")
    )
    site.files["/b"] = f"<EnumerationResults><Blobs>{blobs}</Blobs></EnumerationResults>".encode()
    assert listing("az", "zoo/") == [
        ("zoo/deep/m.onnx", 0, '"0x1"'),
        ("zoo/empty", 0, '"0x1"'),
    ]


@pytest.mark.parametrize("place", ["ftp://host/r", "file:///r", "hf://org/repo", Path("s3://bucket/r")])
def test_no_registry_is_at_another_scheme(place):
    with pytest.raises(IngestError) as caught:
        registry_scheme(place)
    assert caught.value.code == "invalid-url"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "Sun, 06 Nov 1994 08:50:07 GMT", "Date": "Sun, 06 Nov 1994 08:49:37 GMT"}, 30),
        ({"Retry-After": "Sun, 06 Nov 1994 08:50:07 GMT"}, 0),
        ({"Retry-After": "soon", "RateLimit": '"api";r=0;t=55'}, 56),
        ({"RateLimit": '"api";r=10;t=55'}, 0),
    ],
    ids=json.dumps,
)
def test_a_server_says_how_long_to_wait(headers, seconds):
    assert seconds_to_wait(httpx2.Headers(headers)) == seconds
