"""Azure Blob Storage, through Microsoft's client and its chain of credentials."""

import configparser
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from azure.core import exceptions
from azure.storage.blob import BlobServiceClient, ContainerClient

from warmpipe.errors import RemoteError
from warmpipe.remote.backends.cloud import BadReply, Bucket, CloudRemote, Page, Refusal, SharedLogin
from warmpipe.remote.client_settings import variable
from warmpipe.remote.contract import Listed
from warmpipe.remote.reading import download
from warmpipe.remote.retries import WRITE_PATIENCE
from warmpipe.system import forks

_SUFFIXES = {
    "AzureChinaCloud": "core.chinacloudapi.cn",
    "AzureUSGovernment": "core.usgovcloudapi.net",
}

_login = SharedLogin("AZURE_", "IDENTITY_", "MSI_")


class _Azure(Bucket):
    credentials = (
        "AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT with a key or `az login`"
    )
    timeouts = (exceptions.ServiceRequestTimeoutError, exceptions.ServiceResponseTimeoutError)
    connection_errors = (exceptions.ServiceRequestError, exceptions.ServiceResponseError)

    def _connect(self) -> None:
        seconds = self._access.timeout
        options: Any = {"retry_total": 0, "connection_timeout": seconds, "read_timeout": seconds}
        self._client: Any
        text = variable("AZURE_STORAGE_CONNECTION_STRING")
        if text:
            self._client = ContainerClient.from_connection_string(text, self._bucket, **options)
            return
        account = variable("AZURE_STORAGE_ACCOUNT")
        endpoint = variable("AZURE_STORAGE_SERVICE_ENDPOINT", "AZURE_STORAGE_ENDPOINT")
        if not (account or endpoint):
            raise RemoteError(f"there is no account for Azure. Set {self.credentials}.")
        credential: Any = variable("AZURE_STORAGE_KEY", "AZURE_STORAGE_SAS_TOKEN")
        if account and variable("AZURE_STORAGE_KEY"):
            credential = {"account_name": account, "account_key": credential}
        endpoint = endpoint or f"https://{account}.blob.{_suffix()}"
        if credential:
            self._client = ContainerClient(endpoint, self._bucket, credential, **options)
            return
        identity = forks.imported("azure.identity")

        def log_in() -> Any:
            return BlobServiceClient(endpoint, identity.DefaultAzureCredential(), **options)

        # The client is shared, because it keeps the token. The credential of `az login` does not.
        self._client = _login.get(log_in, (endpoint, options)).get_container_client(self._bucket)

    def page(self, prefix: str, token: str | None) -> Page:
        with _replies():
            pages = self._client.list_blobs(prefix).by_page(token)
            files = {
                row.name: Listed(row.size, row.etag.strip('"'), row.last_modified.timestamp())
                for row in next(pages)
            }
            return files, pages.continuation_token

    def get(self, name: str, limit: int) -> bytes:
        try:
            with _replies():
                # With no range, the client would take 32 MiB before it gave the first chunk.
                stream = self._client.download_blob(name, offset=0, length=limit + 1)
                return download.joined(stream.chunks(), limit)
        except Refusal as reply:
            if reply.code != "InvalidRange":
                raise
        return b""  # Only an empty file has no first byte.

    def put(self, name: str, data: bytes, *, only_new: bool = False) -> None:
        blob = self._client.get_blob_client(name)
        silence = self._access.timeout * WRITE_PATIENCE
        with _replies():
            if not blob.upload_blob(data, overwrite=not only_new, read_timeout=silence)["etag"]:
                raise BadReply("the reply has no ETag")

    def delete(self, name: str) -> None:
        with _replies():
            self._client.delete_blob(name, read_timeout=self._access.timeout * WRITE_PATIENCE)


def _suffix() -> str:
    """The domain of the cloud that `az cloud set` chose."""
    config = configparser.ConfigParser(interpolation=None)
    config.read(os.path.expanduser(f"{variable('AZURE_CONFIG_DIR') or '~/.azure'}/config"))
    cloud = variable("AZURE_CLOUD_NAME") or config.get("cloud", "name", fallback="")
    return _SUFFIXES.get(cloud, "core.windows.net")


@contextmanager
def _replies() -> Iterator[None]:
    try:
        yield
    except exceptions.HttpResponseError as error:
        status = error.status_code or 0
        if status >= 300:
            code = getattr(error, "error_code", None) or ""
            words = error.message.partition("\n")[0]
            raise Refusal(status, getattr(code, "value", code), words) from None
        if isinstance(error, exceptions.ClientAuthenticationError):
            raise
        raise BadReply(error.message) from None
    except (AttributeError, TypeError, ValueError, exceptions.DeserializationError) as error:
        raise BadReply(f"the reply can't be read: {error}") from None


open_remote = partial(CloudRemote, _Azure)
