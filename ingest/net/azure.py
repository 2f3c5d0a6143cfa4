"""Finds the endpoint and the credentials of Azure Blob Storage.

obstore knows its own variables and Entra identities, but not the variables of the Azure CLI.
"""

import os
import re
from typing import Any

from ingest.errors import Code, IngestError
from ingest.net.variables import first_set, is_true

EMULATOR_KEY = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="
"""The key that every Azurite has, as Microsoft publishes it."""

_KEY_VARIABLES = [f"AZURE_STORAGE_{name}" for name in ("KEY", "ACCOUNT_KEY", "ACCESS_KEY", "MASTER_KEY")]
_SAS_VARIABLES = ["AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY"]
_AZURE_ENDPOINT = re.compile(
    r"https://[\w.-]+\."
    r"(core\.(windows\.net|usgovcloudapi\.net|chinacloudapi\.cn)|storage\.azure\.net|fabric\.microsoft\.com)"
    r"(:443)?(/.*)?",
    re.IGNORECASE,
)


def store_settings() -> dict[str, Any]:
    """The arguments of obstore's `AzureStore`."""
    parts = (
        part.strip().partition("=")
        for part in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    )
    given = {key.lower(): value for key, _, value in parts}.get
    if given("usedevelopmentstorage", "").lower() == "true":
        return {"use_emulator": True, "account_name": "devstoreaccount1", **_only(EMULATOR_KEY, None)}
    account, endpoint = given("accountname") or first_set("AZURE_STORAGE_ACCOUNT"), given("blobendpoint")
    if not (account or endpoint):
        remedy = "set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING"
        raise IngestError(Code.INVALID_OPTION, f"az:// needs the storage account: {remedy}")
    if not endpoint and given("endpointsuffix"):
        endpoint = f"https://{account}.blob.{given('endpointsuffix')}"
    place = {"account_name": account or "unnamed"}  # only a key signs with it
    if endpoint:
        place["endpoint"] = endpoint

    key, sas = given("accountkey"), given("sharedaccesssignature")
    if not (key or sas):
        key, sas = first_set(*_KEY_VARIABLES), first_set(*_SAS_VARIABLES)
    if key or sas:
        return place | _only(key, sas)
    if is_true("AZURE_STORAGE_USE_EMULATOR") or is_true("AZURE_SKIP_SIGNATURE"):
        return place | _only(EMULATOR_KEY, None)
    if endpoint and not _AZURE_ENDPOINT.fullmatch(endpoint):
        problem = "the endpoint of az:// is not one of Azure's over HTTPS, so it gets no identity's token"
        remedy = "put AccountKey or SharedAccessSignature in AZURE_STORAGE_CONNECTION_STRING"
        raise IngestError(Code.ACCESS_DENIED, f"{problem}: {remedy}")
    return place


def _only(key: str | None, sas: str | None) -> dict[str, Any]:
    """Sign with the key, or else the SAS. obstore would prefer a token or a principal in its variables."""
    if key:
        return {"account_key": key, "credential_type": "access_key"}
    return {"sas_key": sas, "credential_type": "sas_token"}
