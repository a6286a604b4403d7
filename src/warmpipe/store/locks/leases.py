"""The lease protocol, which the locks of a cache folder and of a remote both follow.

A lock is a folder of numbered turns. A process takes turn `n` by creating `<n>.lease`, and rewrites
that file while it works. Nobody ever breaks a lease: when the holder releases it or stops
rewriting it, the waiters race to create the next number.
"""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from warmpipe.errors import CorruptArtifact, StoreError, UsageError
from warmpipe.keys.encoding import canonical
from warmpipe.keys.explain import printable
from warmpipe.system import settings

DEFAULT_TIMEOUT = 3600.0
DEFAULT_LEASE = 30.0
MAX_LEASE = 3600.0
MAX_LEASE_BYTES = 4096
BEATS_PER_LEASE = 6


class LockTimeout(StoreError):
    """Somebody else held a lock until the deadline, or the wait was cancelled."""


class Lease(msgspec.Struct, frozen=True):
    holder: str
    since: Annotated[datetime, msgspec.Meta(tz=True)]
    seconds: Annotated[float, msgspec.Meta(gt=0, le=MAX_LEASE)]
    """Waiters may take over once the file has not changed for this long."""
    scope: str
    """Which processes can see the holder's file lock. It is empty if the holder has none."""
    beat: int = 0
    released: bool = False


class LeaseState(NamedTuple):
    """The current turn. `lease` is `None` if its file is missing or damaged."""

    turn: int
    lease: Lease | None
    status: Literal["held", "released", "silent"]


class Heartbeat:
    """Rewrites a lease from a thread, until the lease is released or abandoned."""

    def __init__(self, lease: Lease, write: Callable[[bytes], None]) -> None:
        self._lease, self._write = lease, write
        self._last: Lease | None = None
        self._is_over = threading.Event()
        self.ended: Future[None] = Future()
        self._thread = threading.Thread(target=self._beat, name="warmpipe-lease", daemon=True)
        with suppress(RuntimeError):  # No thread starts while the interpreter exits.
            self._thread.start()

    def release(self) -> None:
        """Tells the waiters that the work is done, or that it can't be done."""
        self._end(replace(self._lease, released=True))

    def abandon(self) -> None:
        """Makes the lease expire at once, so that one of the waiters takes over the work."""
        self._end(replace(self._lease, seconds=0.001))

    def release_and_wait(self) -> None:
        self.release()
        if self._thread.is_alive():
            self._thread.join()
        elif not self.ended.done():
            self._beat()

    def _end(self, last: Lease) -> None:
        self._last = self._last or last
        self._is_over.set()

    def _beat(self) -> None:
        count = 0
        try:
            while not self._is_over.wait(self._lease.seconds / BEATS_PER_LEASE):
                count += 1
                self._write(canonical(replace(self._lease, beat=count)))
            self._write(canonical(self._last))
        finally:
            self.ended.set_result(None)


class Turns(ABC):
    """The turns of one lock. A subclass says how their files are stored."""

    _seen: tuple[int, Lease | None, float] = (-1, None, 0.0)
    """The turn and lease that `observe` last found, and when it first found them."""

    def observe(self) -> LeaseState:
        """Reads the current turn. Clocks disagree, so silence is timed between our own calls."""
        if not (numbers := self._numbers()):
            return LeaseState(0, None, "released")
        turn, asked = max(numbers), time.monotonic()
        lease, seen = self.lease(turn), self._seen
        if seen[:2] != (turn, lease):
            self._seen = seen = (turn, lease, time.monotonic())
        if lease and lease.released:
            return LeaseState(turn, lease, "released")
        is_silent = asked - seen[2] > (lease.seconds if lease else lease_seconds())
        return LeaseState(turn, lease, "silent" if is_silent else "held")

    def lease(self, turn: int) -> Lease | None:
        with suppress(CorruptArtifact, ValueError, RecursionError):
            return msgspec.json.decode(self._read(turn) or b"", type=Lease)
        return None

    def claim(
        self, turn: int, on_win: Callable[[Heartbeat], object], scope: str = ""
    ) -> bool | None:
        """Tries to take a turn. Returns `None` if the storage can't create files exclusively."""
        holder = f"process {os.getpid()} on {os.uname().nodename}"
        lease = Lease(holder, datetime.now(UTC), lease_seconds(), scope)
        if not (created := self._create(turn, canonical(lease))):
            return created
        numbers = self._numbers()
        if max(numbers, default=turn) != turn:  # We were so slow that a later turn has begun.
            return False
        on_win(Heartbeat(lease, partial(self._rewrite, turn)))
        self._remove({old for old in numbers if old < turn - 1})
        return True

    @abstractmethod
    def _numbers(self) -> list[int]: ...

    @abstractmethod
    def _read(self, turn: int) -> bytes | None: ...

    @abstractmethod
    def _create(self, turn: int, data: bytes) -> bool | None: ...

    @abstractmethod
    def _rewrite(self, turn: int, data: bytes) -> None:
        """Replaces a lease's file, and ignores a failure."""

    @abstractmethod
    def _remove(self, turns: set[int]) -> None:
        """Removes the files of these turns, and ignores a failure."""


def lease_seconds() -> float:
    seconds = settings.seconds("LOCK_LEASE", DEFAULT_LEASE)
    if not 0 < seconds <= MAX_LEASE:
        raise UsageError(f"WARMPIPE_LOCK_LEASE must be above 0 and at most {MAX_LEASE:g} seconds.")
    return seconds


def wait_seconds(timeout: float | None) -> float:
    return settings.seconds("LOCK_TIMEOUT", DEFAULT_TIMEOUT) if timeout is None else timeout


def gave_up(timeout: float, lease: Lease | None, activity: str) -> LockTimeout:
    return LockTimeout(
        f"gave up after {timeout:g} s: {who(lease, activity)}. "
        "Set WARMPIPE_LOCK_TIMEOUT to wait longer."
    )


def who(lease: Lease | None, activity: str) -> str:
    if lease is None or lease.released:
        return f"another process is {activity}"
    return f"{printable(lease.holder)} has been {activity} since {lease.since:%Y-%m-%d %H:%M:%S %Z}"
