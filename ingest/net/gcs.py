"""Finds the endpoint and the credentials of Google Cloud Storage.

obstore signs in with a key, a user's login or the instance's account. google-auth is loaded only for the
other kinds of credentials file, such as workload identity federation and impersonation.
"""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ingest.errors import Code, IngestError, unreadable
from ingest.net.retry import STALL_SECONDS, Backoff, TransientError, refusal
from ingest.net.variables import first_set, is_true

if TYPE_CHECKING:
    from obstore.store import GCSCredential

_OBSTORE_KINDS = ("service_account", "authorized_user")
_OBSTORE_VARIABLES = (
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_BEARER_TOKEN",
)
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class _CredentialsFile(msgspec.Struct):
    type: str


def store_settings() -> dict[str, Any]:
    """The arguments of obstore's `GCSStore`."""
    # obstore signs a write in spite of `skip_signature`, and would ask the metadata address for the token.
    anonymous = {"skip_signature": True, "credential_provider": _dummy_token}
    if host := os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/"):
        return {"base_url": host if "://" in host else f"http://{host}", **anonymous}
    if is_true("GOOGLE_SKIP_SIGNATURE"):
        return anonymous
    if first_set(*_OBSTORE_VARIABLES) or (path := _credentials_path()) is None:
        return {}
    if _kind_of(path) in _OBSTORE_KINDS:
        return {"application_credentials": str(path)}
    provider = _TokenProvider(path)
    provider()  # obstore would hide the reason why it fails
    return {"credential_provider": provider}


def _dummy_token() -> GCSCredential:
    return {"token": "anonymous", "expires_at": None}


def _credentials_path() -> Path | None:
    """The file of the application default credentials, where Google's libraries look for it."""
    if named := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        return Path(named)
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    path = Path(folder, "application_default_credentials.json")
    return path if os.path.isfile(path) else None


def _kind_of(path: Path) -> str:
    # The path is not shown, since the variable is often set to the key itself by mistake.
    shown = "the file of Google credentials (GOOGLE_APPLICATION_CREDENTIALS, or gcloud's)"
    try:
        return msgspec.json.decode(path.read_bytes(), type=_CredentialsFile).type
    except OSError as error:
        raise unreadable(shown, error) from None
    except ValueError:
        raise IngestError(Code.ACCESS_DENIED, f"{shown} is not a JSON object with a `type`") from None


class _TokenProvider:
    """Gives obstore the access tokens that google-auth gets with the credentials file at `path`."""

    def __init__(self, path: Path) -> None:
        import google.auth.credentials

        auth: Any = google.auth  # which is only partly typed
        self._shown = f"the Google credentials in {path}"
        self._lock = threading.Lock()
        # Its warning is about files from strangers. `default()` would run gcloud, to learn a project.
        with self._errors(), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            found, _ = auth.load_credentials_from_file(path)  # given a scope, it would ask for the project
            self._credentials = auth.credentials.with_scopes_if_required(found, [_SCOPE])

    def __call__(self) -> GCSCredential:
        with self._lock:
            if not self._credentials.valid:
                Backoff(f"signing in with {self._shown}", Code.UNAVAILABLE).retry(self._refresh)
            token, expiry = self._credentials.token, self._credentials.expiry
        return {"token": token, "expires_at": expiry and expiry.replace(tzinfo=UTC)}

    def _refresh(self) -> None:
        with self._errors():
            self._credentials.refresh(_request)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """Turns google-auth's failures into ours. Its messages quote answers, which can hold a token."""
        from google.auth.exceptions import TransportError

        try:
            yield
        except (TransportError, TransientError):
            raise TransientError("the token service is down or out of reach") from None
        except Exception as error:  # a malformed file can raise any
            remedy = "try them with `gcloud auth application-default print-access-token`"
            problem = f"{self._shown} give no token ({type(error).__name__}): {remedy}"
            raise IngestError(Code.ACCESS_DENIED, problem) from None


def _request(url: str, *arguments: Any, **settings: Any) -> Any:
    """google-auth's transport, except that an outage is not taken for a refusal."""
    from google.auth.transport.requests import Request

    response = Request()(url, *arguments, **{"timeout": STALL_SECONDS, **settings})
    if isinstance(fault := refusal("the token service", response.status), TransientError):
        raise fault
    return response
