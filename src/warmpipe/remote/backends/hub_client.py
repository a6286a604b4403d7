"""Hides the differences between versions of the Hub's client, which use requests or httpx."""

import importlib
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from huggingface_hub import HfApi, errors, get_session
from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

from warmpipe.system import forks

Result = TypeVar("Result")

HAS_BUCKETS = hasattr(HfApi, "batch_bucket_files")

_PACKAGES = (base.__module__.partition(".")[0] for base in errors.HfHubHTTPError.__mro__)
_HTTP = importlib.import_module(next(name for name in _PACKAGES if name != "huggingface_hub"))
_IS_REQUESTS = _HTTP.__name__ == "requests"
_CHUNK_BYTES = 1 << 16

TIMEOUTS: Any = _HTTP.Timeout if _IS_REQUESTS else _HTTP.TimeoutException
CONNECTION_ERRORS: Any = (
    (_HTTP.ConnectionError, _HTTP.exceptions.ChunkedEncodingError)
    if _IS_REQUESTS
    else _HTTP.TransportError
)

_BATCH = re.compile(r"/api/buckets/[^/]+/[^/]+/batch$")

_thread = threading.local()
_adding = forks.ChildSafeLock()


class BatchFailed(Exception):
    """The Hub took a batch for a bucket, and lists some of its changes as failed."""


@contextmanager
def streaming(url: str, headers: Mapping[str, str], timeout: float) -> Iterator[Iterator[bytes]]:
    """Opens a download and gives its chunks. An HTTP error raises the client's own exception."""
    session: Any = get_session()
    if _IS_REQUESTS:
        opened = session.get(url, headers=headers, timeout=timeout, stream=True)
    else:
        opened = session.stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True)
    with opened as response:
        hf_raise_for_status(response)
        yield response.iter_content(_CHUNK_BYTES) if _IS_REQUESTS else response.iter_bytes()


def reason(response: Any) -> str:
    return str(response.reason if _IS_REQUESTS else response.reason_phrase)


def with_strict_replies(call: Callable[[], Result]) -> Result:
    """Makes a call, and raises on a rate limit, or on a batch that failed in part.

    The client would sleep for too long on the first, and its older versions overlook the second.
    """
    session: Any = get_session()
    hooks = (session.hooks if _IS_REQUESTS else session.event_hooks)["response"]
    with _adding():  # It is never removed, as another thread may be going through the list.
        if _check_reply not in hooks:
            hooks.append(_check_reply)
    _thread.is_ours = True  # The session also serves the rest of the program.
    try:
        return call()
    finally:
        _thread.is_ours = False


def _check_reply(response: Any, **_: object) -> None:
    is_batch = response.status_code in (200, 422) and _BATCH.search(str(response.url))
    if getattr(_thread, "is_ours", False) and (is_batch or response.status_code == 429):
        if not _IS_REQUESTS:
            response.read()
        if is_batch and (failed := response.json().get("failed")):
            raise BatchFailed(f"{len(failed)} of a batch's files failed: {failed[0].get('error')}")
        hf_raise_for_status(response)
