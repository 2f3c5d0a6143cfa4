"""Finds S3's endpoint, region and credentials.

Each setting is taken from its variable, and else from botocore, which knows `~/.aws`, AWS's endpoints and the
machine's role. botocore takes 0.4 s to load, so it is loaded only when there is something to ask it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ingest.errors import Code, IngestError, unreadable
from ingest.net.variables import first_set, is_true

if TYPE_CHECKING:
    from obstore.store import S3Credential

_PROFILE_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_DEFAULT_REGION = "us-east-1"
_MACHINE_ROLES = ("container-role", "iam-role")  # botocore's sources that ask a metadata address
_S3_LABEL = re.compile(r"(^|\.)s3(express)?[.-]")
_CREDENTIAL_LIFE = timedelta(minutes=10)  # botocore renews those that have less left


def store_settings(bucket: str) -> tuple[dict[str, Any], bytes | None]:
    """The arguments of obstore's `S3Store`, and the certificates to trust beside the system's."""
    session = cache(_new_session)
    endpoint = first_set("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") or ""
    region, authorities = first_set("AWS_REGION", "AWS_DEFAULT_REGION"), first_set("AWS_CA_BUNDLE")
    is_virtual = is_true("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")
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
    settings = _credential_settings(session, endpoint)
    settings |= dict.fromkeys(["endpoint", "aws_endpoint_url_s3"], f"{scheme}://{host}")
    settings |= {"region": region or _DEFAULT_REGION, "virtual_hosted_style_request": is_virtual}
    if not authorities or scheme != "https":
        return settings, None
    try:
        return settings, Path(authorities).expanduser().read_bytes()
    except OSError as error:
        raise unreadable(f"the CA bundle {authorities}", error) from None


def _credential_settings(session: Callable[[], Any], endpoint: str) -> dict[str, Any]:
    """obstore always gets keys or a provider, since it would otherwise ask the metadata address itself."""
    if is_true("AWS_SKIP_SIGNATURE"):
        return {"skip_signature": True, "access_key_id": "anonymous", "secret_access_key": "anonymous"}
    if os.environ.get("AWS_ACCESS_KEY_ID"):  # obstore reads the keys' variables
        return {"skip_signature": False}
    with _botocore_errors():
        if not (is_aws := _is_aws(session(), endpoint)):
            for source in _MACHINE_ROLES:
                session().get_component("credential_provider").remove(source)
        credentials = session().get_credentials()
    if credentials is None:
        problem = "there are no credentials for S3"
        if not is_aws:
            problem += ", and the machine's role is used only for AWS's own endpoints"
        remedy = "set AWS_ACCESS_KEY_ID or AWS_PROFILE, or AWS_SKIP_SIGNATURE=true for a public bucket"
        raise IngestError(Code.ACCESS_DENIED, f"{problem}: {remedy}")
    _credential(credentials)  # obstore would hide the reason why it fails
    return {"skip_signature": False, "credential_provider": partial(_credential, credentials)}


def _is_aws(session: Any, endpoint: str) -> bool:
    """Whether an endpoint is S3 over HTTPS in an AWS partition. Other stores run on hosts of AWS's too."""
    partitions = [partition["outputs"] for partition in session.get_data("partitions")["partitions"]]
    domains = (f".{each[kind]}" for each in partitions for kind in ("dnsSuffix", "dualStackDnsSuffix"))
    host = urlsplit(endpoint).hostname or ""
    return endpoint.startswith("https://") and host.endswith(tuple(domains)) and bool(_S3_LABEL.search(host))


def _has_profiles() -> bool:
    files = (os.path.expanduser(os.environ.get(name, usual)) for name, usual in _PROFILE_FILES.items())
    return bool(os.environ.get("AWS_PROFILE")) or any(map(os.path.exists, files))


def _new_session() -> Any:
    from botocore.session import Session

    return Session()


def _unsigned_client(session: Any, region: str) -> Any:
    """A client that sends no request: making one is botocore's way to resolve the endpoint."""
    from botocore import UNSIGNED, config

    # The mode `auto` of a profile would ask the metadata address for the machine's region.
    unsigned = config.Config(signature_version=UNSIGNED, defaults_mode="legacy")
    return session.create_client("s3", region, config=unsigned)


def _credential(credentials: Any) -> S3Credential:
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
