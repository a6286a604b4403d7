"""Hides the differences between versions of the Hub's client, which use requests or httpx."""

import importlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from huggingface_hub import HfApi, errors, get_session
from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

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

_thread = threading.local()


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


def raising_rate_limits(call: Callable[[], Result]) -> Result:
    """Makes a call, and raises on a rate limit. The client would otherwise sleep for too long."""
    session: Any = get_session()
    hooks = (session.hooks if _IS_REQUESTS else session.event_hooks)["response"]
    hooks.append(_raise_rate_limit)
    _thread.is_ours = True  # The session also serves the rest of the program.
    try:
        return call()
    finally:
        _thread.is_ours = False
        hooks.remove(_raise_rate_limit)


def _raise_rate_limit(response: Any, **_: object) -> None:
    if response.status_code == 429 and getattr(_thread, "is_ours", False):
        if not _IS_REQUESTS:
            response.read()
        hf_raise_for_status(response)
