"""The client for a bucket, for both sources and registries: its settings, its failures and its listings."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import chain, pairwise
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from obstore import exceptions
from obstore.store import AzureStore, GCSStore, S3Store

from ingest.errors import Code, IngestError
from ingest.net import aws, azure, gcs
from ingest.net.retry import (
    CONNECT_SECONDS,
    STALL_SECONDS,
    TRIES,
    Backoff,
    StartOver,
    TransientError,
    TriesSpent,
    denied,
    obstore_retry_config,
    refusal,
)
from ingest.net.urls import BucketUrl

if TYPE_CHECKING:
    from obstore.store import ClientConfig

_Store: TypeAlias = S3Store | GCSStore | AzureStore

_PAGE = 1000
_OTHER_ENDPOINTS = {
    "s3": {"AWS_ENDPOINT": "AWS_ENDPOINT_URL"},
    "gs": {"GOOGLE_BASE_URL": "STORAGE_EMULATOR_HOST"},
    "az": dict.fromkeys(["AZURE_ENDPOINT", "AZURE_STORAGE_ENDPOINT"], "AZURE_STORAGE_CONNECTION_STRING"),
}
"""obstore's own variables for endpoints, and ours. To ignore one could send an emulator's data to a cloud."""

_ELSEWHERE = Code.DOWNLOAD_FAILED, "is in another region: set AWS_REGION"
_ARCHIVED = Code.DOWNLOAD_FAILED, "is archived, as in Glacier: restore it first"
_NO_BUCKET = Code.NOT_FOUND, "is in a bucket that does not exist"
_STORE_CODES = {
    "AuthorizationHeaderMalformed": _ELSEWHERE,
    "InvalidObjectState": _ARCHIVED,
    "BlobArchived": _ARCHIVED,
    "NoSuchBucket": _NO_BUCKET,
    "ContainerNotFound": _NO_BUCKET,
    "InvalidToken": (Code.ACCESS_DENIED, "is denied: the store does not accept the session token"),
    "ExpiredToken": (Code.ACCESS_DENIED, "is denied: the credentials have expired"),
    "RequestTimeTooSkewed": (Code.ACCESS_DENIED, "is denied: this machine's clock is wrong"),
}
"""The error codes of the stores' APIs for which the HTTP status alone would mislead."""
_BROKEN_UPLOADS = {
    "RequestTimeout": "the store stopped waiting for the upload",
    "IncompleteBody": "the upload did not arrive whole",
    "InvalidBlockList": "another write to it discarded the uploaded blocks",
    "NoSuchUpload": "the store has already ended the upload",
}
"""The error codes after which a put may succeed from its start, though their status is 400 or 404."""
_DELETE_STATUSES = {
    **dict.fromkeys(["AccessDenied", "AllAccessDisabled", "401", "403"], 403),
    **dict.fromkeys(["InternalError", "500"], 500),
    **dict.fromkeys(["SlowDown", "ServiceUnavailable", "503"], 503),
}
"""obstore deletes with a batch request, which succeeds and has S3's code or Azure's status for each key."""
_STATUSES = {
    FileNotFoundError: 404,
    exceptions.PermissionDeniedError: 403,
    exceptions.AlreadyExistsError: 409,
}


class BucketClient(NamedTuple):
    """Two obstore clients with the same settings, so that each request is retried by one mechanism."""

    single: _Store
    """Tries a request once, and leaves the retry to `Backoff`. obstore's own does not cover every broken
    response, logs nothing, and cannot check a lease between tries."""
    retrying: _Store
    """For listings and multipart uploads, of which only obstore can repeat one page or part. `Backoff`
    starts such a call again only after a failure that obstore does not retry."""


def obstore_for(url: BucketUrl, tries: int = TRIES, stall_seconds: float = STALL_SECONDS) -> BucketClient:
    """The client for what is below `url`. `tries` applies to its `retrying` half. This blocks."""
    for other, ours in _OTHER_ENDPOINTS[url.scheme].items():
        if os.environ.get(other, "").rstrip("/") not in os.environ.get(ours, ""):
            problem = f"{other} is not supported: unset it, and give the endpoint in {ours}"
            raise IngestError(Code.INVALID_OPTION, problem)
    options: ClientConfig = {
        "connect_timeout": timedelta(seconds=CONNECT_SECONDS),
        "read_timeout": timedelta(seconds=stall_seconds),
        "timeout": timedelta(days=7),  # it covers the whole body
    }
    kind: type[_Store]
    if url.scheme == "s3":
        kind, (settings, authorities) = S3Store, aws.store_settings(url.bucket)
        if authorities:
            options["root_certificate"] = authorities
    elif url.scheme == "gs":
        kind, settings = GCSStore, gcs.store_settings()
    else:
        kind, settings = AzureStore, azure.store_settings()
    endpoint = settings.get("endpoint") or settings.get("base_url") or ""
    options["allow_http"] = endpoint.startswith("http://")
    make = partial(kind, url.bucket, prefix=url.key.strip("/") or None, client_options=options, **settings)
    try:
        return BucketClient(*(make(retry_config=obstore_retry_config(count)) for count in (1, tries)))
    except (exceptions.BaseError, ValueError, OSError) as error:  # whose message could quote a key
        problem = f"cannot set up the client for {url} ({type(error).__name__}): check its variables"
        raise IngestError(Code.INVALID_OPTION, problem) from None


class Failure(NamedTuple):
    """What is known of a request that failed in obstore."""

    status: int | None
    cause: tuple[Code, str] | None
    """The error's code and words, where they do not follow from the status."""
    was_retried: bool
    broken_upload: str | None
    """Why an upload must start again, if it must."""

    @classmethod
    def of(cls, error: Exception) -> Failure:
        """The only place that reads obstore's messages.

        Its exceptions have no fields. A missing bucket has the type of a missing key, and GenericError
        covers 400, 503, a broken connection, and every status of a listing.
        """
        text = str(error)
        status, code = re.search(r"status code: (\d{3})", text), re.search(r"<Code>(\w+)</Code>", text)
        number = 407 if "ProxyAuthRequired" in text else int(status[1]) if status else None
        cause = _STORE_CODES.get(code[1]) if code else None
        if of_key := re.search(r"request failed for key .*\(code: (\w+)\)", text):
            if (number := _DELETE_STATUSES.get(of_key[1])) is None:
                cause = Code.UNWRITABLE, f"cannot be deleted ({of_key[1]}): look for a lock or a hold on it"
        elif code and not number:  # obstore takes some codes in a successful answer for the request's own
            number = _DELETE_STATUSES.get(code[1])
        elif "redirect without LOCATION" in text:
            cause = _ELSEWHERE
        elif "InvalidCertificate" in text:
            cause = Code.DOWNLOAD_FAILED, "has an untrusted certificate: set AWS_CA_BUNDLE or SSL_CERT_FILE"
        elif "TokenRequest" in text and (number or 0) < 408:  # from 408 on, the issuer is busy or down
            cause = Code.ACCESS_DENIED, "is denied: there are no credentials that work"
        was_retried = bool(re.search(r", after \d+ retries", text))
        broken_upload = _BROKEN_UPLOADS.get(code[1]) if code else None
        return cls(_STATUSES.get(type(error), number), cause, was_retried, broken_upload)


@contextmanager
def explained(url: str) -> Iterator[None]:
    """Turns obstore's failures into IngestError or TransientError. Its messages can repeat a secret."""
    try:
        yield
    except exceptions.UnauthenticatedError:
        raise denied(url, "the credentials are wrong or have expired. With AWS SSO, log in again") from None
    except exceptions.InvalidPathError as error:  # whose first line has only the object's key
        problem = f"the listing of {url} stops at a key that cannot be read ({str(error).splitlines()[0]!r})"
        raise IngestError(Code.INVALID_URL, f"{problem}: rename it, or give a prefix without it") from None
    except ValueError:
        problem = f"{url} has a key with an empty part, a dot as a part, or a control character"
        raise IngestError(Code.INVALID_URL, problem) from None
    except (FileNotFoundError, exceptions.BaseError) as error:
        status, cause, was_retried, broken_upload = Failure.of(error)
        if cause:
            raise IngestError(cause[0], f"{url} {cause[1]}") from None
        if broken_upload:
            raise TransientError(broken_upload) from None
        if status == 416:
            raise StartOver(f"{url} has shrunk") from None
        if status == 409:
            raise TransientError("another write to it is under way (status 409)") from None
        fault = refusal(url, status) if status else TransientError("the connection failed")
        raise (
            TriesSpent(str(fault)) if was_retried and isinstance(fault, TransientError) else fault
        ) from None


class Listed(NamedTuple):
    """An object below a prefix that is a source."""

    key: str
    size: int
    e_tag: str | None


def list_objects(client: BucketClient, prefix: BucketUrl) -> Iterator[Listed]:
    """The objects below a prefix that is empty or ends in `/`. `client` is the whole bucket's. This blocks.

    obstore drops the `/` that ends a folder's marker. So a marker is left out only if it is the prefix
    itself or has objects below it, and that of an empty folder comes as an empty object.
    """
    for found, following in pairwise(chain(_list_all(client, prefix), [Listed("", 0, None)])):
        if found.size or not (following.key.startswith(f"{found.key}/") or f"{found.key}/" == prefix.key):
            yield found


def _list_all(client: BucketClient, prefix: BucketUrl) -> Iterator[Listed]:
    """obstore does not repeat a page whose body breaks off, so the listing then starts again."""
    backoff, seen = Backoff(str(prefix)), set[Listed]()
    while True:
        try:
            with explained(str(prefix)):
                pages = client.retrying.list(prefix.key or None, chunk_size=_PAGE)
                for meta in chain.from_iterable(pages):
                    if (found := Listed(meta["path"], meta["size"], _quoted(meta["e_tag"]))) not in seen:
                        seen.add(found)
                        backoff.failures = 0
                        yield found
            return
        except TransientError as fault:
            time.sleep(backoff.pause_after(fault))


def _quoted(tag: str | None) -> str | None:
    """Azure lists a tag without the quotes that it has in a header."""
    return tag if not tag or tag.endswith('"') else f'"{tag}"'
