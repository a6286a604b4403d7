"""Google Cloud Storage, through its XML API. google-auth finds the credentials, as for gcloud."""

import os
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import quote, unquote_plus
from xml.etree import ElementTree

import google.auth
import requests
from google.auth import credentials, exceptions
from google.auth.transport.requests import AuthorizedSession

from warmpipe.remote.backends.cloud import (
    CHUNK_BYTES,
    BadReply,
    Bucket,
    CloudRemote,
    Page,
    Refusal,
    SharedLogin,
)
from warmpipe.remote.client_settings import variable
from warmpipe.remote.contract import Listed
from warmpipe.remote.reading import download
from warmpipe.remote.retries import WRITE_PATIENCE

_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_write"]

_login = SharedLogin("GOOGLE_", "CLOUDSDK_", "GCE_")


class _Gcs(Bucket):
    credentials = "GOOGLE_APPLICATION_CREDENTIALS, or `gcloud auth application-default login`"
    timeouts = (requests.Timeout,)
    connection_errors = (
        requests.ConnectionError,
        requests.exceptions.ChunkedEncodingError,
        exceptions.TransportError,
        ElementTree.ParseError,
    )

    def _connect(self) -> None:
        endpoint = variable("STORAGE_EMULATOR_HOST")
        if endpoint:
            self._session = requests.Session()
            if "://" not in endpoint:
                endpoint = f"http://{endpoint}"
        else:
            self._session = AuthorizedSession(_login.get(_find_credentials, _key_file_time()))
            domain = variable("GOOGLE_CLOUD_UNIVERSE_DOMAIN") or "googleapis.com"
            override = variable("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE")
            endpoint = override.partition("/storage/v1")[0] or f"https://storage.{domain}"
        self._url = f"{endpoint.rstrip('/')}/{self._bucket}"

    def page(self, prefix: str, token: str | None) -> Page:
        query = {"list-type": 2, "encoding-type": "url", "prefix": prefix}
        reply = self._send("GET", "", params=query | {"continuation-token": token})
        listing = ElementTree.fromstring(reply.content)
        is_encoded = listing.findtext("{*}EncodingType") == "url"
        files = {}
        for row in listing.iterfind("{*}Contents"):
            name = _field(row, "Key")
            files[unquote_plus(name) if is_encoded else name] = Listed(
                int(_field(row, "Size")),
                _field(row, "ETag").strip('"'),
                datetime.fromisoformat(_field(row, "LastModified")).timestamp(),
            )
        has_more = _field(listing, "IsTruncated") == "true"
        return files, _field(listing, "NextContinuationToken") if has_more else None

    def get(self, name: str, limit: int) -> bytes:
        with self._send("GET", name, stream=True) as reply:
            return download.joined(reply.iter_content(CHUNK_BYTES), limit)

    def put(self, name: str, data: bytes, *, only_new: bool = False) -> None:
        condition = {"x-goog-if-generation-match": "0"} if only_new else {}
        self._send("PUT", name, data=data, headers=condition)

    def delete(self, name: str) -> None:
        self._send("DELETE", name)

    def _send(self, method: str, name: str, **options: Any) -> Any:
        silence = self._access.timeout * (1 if method == "GET" else WRITE_PATIENCE)
        url = f"{self._url}/{quote(name)}" if name else self._url
        reply = self._session.request(method, url, timeout=silence, **options)
        if reply.status_code >= 300:
            said = ElementTree.Element("Error")
            with suppress(ElementTree.ParseError):
                said = ElementTree.fromstring(reply.content)
            code, message = (said.findtext(field, "") for field in ("Code", "Message"))
            raise Refusal(reply.status_code, code, message)
        if name and method != "DELETE" and "ETag" not in reply.headers:
            raise BadReply("the reply has no ETag")
        return reply


def _find_credentials() -> Any:
    # Given scopes, `default` would also ask another service for the project's name.
    found, _project = google.auth.default()
    return credentials.with_scopes_if_required(found, _SCOPES)


def _key_file_time() -> int | None:
    """When the file of credentials last changed, so that a rotated key is noticed."""
    gcloud = variable("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    default = f"{gcloud}/application_default_credentials.json"
    try:
        return os.stat(variable("GOOGLE_APPLICATION_CREDENTIALS") or default).st_mtime_ns
    except OSError:
        return None


def _field(parent: ElementTree.Element, name: str) -> str:
    text = parent.findtext(f"{{*}}{name}")
    if not text:
        raise BadReply(f"the listing has no {name}")
    return text


open_remote = partial(CloudRemote, _Gcs)
