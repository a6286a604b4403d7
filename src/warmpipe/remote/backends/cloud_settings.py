"""Opens a cloud's object store with the settings that the provider's own tools read.

obstore reads most of their environment variables itself. This module reads the rest.
"""

import os
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from obstore.store import AzureStore, GCSStore, S3Store

from warmpipe.errors import RemoteError
from warmpipe.remote.addresses import CloudAddress

_FOR_EVER = timedelta(days=2)  # The caller bounds each request, by its size.
# botocore renews a role's credentials at least ten minutes before their end.
_CREDENTIALS_LAST = timedelta(minutes=9)


def opener(address: CloudAddress) -> Callable[[float | None], Any]:
    """Returns a function that makes a client, given its read timeout in seconds."""
    store, read = {"s3": (S3Store, _s3), "gs": (GCSStore, _gcs), "az": (AzureStore, _azure)}[
        address.scheme
    ]
    options = {name: value for name, value in read().items() if value}
    endpoint = options.get("endpoint") or options.get("base_url") or ""

    def open_store(silence: float | None) -> Any:
        client: dict[str, object] = {"timeout": _FOR_EVER}
        if endpoint.startswith("http://"):
            client["allow_http"] = True
        if silence:
            client["read_timeout"] = client["connect_timeout"] = timedelta(seconds=silence)
        return store(
            address.bucket,
            prefix=address.prefix or None,
            client_options=client,
            retry_config={"max_retries": 0},
            **options,
        )

    return open_store


def _variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def _s3() -> dict[str, Any]:
    """The options for S3. botocore finds credentials in the same places as the `aws` command."""
    import botocore.session

    session = botocore.session.Session()
    endpoint = _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    options = {
        "endpoint": endpoint or session.get_scoped_config().get("endpoint_url"),
        "region": _variable("AWS_REGION") or session.get_config_variable("region"),
        "disable_bulk_delete": True,  # Not every store that speaks S3 has it.
    }
    if (_variable("AWS_SKIP_SIGNATURE") or "").lower() in ("1", "true"):
        return options
    if (credentials := session.get_credentials()) is None:
        raise RemoteError(
            "there are no credentials for S3. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "AWS_PROFILE; for a public bucket, AWS_SKIP_SIGNATURE=true."
        )

    def provide() -> dict[str, object]:
        now = credentials.get_frozen_credentials()
        return {
            "access_key_id": now.access_key,
            "secret_access_key": now.secret_key,
            "token": now.token,
            "expires_at": datetime.now(UTC) + _CREDENTIALS_LAST,
        }

    return options | {"credential_provider": provide}


def _gcs() -> dict[str, Any]:
    if emulator := _variable("STORAGE_EMULATOR_HOST"):
        url = emulator if "://" in emulator else f"http://{emulator}"
        # Without a token, the client would ask the metadata service for one before a write.
        anonymous = {"token": "anonymous", "expires_at": None}
        return {"base_url": url.rstrip("/"), "credential_provider": lambda: anonymous}
    return {"base_url": _variable("GOOGLE_BASE_URL")}


def _azure() -> dict[str, Any]:
    parts = (_variable("AZURE_STORAGE_CONNECTION_STRING") or "").split(";")
    given = {name.strip(): value.strip() for name, _, value in (p.partition("=") for p in parts)}
    account = given.get("AccountName") or _variable("AZURE_STORAGE_ACCOUNT")
    endpoint = given.get("BlobEndpoint") or _variable("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
    if not endpoint and (suffix := given.get("EndpointSuffix")):
        endpoint = f"https://{account}.blob.{suffix}"
    if endpoint and not account and not _variable("AZURE_STORAGE_ACCOUNT_NAME"):
        account = endpoint.partition("://")[2].partition(".")[0]
    return {
        "account_name": account,
        "account_key": given.get("AccountKey") or _variable("AZURE_STORAGE_KEY"),
        "sas_key": given.get("SharedAccessSignature"),
        "endpoint": endpoint and endpoint.rstrip("/"),
    }
