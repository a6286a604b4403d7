"""Locks that save duplicate work. The store stays whole when they lie.

A lock is a folder of numbered turns. A turn is taken by locking `<n>.lock` and creating
`<n>.lease`; either one excludes where the other can't. Nobody breaks a lock: when a turn is
over, or its holder is dead or silent, the waiters race for the next number.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec.structs import replace

from warmpipe.errors import CorruptArtifact, StoreError, UsageError
from warmpipe.keys.explain import printable
from warmpipe.keys.records import canonical, sha256
from warmpipe.store import files, mounts
from warmpipe.store.layout import Layout
from warmpipe.store.modes import Modes
from warmpipe.store.watchdog import CacheHung, Watchdog
from warmpipe.system import file_locks, settings, signals

DEFAULT_TIMEOUT = 3600.0
DEFAULT_LEASE = 30.0
MAX_LEASE = 3600.0
BEATS_PER_LEASE = 6
TURN_FILE = re.compile(r"[0-9]{1,18}\.(lock|lease)")

_LONGEST_PAUSE = 0.25
_QUIET_SECONDS = 10
_REMINDER_SECONDS = 120

logger = logging.getLogger("warmpipe")


class LockTimeout(StoreError):
    """Somebody else held a lock until the deadline, or the wait was cancelled."""


class Lease(msgspec.Struct, frozen=True):
    holder: str
    since: Annotated[datetime, msgspec.Meta(tz=True)]
    seconds: Annotated[float, msgspec.Meta(gt=0, le=MAX_LEASE)]
    """The holder is given up on when it has been silent for this long."""
    scope: str
    """Who can see its kernel lock. Empty if it has none."""
    beat: int = 0
    released: bool = False


class _Sighting(NamedTuple):
    turn: int
    lease: Lease | None
    first_seen: float


_UNSEEN = _Sighting(-1, None, 0.0)


class _WatchedTurn:
    """Tries for a turn under a watchdog. A try that is given up on may still get it, later."""

    def __init__(self, watchdog: Watchdog, holders: dict[int, object]) -> None:
        self._watchdog = watchdog
        self._holders = holders
        self._turn = ExitStack()
        self._trying = threading.Lock()
        self._is_over = self._is_won = False

    def take(self, try_for: Callable[[ExitStack], bool]) -> bool:
        """While the folder hangs, it excludes only this process's other threads."""

        def attempt() -> bool:
            with self._trying:
                if not (self._is_over or self._is_won):
                    self._is_won = try_for(self._turn)
                return self._is_won

        try:
            if not self._watchdog.run(attempt):
                return False
        except CacheHung:
            return self._holders.setdefault(os.getpid(), self) is self
        self._holders[os.getpid()] = self
        return True

    def release(self) -> None:
        def close() -> None:
            with self._trying:
                self._turn.close()

        self._is_over = True
        if self._holders.get(os.getpid()) is self:
            self._holders.pop(os.getpid(), None)
        with suppress(CacheHung):
            self._watchdog.run(close, is_clean_up=True)


class Lock:
    """A named lock. Keep one for each name: it remembers how long a holder has been silent."""

    def __init__(self, layout: Layout, name: str, watchdog: Watchdog | None = None) -> None:
        self._layout = layout
        self._watchdog = watchdog
        self._holders: dict[int, object] = {}  # By process, so that a forked child has none.
        self._folder = layout.locks / sha256(name.encode(errors="surrogatepass"))
        self._seen = _UNSEEN

    @contextmanager
    def held(
        self, activity: str, timeout: float | None, cancelled: threading.Event | None = None
    ) -> Iterator[None]:
        """Goes on without the lock where it can't be made."""
        if timeout is None:
            timeout = settings.seconds("LOCK_TIMEOUT", DEFAULT_TIMEOUT)
        file_locks.library()  # Not in the watchdog, which would take a slow import for a hang.
        with ExitStack() as turn:
            try:
                self._wait(self._trier(turn), activity, timeout, cancelled or threading.Event())
            except OSError as error:
                signals.raise_interruption(error)
                logger.debug("going on without a lock in %s: %s", self._layout.root, error)
            yield

    def _trier(self, turn: ExitStack) -> Callable[[], bool]:
        """A function that tries once for the lock. Closing `turn` releases what it got."""
        if self._watchdog is None:
            return lambda: self._try(turn)
        watched = _WatchedTurn(self._watchdog, self._holders)
        turn.callback(watched.release)
        return lambda: watched.take(self._try)

    def _wait(
        self, take: Callable[[], bool], activity: str, timeout: float, cancelled: threading.Event
    ) -> None:
        start, pause, next_notice = time.monotonic(), 0.005, 0.0
        while not cancelled.is_set():
            if take():
                self._seen = _UNSEEN
                return
            waited = time.monotonic() - start
            lease = self._seen.lease
            if waited >= timeout:
                raise gave_up(timeout, lease, activity)
            if lease and not lease.released and waited >= next_notice:
                # A long wait looks like a hang, and only warnings are shown by default.
                level = logging.WARNING if next_notice else logging.INFO
                logger.log(level, "waiting: %s", who(lease, activity))
                next_notice = waited + (_REMINDER_SECONDS if next_notice else _QUIET_SECONDS)
            cancelled.wait(min(pause, timeout - waited))
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise LockTimeout("the wait for a lock was cancelled")

    def _try(self, turn: ExitStack) -> bool:
        number = self._latest()
        lease = self._read(number)
        # Hosts' clocks disagree and NFS caches mtimes, so silence is timed on our own clock.
        now, seen = time.monotonic(), self._seen
        if (seen.turn, seen.lease) != (number, lease):
            self._seen = seen = _Sighting(number, lease, now)
        silent = now - seen.first_seen > (lease.seconds if lease else lease_seconds())
        if lease is None:
            return self._claim(turn, number + 1 if silent else number)
        if not (lease.released or silent or self._is_dead(number, lease)):
            return False
        if not self._claim(turn, number + 1):
            return False
        if silent and not lease.released:
            logger.warning("taking over from %s, which has gone silent", printable(lease.holder))
        return True

    def _claim(self, turn: ExitStack, number: int) -> bool:
        seconds = lease_seconds()
        with ExitStack() as attempt:
            files.make_folder(self._layout.root, self._folder)
            locked = attempt.enter_context(self._kernel_lock(number))
            if locked is False:
                return False
            scope = mounts.lock_scope(self._folder) if locked else ""
            holder = f"process {os.getpid()} on {os.uname().nodename}"
            lease = Lease(holder, datetime.now(UTC), seconds, scope)
            path = self._path(number, "lease")
            if not self._layout.write(path, canonical(lease), durable=False):
                return False
            attempt.enter_context(self._beating(path, lease))
            if self._latest() != number:  # We were so slow that this turn is history.
                return False
            self._forget_turns_before(number - 1)
            turn.push(attempt.pop_all())
        return True

    def _is_dead(self, number: int, lease: Lease) -> bool:
        if not lease.scope or lease.scope != mounts.lock_scope(self._folder):
            return False
        with self._kernel_lock(number) as locked:
            return locked is True

    def _kernel_lock(self, number: int) -> AbstractContextManager[bool | None]:
        # Closing a file waits for FUSE's server. If that hung, a lock's open file would block
        # the start of every child process, and the exit.
        if mounts.mount_of(self._folder).is_fuse:
            return nullcontext()
        return file_locks.locked(self._path(number, "lock"), Modes.of(self._layout.root).file)

    @contextmanager
    def _beating(self, path: Path, lease: Lease) -> Iterator[None]:
        done = threading.Event()

        def tell(news: Lease) -> None:
            with suppress(OSError):
                self._layout.write(path, canonical(news), replace=True, durable=False)

        def beat() -> None:
            count = 0
            while not done.wait(lease.seconds / BEATS_PER_LEASE):
                count += 1
                tell(replace(lease, beat=count))

        heart = threading.Thread(target=beat, name="warmpipe-lease", daemon=True)
        with suppress(RuntimeError):  # No thread starts while the interpreter exits.
            heart.start()
        try:
            yield
        finally:
            done.set()
            if heart.is_alive():
                heart.join()
            tell(replace(lease, released=True))

    def _latest(self) -> int:
        self._layout.refresh(self._folder)
        return max((number for number, _ in self._turn_files()), default=0)

    def _forget_turns_before(self, first_kept: int) -> None:
        with suppress(OSError):
            for number, path in self._turn_files():
                if number < first_kept:
                    files.remove(path)

    def _turn_files(self) -> list[tuple[int, str]]:
        found = files.children(self._folder, TURN_FILE)
        return [(int(child.name.partition(".")[0]), child.path) for child in found]

    def _read(self, number: int) -> Lease | None:
        try:
            return msgspec.json.decode(files.read(self._path(number, "lease"), 4096), type=Lease)
        except (OSError, CorruptArtifact, ValueError, RecursionError):
            return None

    def _path(self, number: int, kind: str) -> Path:
        return self._folder / f"{number}.{kind}"


def lease_seconds() -> float:
    seconds = settings.seconds("LOCK_LEASE", DEFAULT_LEASE)
    if not 0 < seconds <= MAX_LEASE:
        raise UsageError(f"WARMPIPE_LOCK_LEASE must be above 0 and at most {MAX_LEASE:g} seconds.")
    return seconds


def gave_up(timeout: float, lease: Lease | None, activity: str) -> LockTimeout:
    return LockTimeout(
        f"gave up after {timeout:g} s: {who(lease, activity)}. "
        "Set WARMPIPE_LOCK_TIMEOUT to wait longer."
    )


def who(lease: Lease | None, activity: str) -> str:
    if lease is None or lease.released:
        return f"another process is {activity}"
    return f"{printable(lease.holder)} has been {activity} since {lease.since:%Y-%m-%d %H:%M:%S %Z}"
