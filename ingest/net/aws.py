"""Finds S3's endpoint, region and credentials.

Each setting is taken from its variable, and else from botocore, which knows `~/.aws`, AWS's endpoints and the
machine's role. botocore takes 0.4 s to load, so it is loaded only when there is something to ask it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ingest.errors import Code, IngestError, unreadable

if TYPE_CHECKING:
    from obstore.store import S3Credential

_PROFILE_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_DEFAULT_REGION = "us-east-1"
_CREDENTIAL_LIFE = timedelta(minutes=10)  # botocore renews those that have less left


def store_settings(bucket: str) -> tuple[dict[str, Any], bytes | None]:
    """The arguments of obstore's `S3Store`, and the certificates to trust beside the system's."""
    variable, session = os.environ.get, cache(_new_session)
    endpoint = variable("AWS_ENDPOINT_URL_S3") or variable("AWS_ENDPOINT_URL") or ""
    region, authorities = variable("AWS_REGION") or variable("AWS_DEFAULT_REGION"), variable("AWS_CA_BUNDLE")
    is_virtual = _is_true("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")
    settings: dict[str, Any] = {"skip_signature": _is_true("AWS_SKIP_SIGNATURE")}
    if not (settings["skip_signature"] or variable("AWS_ACCESS_KEY_ID")):  # obstore reads the keys' variables
        with _botocore_errors():
            settings["credential_provider"] = partial(_credential, session().get_credentials())
        settings["credential_provider"]()  # obstore would hide the reason why it fails
    if _has_profiles() or not endpoint:
        with _botocore_errors():
            region = region or session().get_config_variable("region")
            authorities = authorities or session().get_config_variable("ca_bundle")
            resolved = _unsigned_client(session(), region or _DEFAULT_REGION).meta
        endpoint = endpoint or resolved.endpoint_url
        is_virtual |= (resolved.config.s3 or {}).get("addressing_style") == "virtual"
    scheme, _, host = endpoint.rstrip("/").partition("://")
    if scheme not in ("http", "https"):
        raise IngestError(Code.INVALID_OPTION, "the endpoint of S3 must start with https:// or http://")
    if is_virtual and not host.startswith(f"{bucket}."):
        host = f"{bucket}.{host}"
    settings |= dict.fromkeys(["endpoint", "aws_endpoint_url_s3"], f"{scheme}://{host}")
    settings |= {"region": region or _DEFAULT_REGION, "virtual_hosted_style_request": is_virtual}
    if not authorities or scheme != "https":
        return settings, None
    try:
        return settings, Path(authorities).expanduser().read_bytes()
    except OSError as error:
        raise unreadable(f"the CA bundle {authorities}", error) from None


def _is_true(variable: str) -> bool:
    """Whether a variable has one of the values that obstore takes for true."""
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")


def _has_profiles() -> bool:
    files = (os.path.expanduser(os.environ.get(name, usual)) for name, usual in _PROFILE_FILES.items())
    return bool(os.environ.get("AWS_PROFILE")) or any(map(os.path.exists, files))


def _new_session() -> Any:
    from botocore.session import Session

    return Session()


def _unsigned_client(session: Any, region: str) -> Any:
    """A client that sends no request: making one is botocore's way to resolve the endpoint."""
    from botocore import UNSIGNED, config

    return session.create_client("s3", region, config=config.Config(signature_version=UNSIGNED))


def _credential(credentials: Any) -> S3Credential:
    if credentials is None:
        remedy = "set AWS_ACCESS_KEY_ID or AWS_PROFILE, or AWS_SKIP_SIGNATURE=true for a public bucket"
        raise IngestError(Code.ACCESS_DENIED, f"there are no credentials for S3: {remedy}")
    with _botocore_errors():
        frozen = credentials.get_frozen_credentials()
    return {
        "access_key_id": frozen.access_key,
        "secret_access_key": frozen.secret_key,
        "token": frozen.token,
        "expires_at": datetime.now(UTC) + _CREDENTIAL_LIFE,
    }


@contextmanager
def _botocore_errors() -> Iterator[None]:
    """Turns botocore's failures into IngestError, with its message only where that cannot quote a secret."""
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
