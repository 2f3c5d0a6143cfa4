"""Finds S3's endpoint, region and credentials as the AWS tools do, by asking their library."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ingest.errors import Code, IngestError, unreadable
from ingest.storage.faults import CONNECT_SECONDS, STALL_SECONDS, TRIES

if TYPE_CHECKING:
    from obstore.store import S3Credential

_PROFILE_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_CREDENTIAL_LIFE = timedelta(minutes=10)  # botocore renews those that have less left


def is_set(variable: str) -> bool:
    """By obstore's spellings of truth."""
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")


def store_settings(bucket: str) -> tuple[dict[str, Any], bytes | None]:
    """The arguments of obstore's `S3Store`, and the certificates to trust beside the system's."""
    endpoint, authorities = _endpoint_variable(), os.environ.get("AWS_CA_BUNDLE")
    is_unsigned, is_virtual = is_set("AWS_SKIP_SIGNATURE"), is_set("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")
    settings: dict[str, Any] = {"region": _region_variable() or "us-east-1", "skip_signature": is_unsigned}
    has_keys = is_unsigned or os.environ.get("AWS_ACCESS_KEY_ID")
    # botocore takes half a second to load, in every worker, and has nothing to add to these variables.
    if not (endpoint and has_keys) or _has_profiles() or is_set("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
        session, client = open_client()
        endpoint, authorities = client.meta.endpoint_url, session.get_config_variable("ca_bundle")
        is_virtual |= (client.meta.config.s3 or {}).get("addressing_style") == "virtual"
        settings["region"] = client.meta.region_name
        if not is_unsigned:
            settings["credential_provider"] = partial(_credential, session.get_credentials())
    scheme, _, host = endpoint.rstrip("/").partition("://")
    if scheme not in ("http", "https"):
        raise IngestError(Code.INVALID_OPTION, "the endpoint of S3 must start with https:// or http://")
    if is_virtual and not host.startswith(f"{bucket}."):
        host = f"{bucket}.{host}"
    settings |= dict.fromkeys(["endpoint", "aws_endpoint_url_s3"], f"{scheme}://{host}")
    settings["virtual_hosted_style_request"] = is_virtual
    if not authorities or scheme != "https":
        return settings, None
    try:
        return settings, Path(authorities).expanduser().read_bytes()
    except OSError as error:
        raise unreadable(f"the CA bundle {authorities}", error) from None


def _endpoint_variable() -> str:
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    return next(filter(None, map(os.environ.get, names)), "")


def _region_variable() -> str | None:
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or None


def _has_profiles() -> bool:
    files = (os.path.expanduser(os.environ.get(name, usual)) for name, usual in _PROFILE_FILES.items())
    return bool(os.environ.get("AWS_PROFILE")) or any(map(os.path.exists, files))


def open_client() -> tuple[Any, Any]:
    """botocore's session and its client for S3, with credentials that have been tried. This blocks."""
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.session import Session

    is_unsigned = is_set("AWS_SKIP_SIGNATURE")
    config = Config(
        signature_version=UNSIGNED if is_unsigned else None,
        connect_timeout=CONNECT_SECONDS,
        read_timeout=STALL_SECONDS,
        retries={"mode": "standard", "total_max_attempts": TRIES},
    )
    own_endpoint = _endpoint_variable() if os.environ.get("AWS_ENDPOINT") else None  # obstore's name for it
    with _setting_up():
        session = Session()
        if not is_unsigned:
            _credential(session.get_credentials())
        region = _region_variable() or session.get_config_variable("region") or "us-east-1"
        return session, session.create_client("s3", region, endpoint_url=own_endpoint, config=config)


def _credential(credentials: Any) -> S3Credential:
    if credentials is None:
        remedy = "set AWS_ACCESS_KEY_ID or AWS_PROFILE, or AWS_SKIP_SIGNATURE=true for a public bucket"
        raise IngestError(Code.ACCESS_DENIED, f"there are no credentials for S3: {remedy}")
    with _setting_up():
        frozen = credentials.get_frozen_credentials()
    return {
        "access_key_id": frozen.access_key,
        "secret_access_key": frozen.secret_key,
        "token": frozen.token,
        "expires_at": datetime.now(UTC) + _CREDENTIAL_LIFE,
    }


@contextmanager
def _setting_up() -> Iterator[None]:
    """botocore's messages are passed on only where they cannot quote a secret."""
    from botocore import exceptions

    try:
        yield
    except (exceptions.SSOError, exceptions.TokenRetrievalError):
        problem = "the AWS SSO session has expired, or has not begun: run `aws sso login`"
        raise IngestError(Code.ACCESS_DENIED, problem) from None
    except (
        exceptions.ProfileNotFound,
        exceptions.ConfigParseError,
        exceptions.PartialCredentialsError,
    ) as error:
        raise IngestError(Code.ACCESS_DENIED, f"the AWS settings give no credentials: {error}") from None
    except exceptions.ClientError as error:
        problem = f"AWS refuses {error.operation_name} ({error.response.get('Error', {}).get('Code')})"
        raise IngestError(Code.ACCESS_DENIED, f"the AWS settings give no credentials: {problem}") from None
    except (exceptions.BotoCoreError, OSError, ValueError) as error:
        problem = f"the AWS settings do not work ({type(error).__name__}): try them with `aws s3 ls`"
        raise IngestError(Code.ACCESS_DENIED, problem) from None
