"""The one way to a bucket, for sources and registries: its client, its keys, and what its failures mean."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from obstore import exceptions
from obstore.store import AzureStore, GCSStore, S3Store

from ingest.errors import Code, IngestError
from ingest.storage import aws
from ingest.storage.faults import (
    CONNECT_SECONDS,
    STALL_SECONDS,
    TRIES,
    PassingFault,
    StartOver,
    denied,
    refusal,
)
from ingest.storage.places import BucketUrl

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig

BucketClient: TypeAlias = S3Store | GCSStore | AzureStore

_PAGE = 1000
_ELSEWHERE = Code.DOWNLOAD_FAILED, "is in another region: set AWS_REGION"
_ARCHIVED = Code.DOWNLOAD_FAILED, "is archived, as in Glacier: restore it first"
_NO_BUCKET = Code.NOT_FOUND, "is in a bucket that does not exist"
_WRONG_KEY = Code.ACCESS_DENIED, "is denied: the store does not accept the key"
_UNTRUSTED = Code.DOWNLOAD_FAILED, "has a certificate that is not trusted: set AWS_CA_BUNDLE or SSL_CERT_FILE"
_CAUSES = {
    "redirect without LOCATION": _ELSEWHERE,
    "AuthorizationHeaderMalformed": _ELSEWHERE,
    "InvalidObjectState": _ARCHIVED,
    "BlobArchived": _ARCHIVED,
    "NoSuchBucket": _NO_BUCKET,
    "ContainerNotFound": _NO_BUCKET,
    "InvalidAccessKeyId": _WRONG_KEY,
    "SignatureDoesNotMatch": _WRONG_KEY,
    "InvalidToken": _WRONG_KEY,
    "ExpiredToken": (Code.ACCESS_DENIED, "is denied: the credentials have expired"),
    "RequestTimeTooSkewed": (Code.ACCESS_DENIED, "is denied: this machine's clock is wrong"),
    "External AWS credential provider": (
        Code.ACCESS_DENIED,
        "is denied: the credentials cannot be renewed. With SSO, run `aws sso login`",
    ),
    "InvalidCertificate": _UNTRUSTED,
    "CERTIFICATE_VERIFY_FAILED": _UNTRUSTED,
}
"""By what a client's message holds."""
_PROXY_LOGIN = re.compile("proxy ?auth(entication )?required", re.IGNORECASE)


def obstore_for(url: BucketUrl, *, retries: int = 0) -> BucketClient:
    """obstore's client for what is below `url`. It repeats a failed request `retries` times. This blocks."""
    options: ClientConfig = {
        "connect_timeout": timedelta(seconds=CONNECT_SECONDS),
        "read_timeout": timedelta(seconds=STALL_SECONDS),
        "timeout": timedelta(days=7),  # it covers the whole body
    }
    kind: type[BucketClient]
    if url.scheme == "s3":
        kind, (settings, authorities) = S3Store, aws.store_settings(url.bucket)
        if authorities:
            options["root_certificate"] = authorities
    elif url.scheme == "gs":
        kind, settings = GCSStore, _google_settings()
    else:
        kind, settings = AzureStore, _azure_settings()
    endpoint = settings.get("endpoint") or settings.get("base_url") or ""
    options["allow_http"] = endpoint.startswith("http://")
    retrying: RetryConfig = {"max_retries": retries}
    try:
        return kind(
            url.bucket,
            prefix=url.key.strip("/") or None,
            client_options=options,
            retry_config=retrying,
            **settings,
        )
    except (exceptions.BaseError, ValueError, OSError) as error:  # whose message could quote a key
        problem = f"cannot set up the client for {url} ({type(error).__name__}): check its variables"
        raise IngestError(Code.INVALID_OPTION, problem) from None


def _google_settings() -> dict[str, Any]:
    """obstore finds the application default credentials. An emulator takes none, as in Google's libraries."""
    if host := os.environ.get("STORAGE_EMULATOR_HOST"):
        return {"base_url": host if "://" in host else f"http://{host}", "skip_signature": True}
    return {"base_url": base} if (base := os.environ.get("GOOGLE_BASE_URL")) else {}


def _azure_settings() -> dict[str, Any]:
    """obstore knows its own variables and managed identities, but not the variables of the Azure CLI."""
    parts = (
        part.strip().partition("=")
        for part in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    )
    given, variable = {key.lower(): value for key, _, value in parts}.get, os.environ.get
    if given("usedevelopmentstorage") or aws.is_set("AZURE_STORAGE_USE_EMULATOR"):
        return {"use_emulator": True}
    account = (
        given("accountname") or variable("AZURE_STORAGE_ACCOUNT") or variable("AZURE_STORAGE_ACCOUNT_NAME")
    )
    endpoint = given("blobendpoint") or variable("AZURE_STORAGE_ENDPOINT") or variable("AZURE_ENDPOINT")
    if not (account or endpoint):
        remedy = "set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING"
        raise IngestError(Code.INVALID_OPTION, f"az:// needs the storage account: {remedy}")
    if not endpoint and given("endpointsuffix"):
        endpoint = f"https://{account}.blob.{given('endpointsuffix')}"
    settings = {
        "account_name": account or "unnamed",  # only a key signs with it
        "account_key": given("accountkey") or variable("AZURE_STORAGE_KEY"),
        "sas_key": given("sharedaccesssignature"),
        "endpoint": endpoint,
    }
    return {key: value for key, value in settings.items() if value}


@contextmanager
def explained(url: str) -> Iterator[None]:
    """Turns obstore's failures into IngestError or PassingFault. Its messages can repeat a key or a token."""
    try:
        yield
    except (FileNotFoundError, exceptions.NotFoundError) as error:
        raise _meaning(url, str(error), 404) from None
    except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
        raise _meaning(url, str(error), 403) from None
    except (exceptions.InvalidPathError, ValueError):
        problem = f"{url} has a key with an empty part, a dot as a part, or a control character"
        raise IngestError(Code.INVALID_URL, problem) from None
    except exceptions.BaseError as error:
        status = re.search(r"status code: ([0-9]{3})", str(error))
        raise _meaning(url, str(error), int(status[1]) if status else None) from None


def _meaning(url: str, message: str, status: int | None) -> Exception:
    for sign, (code, cause) in _CAUSES.items():
        if sign in message:
            return IngestError(code, f"{url} {cause}")
    if _PROXY_LOGIN.search(message):
        return refusal(url, 407)
    if "TunnelUnsuccessful" in message:
        return PassingFault("the proxy does not connect: check its address and login")
    if "TokenRequest" in message:
        return denied(url, "there are no credentials that work")
    if status == 301:
        return IngestError(_ELSEWHERE[0], f"{url} {_ELSEWHERE[1]}")
    if status == 416:
        return StartOver(f"{url} has shrunk")
    return refusal(url, status) if status else PassingFault("the connection failed")


class Listed(NamedTuple):
    """An object below a prefix that is a source."""

    key: str
    size: int
    e_tag: str | None


def list_objects(prefix: BucketUrl) -> Iterator[Listed]:
    """The objects below a prefix that is empty or ends in `/`, without marks of folders. This blocks."""
    try:
        yield from _list_s3(prefix) if prefix.scheme == "s3" else _list_other(prefix)
    except PassingFault as fault:
        raise IngestError(Code.DOWNLOAD_FAILED, f"cannot list {prefix} in {TRIES} tries: {fault}") from None


def _list_s3(prefix: BucketUrl) -> Iterator[Listed]:
    """Through botocore, since obstore gives up on a whole page for one key with `//` in it."""
    from botocore.exceptions import BotoCoreError, ClientError

    pages = aws.open_client()[1].get_paginator("list_objects_v2")
    try:
        for page in pages.paginate(Bucket=prefix.bucket, Prefix=prefix.key, MaxKeys=_PAGE):
            for found in page.get("Contents", ()):
                if not found["Key"].endswith("/"):
                    yield Listed(found["Key"], found["Size"], found.get("ETag"))
    except ClientError as error:
        raise _meaning(
            str(prefix), str(error), error.response["ResponseMetadata"]["HTTPStatusCode"]
        ) from None
    except BotoCoreError as error:
        raise _meaning(str(prefix), f"{error} {error.kwargs.get('error')}", None) from None


def _quoted(tag: str | None) -> str | None:
    """Azure lists a tag without the quotes that it has in a header."""
    return tag if not tag or tag.endswith('"') else f'"{tag}"'


def _list_other(prefix: BucketUrl) -> Iterator[Listed]:
    with explained(str(prefix)):
        pages = obstore_for(prefix._replace(key=""), retries=TRIES - 1).list(
            prefix.key or None, chunk_size=_PAGE
        )
        objects = (
            Listed(found["path"], found["size"], _quoted(found["e_tag"])) for page in pages for found in page
        )
        # obstore drops the `/` that ends a folder's mark.
        for found, following in pairwise(chain(objects, [Listed("", 0, None)])):
            if found.size or not (following.key.startswith(f"{found.key}/") or f"{found.key}/" == prefix.key):
                yield found
