"""Bounds and repeats calls to a server, and waits out its rate limits."""

import logging
import math
import random
import threading
from collections.abc import Callable
from time import sleep

from warmpipe.errors import RemoteError, WarmpipeError
from warmpipe.remote.contract import Access
from warmpipe.system import daemons

# Big transfers get the time that they would take on a link this slow.
SLOWEST_BYTES_PER_SECOND = 64 << 10

_PAUSES_SECONDS = (0.2, 0.6, 1.8)
_RATE_LIMITS_IN_A_ROW = 14  # With no wait named, these pauses outlast a window of five minutes.
# A server is silent while it checks each file of a write.
_WRITE_PATIENCE = 4

_log = logging.getLogger("warmpipe")
_counting_down = threading.Lock()


class RemoteTimeout(RemoteError):
    """The remote did not answer in time."""

    def __init__(self, name: str, seconds: float) -> None:
        super().__init__(
            f"{name} did not answer within {seconds:.3g} s. "
            "If it is only slow, raise WARMPIPE_REMOTE_TIMEOUT."
        )


class Unsettled(RemoteError):
    """A failure that may pass. A write may have landed all the same: look before repeating it."""

    def pause(self, failures: int) -> None:
        """Waits before another try, or gives up. Jitter parts nodes that failed together."""
        if failures > len(_PAUSES_SECONDS):
            raise RemoteError(f"{self} Try again later.") from None
        sleep(_PAUSES_SECONDS[failures - 1] * random.uniform(1, 1.5))


class RateLimited(Unsettled):
    """The server asks for a wait, of `asked` seconds if it says how long."""

    def __init__(self, message: str, name: str, asked: int, access: Access) -> None:
        super().__init__(message)
        self._name, self._asked, self._access = name, asked, access

    def pause(self, failures: int) -> None:
        is_patient = self._access.patience > self._access.timeout
        tries = _RATE_LIMITS_IN_A_ROW if is_patient else len(_PAUSES_SECONDS)
        if self._asked > self._access.patience or failures > tries:
            when = f"in {self._asked} s" if self._asked else "later"
            raise RemoteError(f"{self} Try again {when}.") from None
        backoff = min(60, _PAUSES_SECONDS[0] * 2 ** (1 if self._asked else failures))
        left = self._asked + backoff * random.uniform(1, 1.5)
        # Many threads meet one limit, and one of them tells of it.
        if not (is_patient and left >= 1 and _counting_down.acquire(blocking=False)):
            sleep(left)
            return
        try:
            level = logging.WARNING
            while left > 0:
                _log.log(level, "rate limit of %s: resuming in %d s", self._name, math.ceil(left))
                sleep(step := min(left, 60 if left > 300 else 10))
                left, level = left - step, logging.INFO
        finally:
            _counting_down.release()


class Calls:
    """Calls to one server. `translate` puts its client's errors into words."""

    def __init__(
        self, name: str, timeout: float, translate: Callable[[Exception], RemoteError]
    ) -> None:
        self._name, self._timeout, self._translate = name, timeout, translate

    def repeat(
        self, call: Callable[[], daemons.Result], size: int = 0, *, writes: bool = False
    ) -> daemons.Result:
        """Makes a call that is safe to make twice, and repeats it after a passing failure."""
        failures = 0
        while True:
            try:
                return self.once(call, size, writes=writes)
            except Unsettled as error:
                failures += 1
                error.pause(failures)

    def once(
        self, call: Callable[[], daemons.Result], size: int = 0, *, writes: bool = False
    ) -> daemons.Result:
        seconds = self._timeout * (_WRITE_PATIENCE if writes else 1)
        seconds += size / SLOWEST_BYTES_PER_SECOND
        try:
            return daemons.start(call).result(seconds)
        except WarmpipeError:
            raise
        except TimeoutError:
            problem: RemoteError = RemoteTimeout(self._name, seconds)
        except Exception as error:
            # Besides its own errors, a client lets out whatever a malformed reply causes.
            problem = self._translate(error)
        # Raised out here, so that no traceback carries the client's error, which holds the token.
        raise problem
