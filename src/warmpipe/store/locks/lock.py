"""A named lock in a cache folder. It only saves duplicate work: the store is safe without it.

Besides its lease, the holder of turn `n` has a file lock on `<n>.lock`. That lets waiters see at
once that the holder has died. Where file locks don't work, they wait for the lease to expire.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from warmpipe.keys.encoding import sha256
from warmpipe.keys.explain import printable
from warmpipe.store import files, mounts
from warmpipe.store.locks import leases
from warmpipe.store.modes import Modes
from warmpipe.store.tree import Tree
from warmpipe.store.watchdog import CacheHung, Watchdog
from warmpipe.system import file_locks, signals

TURN_FILE = re.compile(r"[0-9]{1,18}\.(lock|lease)")

_LONGEST_PAUSE = 0.25
_QUIET_SECONDS = 10
_REMINDER_SECONDS = 120

logger = logging.getLogger("warmpipe")


class _WatchedTurn:
    """Takes and releases a lock under a watchdog. An attempt that hangs may still win, later."""

    def __init__(self, watchdog: Watchdog, holders: dict[int, object]) -> None:
        self._watchdog = watchdog
        self._holders = holders
        self._turn = ExitStack()
        self._trying = threading.Lock()
        self._is_over = self._is_won = False

    def take(self, try_for: Callable[[ExitStack], bool]) -> bool:
        """Tries once. While the folder hangs, the lock excludes only this process's threads."""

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


class Lock(leases.Turns):
    """A named lock. Reuse the object, because it remembers how long a holder has been silent."""

    def __init__(self, tree: Tree, name: str, watchdog: Watchdog | None = None) -> None:
        self._tree = tree
        self._watchdog = watchdog
        self._holders: dict[int, object] = {}  # By process id, so that a forked child has none.
        self._folder = tree.locks / sha256(name.encode(errors="surrogatepass"))

    @contextmanager
    def held(
        self, activity: str, timeout: float | None, cancelled: threading.Event | None = None
    ) -> Iterator[None]:
        """Waits for the lock and holds it. If its files can't be made, goes on without it."""
        timeout = leases.wait_seconds(timeout)
        file_locks.library()  # Imported here, or the watchdog might take a slow import for a hang.
        with ExitStack() as turn:
            take = partial(self._try, turn)
            if self._watchdog:
                watched = _WatchedTurn(self._watchdog, self._holders)
                turn.callback(watched.release)
                take = partial(watched.take, self._try)
            try:
                self._wait(take, activity, timeout, cancelled or threading.Event())
            except OSError as error:
                signals.raise_interruption(error)
                logger.debug("going on without a lock in %s: %s", self._tree.root, error)
            yield

    def _wait(
        self, take: Callable[[], bool], activity: str, timeout: float, cancelled: threading.Event
    ) -> None:
        start, pause, next_notice = time.monotonic(), 0.005, 0.0
        while not cancelled.is_set():
            if take():
                self._seen = leases.Turns._seen
                return
            waited = time.monotonic() - start
            _, lease, _ = self._seen
            if waited >= timeout:
                raise leases.gave_up(timeout, lease, activity)
            if lease and not lease.released and waited >= next_notice:
                # A long wait looks like a hang, and only warnings are shown by default.
                level = logging.WARNING if next_notice else logging.INFO
                logger.log(level, "waiting: %s", leases.who(lease, activity))
                next_notice = waited + (_REMINDER_SECONDS if next_notice else _QUIET_SECONDS)
            cancelled.wait(min(pause, timeout - waited))
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise leases.LockTimeout("the wait for a lock was cancelled")

    def _try(self, turn: ExitStack) -> bool:
        """Tries once for the lock. Closing `turn` releases it."""
        number, lease, status = self.observe()
        if lease is None:
            return self._take(turn, number + 1 if status == "silent" else number)
        if status == "held" and not self._is_dead(number, lease):
            return False
        if not self._take(turn, number + 1):
            return False
        if status == "silent":
            logger.warning("taking over from %s, which has gone silent", printable(lease.holder))
        return True

    def _take(self, turn: ExitStack, number: int) -> bool:
        with ExitStack() as attempt:
            files.make_folder(self._tree.root, self._folder)
            locked = attempt.enter_context(self._file_lock(number))
            if locked is False:
                return False
            scope = mounts.lock_scope(self._folder) if locked else ""
            if not self.claim(
                number, lambda heart: attempt.callback(heart.release_and_wait), scope
            ):
                return False
            turn.push(attempt.pop_all())
        return True

    def _is_dead(self, number: int, lease: leases.Lease) -> bool:
        if not lease.scope or lease.scope != mounts.lock_scope(self._folder):
            return False
        with self._file_lock(number) as locked:
            return locked is True

    def _file_lock(self, number: int) -> AbstractContextManager[bool | None]:
        # On FUSE, closing a file waits for the server. If that hung, an open lock file would block
        # the start of every child process, and the exit.
        if mounts.mount_of(self._folder).is_fuse:
            return nullcontext()
        return file_locks.locked(self._path(number, "lock"), Modes.of(self._tree.root).file)

    def _numbers(self) -> list[int]:
        self._tree.refresh(self._folder)
        return [
            int(each.name.partition(".")[0]) for each in files.children(self._folder, TURN_FILE)
        ]

    def _read(self, turn: int) -> bytes | None:
        with suppress(OSError):
            return files.read(self._path(turn), leases.MAX_LEASE_BYTES)
        return None

    def _create(self, turn: int, data: bytes) -> bool:
        return self._tree.write(self._path(turn), data, durable=False)

    def _rewrite(self, turn: int, data: bytes) -> None:
        with suppress(OSError):
            self._tree.write(self._path(turn), data, replace=True, durable=False)

    def _remove(self, turns: set[int]) -> None:
        with suppress(OSError):
            for turn in turns:
                files.remove(self._path(turn))
                files.remove(self._path(turn, "lock"))

    def _path(self, number: int, kind: str = "lease") -> Path:
        return self._folder / f"{number}.{kind}"
