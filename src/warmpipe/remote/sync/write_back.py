"""Shares what this node builds with a fleet that has no shared disk. No failure here is raised."""

import atexit
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

from warmpipe.errors import CompileError, UsageError
from warmpipe.keys.explain import printable
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Blobs, Found, Manifest
from warmpipe.remote import addresses
from warmpipe.remote.backends.retries import RemoteTimeout
from warmpipe.remote.backends.schemes import connector
from warmpipe.remote.contract import Access
from warmpipe.remote.sync.leases import RemoteLease, Turn
from warmpipe.remote.sync.pushing import Push
from warmpipe.remote.sync.report import SyncTally
from warmpipe.remote.trust import signing_keys
from warmpipe.store.locks.lock import DEFAULT_TIMEOUT, LockTimeout, gave_up, lease_seconds, who
from warmpipe.system import daemons, forks, settings, signals
from warmpipe.system.settings import PathLike

EXIT_SECONDS = 30

Result = TypeVar("Result")

_PUSH_PATIENCE_SECONDS = 600
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0

_log = logging.getLogger("warmpipe")


class WriteBack:
    def __init__(
        self, remote: PathLike, sign_key: PathLike | None, trust_unsigned: bool | None
    ) -> None:
        self.address = addresses.parse_address(remote)
        sign_key = settings.text("SIGN_KEY") if sign_key is None else sign_key
        unsigned = settings.flag("TRUST_UNSIGNED") if trust_unsigned is None else trust_unsigned
        if sign_key is None and not unsigned:
            raise UsageError(
                "write-back needs a signing key, or other nodes would refuse its graphs. Make one "
                "with `cachectl keygen`, and give it as sign_key= or WARMPIPE_SIGN_KEY."
            )
        self.key = None if sign_key is None else signing_keys.read_private(sign_key)
        self._timeout = addresses.timeout_seconds()
        self._lease_seconds = lease_seconds()
        self._warned: set[str] = set()
        self.after_fork()
        forks.follow(self)

    def after_fork(self) -> None:
        self._unfinished: set[futures.Future[None]] = set()

    @contextmanager
    def building(self, cancelled: threading.Event) -> Iterator["SharedBuild"]:
        """One build. A lease that it takes lasts until its graph is pushed."""
        build = SharedBuild(self, cancelled)
        try:
            yield build
        except CompileError:
            if not cancelled.is_set():  # It would fail for the next holder too.
                build.end(Turn.release)
            raise
        finally:
            build.end(Turn.abandon)

    def send(self, entry: Found, then: Callable[[], object] = lambda: None) -> None:
        """Signs and pushes an entry in the background."""

        def push() -> None:
            try:
                self._push(entry)
            except Exception as error:
                self.warn("graphs are not being written back", error)
            finally:
                then()

        try:
            self.follow(daemons.start(push))
        except RuntimeError:  # No thread starts while the interpreter exits.
            push()

    def follow(self, work: futures.Future[None]) -> None:
        self._unfinished.add(work)
        work.add_done_callback(self._unfinished.discard)
        _in_use.add(self)

    def wait(self, timeout: float | None) -> bool:
        """Waits for the pushes under way. False if `timeout` seconds came first."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while unfinished := [work for work in [*self._unfinished] if not work.done()]:
            left = None if deadline is None else max(0, deadline - time.monotonic())
            if futures.wait(unfinished, left).not_done:
                return False
        return True

    def lease(self, key: Key, on_turn: Callable[[Turn], None]) -> RemoteLease:
        access = Access(self._timeout, self._timeout, push=True)
        remote = self.bounded(connector(self.address, access))
        return RemoteLease(remote, f"write back {key.folder}", on_turn)

    def bounded(self, call: Callable[[], Result]) -> Result:
        try:
            return daemons.start(call).result(self._timeout)
        except TimeoutError:
            raise RemoteTimeout(str(self.address), self._timeout) from None

    def pauses(self) -> Iterator[float]:
        pause = _FIRST_PAUSE
        while True:
            yield pause
            pause = min(2 * pause, _LONGEST_PAUSE, self._lease_seconds / 4)

    def warn(self, effect: str, error: Exception) -> None:
        if effect not in self._warned:
            self._warned.add(effect)
            _log.warning("%s: %s", effect, error)

    def _push(self, entry: Found) -> None:
        patience = max(_PUSH_PATIENCE_SECONDS, self._timeout)
        connect = connector(self.address, Access(self._timeout, patience, push=True))
        push = Push(_InMemory(entry.blobs), [entry.manifest], self.key, SyncTally(1, None))
        _log.info(
            "wrote %s back to %s", entry.manifest.id[:8], push.run(connect, dry_run=False).name
        )


class SharedBuild:
    """One graph's way through the fleet: wait for whoever builds it, or build and push it."""

    def __init__(self, write_back: WriteBack, cancelled: threading.Event) -> None:
        self._write_back, self._cancelled = write_back, cancelled
        self._turn: Turn | None = None
        self._is_over = False

    def await_others(
        self, key: Key, look: Callable[[], Result | None], timeout: float | None
    ) -> Result | None:
        """What `look` finds once another node has built it. With `None`, the build is ours.

        Raises `LockTimeout` if another node is still at work after `timeout` seconds.
        """
        shared, started = self._write_back, time.monotonic()
        timeout = settings.seconds("LOCK_TIMEOUT", DEFAULT_TIMEOUT) if timeout is None else timeout
        activity, awaited = f"building {printable(key.model.component)}", None
        if not (lease := self._trying(lambda: shared.lease(key, self._hold))):
            return None
        for pause in shared.pauses():
            if not (state := self._trying(lambda: shared.bounded(lease.observe))):
                break
            if state.status != "held":
                if state.turn and (found := look()):
                    return found
                claim = partial(lease.claim, state.turn + 1)
                is_ours = self._trying(partial(shared.bounded, claim))
                # A finished build that left nothing for us: the next one would not either.
                if is_ours is not False or (awaited and state.status == "released"):
                    break
            elif awaited != state.turn:
                # We may have missed the end of the last turn.
                if awaited and (found := look()):
                    return found
                if awaited and self._trying(
                    partial(shared.bounded, partial(lease.was_released, awaited))
                ):
                    break
                awaited = state.turn
                _log.info("waiting: %s", who(state.lease, activity))
            if time.monotonic() - started >= timeout:
                raise gave_up(timeout, state.lease, activity)
            if self._cancelled.wait(pause):
                raise LockTimeout("the wait for a lease was cancelled")
        return None

    def send(self, entry: Found) -> None:
        turn, self._turn, self._is_over = self._turn, None, True
        self._write_back.send(entry, lambda: self._close(turn, Turn.release))

    def end(self, how: Callable[[Turn], None]) -> None:
        self._is_over = True
        turn, self._turn = self._turn, None
        self._close(turn, how)

    def _close(self, turn: Turn | None, how: Callable[[Turn], None]) -> None:
        if turn:
            self._write_back.follow(turn.ended)
            how(turn)

    def _hold(self, turn: Turn) -> None:
        self._turn = turn
        if self._is_over:  # The claim had been given up on.
            self.end(Turn.abandon)

    def _trying(self, call: Callable[[], Result]) -> Result | None:
        try:
            return call()
        except Exception as error:
            signals.raise_interruption(error)
            self._write_back.warn("building without a lease", error)
            return None


class _InMemory(NamedTuple):
    blobs: Blobs

    def read(self, manifest: Manifest) -> Blobs:
        return self.blobs

    def signatures(self, manifest: Manifest) -> list[bytes]:
        return []


_in_use: weakref.WeakSet[WriteBack] = weakref.WeakSet()


@atexit.register
def _finish_pushes() -> None:
    deadline = time.monotonic() + EXIT_SECONDS
    for write_back in list(_in_use):
        if not write_back.wait(max(0, deadline - time.monotonic())):
            _log.warning("a graph was not written back to %s before the exit", write_back.address)
