"""Pushes the graphs that this node builds to a remote. A failure there only logs a warning."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from warmpipe.errors import CompileError, RemoteError, UsageError
from warmpipe.keys.explain import printable
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Found, Manifest
from warmpipe.remote import addresses
from warmpipe.remote.backends.schemes import connector
from warmpipe.remote.client_settings import BadSetting
from warmpipe.remote.contract import Access
from warmpipe.remote.reading import shortlists
from warmpipe.remote.retries import within
from warmpipe.remote.sync.leases import RemoteTurns
from warmpipe.remote.sync.pushing import Push
from warmpipe.remote.sync.report import SyncTally
from warmpipe.remote.trust import signing_keys
from warmpipe.remote.trust.signing import Trust
from warmpipe.store.locks import leases
from warmpipe.store.locks.leases import Heartbeat
from warmpipe.system import background, chance, signals
from warmpipe.system.daemons import Result
from warmpipe.system.settings import PathLike

SPREAD_SECONDS = 60
"""Where there are no leases, a push waits for up to this long, in case another node's comes."""

_PUSH_PATIENCE_SECONDS = 600
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
# An older entry was there when this node looked, and did not serve. A push may have to replace it.
_RECENT = timedelta(hours=1)

_log = logging.getLogger("warmpipe")


class WriteBack:
    """The remote that a process writes back to, and its pushes that are under way."""

    def __init__(
        self,
        remote: PathLike,
        sign_key: PathLike | None,
        trust_unsigned: bool | None,
        trust_keys: addresses.Paths = None,
    ) -> None:
        self.address = addresses.parse_address(remote)
        self.key = signing_keys.read_own(sign_key)
        self._trust = Trust(trust_keys, trust_unsigned, self.key)
        if self.key is None and not self._trust.unsigned:
            raise UsageError(
                "write-back needs a signing key, or other nodes would refuse its graphs. Make one "
                "with `cachectl keygen`, and give it as sign_key= or WARMPIPE_SIGN_KEY."
            )
        self._timeout = addresses.timeout_seconds()
        self._lease_seconds = leases.lease_seconds()
        self._warned: set[str] = set()
        self._failure: Exception | None = None
        loss = f"a graph was not written back to {self.address} before the exit"
        self.work = background.Work(loss=loss)

    @contextmanager
    def building(self, cancelled: threading.Event) -> Iterator["SharedBuild"]:
        """Surrounds one build. If the build takes a lease, that lasts until its graph is pushed."""
        build = SharedBuild(self, cancelled)
        try:
            yield build
        except CompileError:
            if not cancelled.is_set():  # It would fail for the next holder too.
                build.end(Heartbeat.release)
            raise
        finally:
            build.end(Heartbeat.abandon)

    def send(self, entry: Found, then: Callable[[], object] = lambda: None) -> None:
        """Signs and pushes an entry in the background."""

        def push() -> None:
            try:
                self._push(entry)
            except Exception as error:
                self._failure = error
                if not isinstance(error, BadSetting):  # `attach` has named it.
                    self.warn("graphs are not being written back", error)
            finally:
                then()

        self.work.start(push)

    def finish(self) -> None:
        """Waits for the pushes, and raises if one failed. A build ahead of time ends with this."""
        background.wait([self.work], None)
        if self._failure:
            raise RemoteError(
                f"a graph was built, but not written back: {self._failure}\n"
                f"It is in the cache. Send it with `cachectl push {self.address}`."
            )

    def turns(self, key: Key) -> RemoteTurns:
        connect = connector(self.address, Access(self._timeout, self._timeout, push=True))
        return RemoteTurns(self.bounded(connect), f"write back {key.folder}")

    def bounded(self, call: Callable[..., Result], *args: object) -> Result:
        return within(self._timeout, str(self.address), lambda: call(*args))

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
        access = Access(self._timeout, patience, push=True)
        if not self.address.kind.has_leases:
            self.work.pause(_turn_in_a_crowd())
            if self._is_shortlisted(entry.manifest, access):
                _log.info("another build of %s is in %s", entry.manifest.id[:8], self.address)
                return
        connect = connector(self.address, access)
        tally = SyncTally(1)
        push = Push([entry.manifest], lambda _: entry.blobs, lambda _: [], self._trust, tally)
        report = tally.report(push.run(connect, dry_run=False), [], dry_run=False)
        did = "another build of %s is in %s" if report.different else "wrote %s back to %s"
        _log.info(did, entry.manifest.id[:8], self.address)

    def _is_shortlisted(self, ours: Manifest, access: Access) -> bool:
        """Whether another node has pushed this entry. It costs one request, of a large quota."""
        remote = connector(self.address, access._replace(only_reads=True))()
        for row in shortlists.read(remote, shortlists.of_class(ours.key.module.class_name)):
            theirs = row.manifest
            is_recent = abs(theirs.created - ours.created) < _RECENT
            if theirs.id == ours.id and is_recent and self._trust.accepts(theirs, row.signatures):
                return True
        return False


def _turn_in_a_crowd() -> float:
    """The seconds that a push waits. Nodes that start together have all built the same graph.

    Early turns are exponentially rare. So of any number of nodes up to about a thousand, one or
    two push first, and the others then find their entry.
    """
    return max(0, SPREAD_SECONDS - chance.expovariate(7 / SPREAD_SECONDS))


class SharedBuild:
    """Coordinates one graph's build with other nodes: waits for theirs, or pushes ours."""

    def __init__(self, write_back: WriteBack, cancelled: threading.Event) -> None:
        self._write_back, self._cancelled = write_back, cancelled
        self._turn: Heartbeat | None = None
        self._is_over = False

    def await_others(
        self, key: Key, look: Callable[[], Result | None], timeout: float | None
    ) -> Result | None:
        """Waits for another node's build, and returns what `look` finds. On `None`, build it here.

        Raises `LockTimeout` if another node is still at work after `timeout` seconds.
        """
        shared, started = self._write_back, time.monotonic()
        timeout = leases.wait_seconds(timeout)
        activity, awaited = f"building {printable(key.model.component)}", None
        if not (turns := self._trying(shared.turns, key)):
            return None
        for pause in shared.pauses():
            if not (state := self._trying(shared.bounded, turns.observe)):
                break
            if state.status != "held":
                if state.turn and (found := look()):
                    return found
                is_ours = self._trying(shared.bounded, turns.claim, state.turn + 1, self._hold)
                # If the build that we waited for gave us nothing, the next one won't either.
                if is_ours is not False or (awaited and state.status == "released"):
                    break
            elif awaited != state.turn:
                if awaited:  # The turn that we waited for ended between two of our looks.
                    if found := look():
                        return found
                    ended = self._trying(shared.bounded, turns.lease, awaited)
                    if ended and ended.released:
                        break
                awaited = state.turn
                _log.info("waiting: %s", leases.who(state.lease, activity))
            if time.monotonic() - started >= timeout:
                raise leases.gave_up(timeout, state.lease, activity)
            if self._cancelled.wait(pause):
                raise leases.LockTimeout("the wait for a lease was cancelled")
        return None

    def send(self, entry: Found) -> None:
        """Pushes the entry in the background, and then releases the lease."""
        turn, self._turn, self._is_over = self._turn, None, True
        self._write_back.send(entry, lambda: self._close(turn, Heartbeat.release))

    def end(self, how: Callable[[Heartbeat], None]) -> None:
        self._is_over = True
        turn, self._turn = self._turn, None
        self._close(turn, how)

    def _close(self, turn: Heartbeat | None, how: Callable[[Heartbeat], None]) -> None:
        if turn:
            self._write_back.work.follow(turn.ended)
            how(turn)

    def _hold(self, turn: Heartbeat) -> None:
        self._turn = turn
        if self._is_over:  # The claim timed out, and succeeded only after the build had ended.
            self.end(Heartbeat.abandon)

    def _trying(self, call: Callable[..., Result], *args: object) -> Result | None:
        try:
            return call(*args)
        except Exception as error:
            signals.raise_interruption(error)
            self._write_back.warn("building without a lease", error)
            return None
