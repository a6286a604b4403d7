"""Hides the differences between versions of the Hub's client, which use requests or httpx."""

import importlib
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from huggingface_hub import HfApi, constants, errors, get_session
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

# Whether the client draws progress bars, by group. `_global` is for all that have no row.
_BAR_STATES: dict[str, object] = getattr(
    importlib.import_module("huggingface_hub.utils.tqdm"), "progress_bar_states", {}
)

_thread = threading.local()
_adding = forks.ChildSafeLock()


class BatchFailed(Exception):
    """The Hub took a batch for a bucket, and lists some of its changes as failed."""


class _BarsForOtherThreads:
    """A value for the client's one switch of progress bars. It is false only inside our calls.

    Turning the switch off and on again would hide the program's own bars, and undo its settings.
    """

    def __bool__(self) -> bool:
        return not _is_our_call()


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


def as_our_call(call: Callable[[], Result]) -> Result:
    """Makes a call with no progress bar. Raises on a rate limit, or a batch that failed in part.

    The client would sleep for too long on the first, and its older versions overlook the second.
    """
    session: Any = get_session()
    hooks = (session.hooks if _IS_REQUESTS else session.event_hooks)["response"]
    with _adding():  # It is never removed, as another thread may be going through the list.
        if _check_reply not in hooks:
            hooks.append(_check_reply)
    # If the variable is set, to either value, it has the last word.
    if constants.HF_HUB_DISABLE_PROGRESS_BARS is None and _BAR_STATES.get("_global", True) is True:
        _BAR_STATES["_global"] = _BarsForOtherThreads()
    _thread.is_ours = True  # The client also serves the rest of the program.
    try:
        return call()
    finally:
        _thread.is_ours = False


def _is_our_call() -> bool:
    return getattr(_thread, "is_ours", False)


def _check_reply(response: Any, **_: object) -> None:
    is_batch = response.status_code in (200, 422) and _BATCH.search(str(response.url))
    if not _is_our_call() or not (is_batch or response.status_code == 429):
        return
    if not _IS_REQUESTS:
        response.read()
    if is_batch:
        failed = response.json().get("failed")
        if failed:
            raise BatchFailed(f"{len(failed)} of a batch's files failed: {failed[0].get('error')}")
    hf_raise_for_status(response)
