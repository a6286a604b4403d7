"""Makes calls to the Hub, for repos and buckets alike, and explains their failures.

Listings and downloads use the client's session, and not its helpers: those have no timeout and
no size limit, log each retry, and keep bytes in the client's cache before anyone has hashed them.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from huggingface_hub import HfApi, constants, errors, get_session
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
)

from warmpipe.errors import RemoteError
from warmpipe.remote import client_settings
from warmpipe.remote.addresses import BucketAddress, HubAddress
from warmpipe.remote.backends import hub_client
from warmpipe.remote.contract import Access
from warmpipe.remote.reading import download
from warmpipe.remote.retries import Calls, RemoteTimeout, Unsettled
from warmpipe.system.daemons import Result

MAX_LISTING_PAGES = 2000

Row = TypeVar("Row")

_LOGIN_ADVICE = "Run `hf auth login`, or set HF_TOKEN."
_RIGHTS_ADVICE = "Check the token's rights: a change needs write access."
_TRANSIENT = (408, 409, 412, 500, 502, 503, 504)
_SPENT_QUOTA = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})")
_WAIT_IN_WORDS = re.compile(r"\b(?:in|after) (?:about )?([0-9]{1,6}|an?) (second|minute|hour)")
_SECONDS = {"second": 1, "minute": 60, "hour": 3600}


class NoSuchRepo(RemoteError):
    """The repo or bucket is missing, or the token can't see it. The Hub does not say which."""


class HubCalls(Calls):
    def __init__(self, address: HubAddress | BucketAddress, access: Access) -> None:
        if constants.HF_HUB_OFFLINE:
            raise RemoteError(f"{address} can't be asked offline. Unset HF_HUB_OFFLINE.")
        super().__init__(str(address), access)
        self._address = address
        self._headers: dict[str, str] = {}
        self._tokens: list[str] = []  # All that were sent, since a reply may quote an earlier one.
        self._may_be_absent = access.only_reads and access.push  # The first push will create it.
        self.api = HfApi(token=False, library_name="warmpipe")

    def once(self, call: Callable[[], Result], size: int = 0, *, writes: bool = False) -> Result:
        if writes:
            call = partial(_marking_upload_errors, call)

        def logged_in() -> Result:
            self._read_token(writes=writes)
            return hub_client.as_our_call(call)

        return super().once(logged_in, size, writes=writes)

    def listing(self, url: str, row: type[Row], *, recursive: bool = True) -> Iterator[Row]:
        query = f"recursive={str(recursive).lower()}"
        for number in range(MAX_LISTING_PAGES):
            try:
                rows, query = self.repeat(partial(self._page, f"{url}?{query}", row))
            except NoSuchRepo:
                if self._may_be_absent and number == 0:
                    return
                raise
            yield from rows
            if not query:
                return
        raise RemoteError(f"the listing of {self._address} has over {MAX_LISTING_PAGES} pages.")

    def download(self, url: str, limit: int) -> bytes | None:
        def read() -> bytes | None:
            headers = {**self._headers, "Accept-Encoding": "identity"}
            try:
                with hub_client.streaming(url, headers, self._access.timeout) as chunks:
                    return download.joined(chunks, limit)
            except errors.EntryNotFoundError:
                return None

        try:
            return self.repeat(read, limit)
        except NoSuchRepo:
            if self._may_be_absent:
                return None
            raise

    def _read_token(self, *, writes: bool) -> None:
        """Asks the client for its token. Each request does, since a token may be renewed."""
        headers = _headers(is_explicit=self._access.push)
        token = headers.get("authorization", "").removeprefix("Bearer ")
        will_push = self._access.push and not self._access.only_reads
        if not token and (writes or will_push):
            raise RemoteError(f"a change on the Hub needs a token. {_LOGIN_ADVICE}")
        if token and token not in self._tokens:
            self._tokens.append(token)
        self._headers = headers
        self.api.token = token or False

    def _page(self, url: str, row: Any) -> tuple[list[Any], str]:
        """Reads one page. Only the next link's query is kept, so the token stays on this host."""
        response = get_session().get(url, headers=self._headers, timeout=self._access.timeout)
        try:
            hf_raise_for_status(response)
        except errors.EntryNotFoundError:
            return [], ""
        rows = msgspec.json.decode(response.content, type=list[row])
        return rows, urlsplit(response.links.get("next", {}).get("url", "")).query

    def _translate(self, error: BaseException) -> RemoteError:
        is_upload = isinstance(error, _UploadFailed)
        while isinstance(error, RuntimeError) and error.__cause__:
            error = error.__cause__
        if isinstance(error, errors.HfHubHTTPError) and error.response is not None:
            return self._refusal(error)
        if isinstance(error, hub_client.TIMEOUTS):
            return RemoteTimeout(self._name, self._access.timeout)
        said = self._quote(error)
        if isinstance(error, hub_client.BatchFailed):
            return Unsettled(f"{self._address} refused a change ({said}).")
        if is_upload and re.search(r"\b429\b", said):
            return self._rate_limited(f"{self._address} refused an upload ({said}).")
        if is_upload and re.search(r"\b40[13]\b", said):
            return RemoteError(f"{self._address} refused an upload ({said}). {_RIGHTS_ADVICE}")
        if is_upload or isinstance(error, hub_client.CONNECTION_ERRORS):
            return Unsettled(f"the connection to {self._address} failed ({said}).")
        return RemoteError(f"{self._address} failed: {type(error).__name__}: {said}")

    def _refusal(self, error: errors.HfHubHTTPError) -> RemoteError:
        address, status = self._address, error.response.status_code
        words = self._quote(error.server_message or hub_client.reason(error.response))
        said = f"{address} answered {status} ({words})."
        if isinstance(address, HubAddress) and isinstance(error, errors.RevisionNotFoundError):
            return RemoteError(
                f"hf://{address.repo_id} has no revision {address.revision or 'main'}. "
                "Check the name after the @. A push needs a branch that exists."
            )
        if isinstance(error, errors.GatedRepoError):
            return RemoteError(
                f"{address} is gated. Ask for access on its page on the Hub, and use a token of "
                f"the account that was given it. {_LOGIN_ADVICE}"
            )
        is_unknown = type(error).__name__ in ("RepositoryNotFoundError", "BucketNotFoundError")
        # The client takes most 401s for a missing repo, even one for a token that has expired.
        is_refused = status == 403 or (status == 401 and self.api.token)
        if is_unknown and not is_refused:
            return self._not_found()
        if status == 401:
            return RemoteError(f"{said} It needs a valid token. {_LOGIN_ADVICE}")
        if status == 403:
            return RemoteError(f"{said} {_RIGHTS_ADVICE}")
        wait = _asked_wait(error.response.headers, str(error.server_message))
        if status == 429 or (wait and status in _TRANSIENT):
            return self._rate_limited(said, wait)
        if status in _TRANSIENT:
            return Unsettled(said)
        return RemoteError(said)

    def _not_found(self) -> NoSuchRepo:
        if isinstance(self._address, BucketAddress):
            missing = f"there is no bucket {self._address.bucket_id} on the Hub"
        else:
            missing = f"there is no repo {self._address.repo_id} on the Hub"
        if self.api.token:
            return NoSuchRepo(f"{missing}, or the token can't see it.")
        return NoSuchRepo(f"{missing}, or it is private. {_LOGIN_ADVICE}")

    def _quote(self, words: object) -> str:
        text = str(words)
        for token in self._tokens:
            text = text.replace(token, "<token>")
        return client_settings.without_secrets(text)


class _UploadFailed(RuntimeError):
    """An upload failed. Its `__cause__` is the client's error."""


def _marking_upload_errors(call: Callable[[], Result]) -> Result:
    """Wraps an upload's errors. Xet uploads from Rust, so it never raises the session's errors."""
    try:
        return call()
    except Exception as error:
        if isinstance(error, RuntimeError | OSError) or "xet" in type(error).__module__:
            raise _UploadFailed from error
        raise


def _headers(*, is_explicit: bool) -> dict[str, str]:
    """A request's headers. An explicit token is sent despite `HF_HUB_DISABLE_IMPLICIT_TOKEN`."""
    try:
        headers = build_hf_headers(token=is_explicit or None, library_name="warmpipe")
    except errors.LocalTokenNotFoundError:
        headers = build_hf_headers(token=False, library_name="warmpipe")
    token = headers.get("authorization", "")
    if not (token.isascii() and token.isprintable()):
        # The HTTP library would quote the whole header in its complaint.
        raise RemoteError(f"the Hub token has characters that no token has. {_LOGIN_ADVICE}")
    return headers


def _asked_wait(headers: Any, message: str) -> int:
    """The seconds that a refusal asks us to wait, or 0 if it names none."""
    quota = _SPENT_QUOTA.search(headers.get("RateLimit", ""))
    if quota:
        return int(quota[1])
    waits = [0]
    # The wait for the commit quota is only in the message, after the one for the request quota.
    for number, unit in _WAIT_IN_WORDS.findall(message):
        count = int(number) if number.isdecimal() else 1
        waits.append(count * _SECONDS[unit])
    retry_after = headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        waits.append(int(retry_after[:9]))
    return max(waits)
