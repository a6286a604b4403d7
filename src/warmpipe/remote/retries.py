"""Limits how long a call to a remote may take, repeats it, and waits out rate limits."""

import logging
import math
import random
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from time import sleep

from warmpipe.errors import RemoteError, WarmpipeError
from warmpipe.remote.contract import Access, Remote
from warmpipe.system import daemons
from warmpipe.system.daemons import Result

# Big transfers get the time that they would take on a link this slow.
SLOWEST_BYTES_PER_SECOND = 64 << 10
MAX_ROUNDS = 100

_PAUSES_SECONDS = (0.2, 0.6, 1.8)
_RATE_LIMITS_IN_A_ROW = 14  # So many pauses add up to more than a quota's five minutes.
# A write gets this many timeouts, because a server is silent while it checks each file.
WRITE_PATIENCE = 4

_log = logging.getLogger("warmpipe")
_counting_down = threading.Lock()


class RemoteTimeout(RemoteError):
    """The remote did not answer in time."""

    def __init__(self, name: str, seconds: float) -> None:
        super().__init__(
            f"{name} did not answer within {seconds:.3g} s. "
            "If it is only slow, raise WARMPIPE_REMOTE_TIMEOUT."
        )


class QuotaSpent(RemoteError):
    """A rate limit lasts for longer than the caller can wait."""

    def __init__(self, message: str, seconds: int = 0) -> None:
        super().__init__(message)
        self.seconds = seconds
        """The wait that the server asked for, or 0 if it named none."""


class Waits:
    """The time that has gone into waiting out rate limits. Waits that overlap count once."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def add(self, seconds: float, announce: Callable[[float], None]) -> None:
        """Sleeps in steps. Before each step, `announce` gets the time that is left."""
        end, left = self.seconds + seconds, seconds
        while left > 0:
            announce(left)
            step = min(left, 60 if left > 300 else 10)
            sleep(step)
            left -= step
            self.seconds = max(self.seconds, end - left)


class Command:
    """The state that all remotes share which were opened with one `Access` object."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self.waits = Waits()


# By `id(access)`, as two commands may have equal settings. A row lasts while a remote is open.
_commands: weakref.WeakValueDictionary[int, Command] = weakref.WeakValueDictionary()


class Unsettled(RemoteError):
    """A temporary failure. A write may have succeeded anyway, so look before repeating it."""

    def pause(self, failures: int, call_waits: Waits) -> None:
        """Waits before another try, or gives up. Jitter keeps nodes from retrying together."""
        if failures > len(_PAUSES_SECONDS):
            raise RemoteError(f"{self} Try again later.") from None
        sleep(_PAUSES_SECONDS[failures - 1] * random.uniform(1, 1.5))


class RateLimited(Unsettled):
    """The server asks for a wait. `asked` is its length in seconds, or 0 if none was given.

    `Access.patience` bounds the sum of a command's waits. A patience that is no longer than the
    timeout bounds each call's waits instead, since a server keeps such a remote open for good.
    """

    def __init__(self, message: str, name: str, asked: int, command: Command) -> None:
        super().__init__(message)
        self._name, self._asked, self._command = name, asked, command

    def pause(self, failures: int, call_waits: Waits) -> None:
        access = self._command.access
        is_patient = access.patience > access.timeout
        if is_patient:
            waits, tries = self._command.waits, _RATE_LIMITS_IN_A_ROW
        else:
            waits, tries = call_waits, len(_PAUSES_SECONDS)
        allowed = access.patience - waits.seconds
        if allowed <= 0 or self._asked > allowed or failures > tries:
            when = f"in {self._asked} s" if self._asked else "later"
            raise QuotaSpent(f"{self} Try again {when}.", self._asked) from None
        doublings = 1 if self._asked else failures
        backoff = min(60, _PAUSES_SECONDS[0] * 2**doublings)
        seconds = min(allowed, self._asked + backoff * random.uniform(1, 1.5))

        def announce(left: float) -> None:
            level = logging.WARNING if left == seconds else logging.INFO
            _log.log(level, "rate limit of %s: resuming in %d s", self._name, math.ceil(left))

        # Many threads meet the same limit, so only one of them logs the countdown.
        if is_patient and seconds >= 1 and _counting_down.acquire(blocking=False):
            try:
                waits.add(seconds, announce)
            finally:
                _counting_down.release()
        else:
            waits.add(seconds, lambda left: None)


class Calls(ABC):
    """Makes calls to one server. A subclass turns its client's errors into `RemoteError`."""

    def __init__(self, name: str, access: Access) -> None:
        self._name, self._access = name, access
        self._command = _commands.setdefault(id(access), Command(access))

    def repeat(
        self,
        call: Callable[[], Result],
        size: int = 0,
        *,
        writes: bool = False,
        before: Callable[[], None] = lambda: None,
    ) -> Result:
        """Makes a call that is safe to make twice, and repeats it after a temporary failure."""
        failures, waits = 0, Waits()
        while True:
            before()
            try:
                return self.once(call, size, writes=writes)
            except Unsettled as error:
                failures += 1
                error.pause(failures, waits)

    def once(self, call: Callable[[], Result], size: int = 0, *, writes: bool = False) -> Result:
        """Makes a call, with enough time to transfer `size` bytes."""
        seconds = self._access.timeout
        if writes:
            seconds *= WRITE_PATIENCE
        try:
            return within(seconds + size / SLOWEST_BYTES_PER_SECOND, self._name, call)
        except WarmpipeError:
            raise
        except Exception as error:
            # Besides its own errors, a client raises whatever a malformed reply causes.
            problem = self._translate(error)
        # Raised out here, so that no traceback carries the client's error, which holds the token.
        raise problem

    def _rate_limited(self, message: str, asked: int = 0) -> RateLimited:
        return RateLimited(message, self._name, asked, self._command)

    @abstractmethod
    def _translate(self, error: Exception) -> RemoteError: ...


def within(seconds: float, name: str, call: Callable[[], Result]) -> Result:
    """Returns `call()`, or raises `RemoteTimeout` if that takes too long."""
    with suppress(TimeoutError):
        return start(call).result(seconds)
    raise RemoteTimeout(name, seconds)


def start(call: Callable[[], Result]) -> Future[Result]:
    """Starts a client's call in a thread. Whatever that raises becomes an `Exception`."""

    def contained() -> Result:
        try:
            return call()
        except Exception:
            raise
        except BaseException as error:  # Such as a panic in Rust. No signal reaches this thread.
            raise RuntimeError(f"{type(error).__name__}: {error}") from None

    return daemons.start(contained)


def until_settled(
    connect: Callable[[], Remote],
    attempt: Callable[[Remote], Result],
    done: Callable[[], int] = lambda: 0,
    *,
    first: Remote | None = None,
) -> Result:
    """Runs `attempt`, which reads a remote and then writes to it, until it clearly succeeds.

    After a lost race or an unclear reply, the remote is opened again. `done` counts progress.
    """
    remote = first or connect()
    failures, rounds, waits = 0, 0, Waits()
    while rounds < MAX_ROUNDS:
        commit, before = remote.commit, done()
        try:
            return attempt(remote)
        except Unsettled as error:
            failures += 1
            error.pause(failures, waits)
            if not isinstance(error, RateLimited):
                rounds += 1
        remote = connect()
        # If the remote has changed, somebody's write succeeded, and our turn will come.
        if (remote.commit, done()) != (commit, before):
            failures = 0
    raise Unsettled(f"{remote.name} changed under {MAX_ROUNDS} tries in a row. Try again.")
