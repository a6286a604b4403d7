"""Bounds and repeats calls to the Hub, and puts their failures into words."""

from collections.abc import Callable
from dataclasses import dataclass, field

from huggingface_hub import errors
from huggingface_hub.utils import httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from warmpipe.errors import RemoteError, WarmpipeError
from warmpipe.keys.explain import printable
from warmpipe.remote.addresses import HubAddress
from warmpipe.remote.backends.contract import RemoteTimeout, Unsettled
from warmpipe.system import daemons

LOGIN_ADVICE = "Run `hf auth login`, or set HF_TOKEN."

_TRANSIENT = (408, 429, 500, 502, 503, 504)
_CONFLICT = (409, 412)
# Big transfers get the time that they would take on a link this slow.
_SLOWEST_BYTES_PER_SECOND = 64 << 10
# The Hub is silent while it checks each file of a commit, and the client backs off by itself.
_WRITE_PATIENCE = 4


class NoSuchRepo(RemoteError):
    """The Hub gives one answer for a missing repo and for one that this token can't see."""


@dataclass
class HubCalls:
    address: HubAddress
    timeout: float
    token: str = field(default="", repr=False)

    def repeat(self, call: Callable[[], daemons.Result], size: int = 0) -> daemons.Result:
        """Makes a call that is safe to make twice, and repeats it after a passing failure."""
        failures = 0
        while True:
            try:
                return self._once(call, self.timeout, size)
            except Unsettled as error:
                failures += 1
                error.pause(failures)

    def write(self, call: Callable[[], daemons.Result], size: int = 0) -> daemons.Result:
        """Makes a call that may land although it fails: the caller must look before repeating."""
        return self._once(call, self.timeout * _WRITE_PATIENCE, size)

    def _once(
        self, call: Callable[[], daemons.Result], seconds: float, size: int
    ) -> daemons.Result:
        seconds += size / _SLOWEST_BYTES_PER_SECOND
        try:
            return daemons.start(call).result(seconds)
        except WarmpipeError:
            raise
        except TimeoutError:
            problem: RemoteError = RemoteTimeout(str(self.address), seconds)
        except Exception as error:
            # Besides its own errors, the client lets out whatever a malformed reply causes.
            problem = self._translate(error)
        # Raised out here, so that no traceback carries the client's error, which holds the token.
        raise problem

    def _translate(self, error: BaseException) -> RemoteError:
        if isinstance(error, RuntimeError) and error.__cause__:  # A failed LFS upload.
            error = error.__cause__
        if isinstance(error, errors.HfHubHTTPError):
            return self._refusal(error)
        if isinstance(error, httpx.TimeoutException):
            return RemoteTimeout(str(self.address), self.timeout)
        if isinstance(error, httpx.TransportError):
            return Unsettled(f"the connection to {self.address} failed ({self._quote(error)}).")
        return RemoteError(f"{self.address} failed: {type(error).__name__}: {self._quote(error)}")

    def _refusal(self, error: errors.HfHubHTTPError) -> RemoteError:
        status = error.response.status_code
        words = self._quote(error.server_message or error.response.reason_phrase)
        said = f"{self.address} answered {status} ({words})."
        if isinstance(error, errors.RevisionNotFoundError):
            return RemoteError(
                f"hf://{self.address.repo_id} has no revision {self.address.revision or 'main'}. "
                "Check the name after the @. A push needs a branch that exists."
            )
        if isinstance(error, errors.RepositoryNotFoundError) and status != 403:
            hidden = "the token can't see it." if self.token else f"it is private. {LOGIN_ADVICE}"
            return NoSuchRepo(
                f"there is no repo {self.address.repo_id} on the Hub, or {hidden} "
                f"For a folder of that name, write ./{self.address.repo_id}"
            )
        if status == 401:
            return RemoteError(f"{said} It needs a valid token. {LOGIN_ADVICE}")
        if status == 403:
            return RemoteError(f"{said} Check the token's rights: a push needs write access.")
        if status not in _TRANSIENT + _CONFLICT:
            return RemoteError(said)
        wait = _asked_wait(error.response)
        if wait > self.timeout:
            return RemoteError(f"{said} Try again in {wait} s, or raise WARMPIPE_REMOTE_TIMEOUT.")
        return Unsettled(said, wait)

    def _quote(self, words: object) -> str:
        text = str(words).replace(self.token, "<token>") if self.token else str(words)
        return printable(" ".join(text.split())[:300])


def _asked_wait(response: httpx.Response) -> int:
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds
    seconds = response.headers.get("Retry-After", "").strip()
    return int(seconds[:9]) if seconds.isdecimal() else 0
