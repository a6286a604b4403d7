"""A lease in a remote, so that nodes with no shared disk build a graph once.

It has the numbered turns of the store's locks. A turn is taken by creating its file, and nobody
breaks one: when it is over or its holder is silent, the waiters race for the next number.
"""

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from warmpipe.errors import CorruptArtifact, RemoteError
from warmpipe.keys.records import canonical, sha256
from warmpipe.remote import remote_paths
from warmpipe.remote.contract import Remote
from warmpipe.store.layout import DIGEST
from warmpipe.store.locks.lock import BEATS_PER_LEASE, Lease, lease_seconds
from warmpipe.system import daemons

is_lease = re.compile(rf"{remote_paths.LOCKS}/{DIGEST.pattern}/([0-9]{{1,18}})\.lease").fullmatch

_MAX_BYTES = 4096
_AT_ONCE = 0.001


class LeaseState(NamedTuple):
    turn: int
    lease: Lease | None
    status: Literal["held", "released", "silent"]


class Turn:
    """A turn that this process holds. It beats until it is ended."""

    def __init__(self, remote: Remote, path: str, lease: Lease) -> None:
        self._remote, self._path, self._lease = remote, path, lease
        self._last: Lease | None = None
        self._is_over = threading.Event()
        self.ended = daemons.start(self._beat)

    def release(self) -> None:
        """Tells the waiters that the work is done, or that it can't be."""
        self._end(replace(self._lease, released=True))

    def abandon(self) -> None:
        """Has one of the waiters take over, as from a holder that has died."""
        self._end(replace(self._lease, seconds=_AT_ONCE))

    def _end(self, last: Lease) -> None:
        self._last = self._last or last
        self._is_over.set()

    def _beat(self) -> None:
        count = 0
        while not self._is_over.wait(self._lease.seconds / BEATS_PER_LEASE):
            count += 1
            self._tell(replace(self._lease, beat=count))
        self._tell(self._last)

    def _tell(self, news: Lease | None) -> None:
        with suppress(RemoteError):
            self._remote.change({self._path: canonical(news)})


class RemoteLease:
    def __init__(self, remote: Remote, name: str, on_turn: Callable[[Turn], None]) -> None:
        self._remote, self._on_turn = remote, on_turn
        self._folder = f"{remote_paths.LOCKS}/{sha256(name.encode())}"
        self._seen: tuple[int, Lease | None] = (-1, None)
        self._seen_since = 0.0

    def observe(self) -> LeaseState:
        """Nodes' clocks disagree, so silence is timed on our own, from one call to a later one."""
        if not (turn := max(self._turns(), default=0)):
            return LeaseState(0, None, "released")
        asked = time.monotonic()
        lease = self._read(turn)
        if self._seen != (turn, lease):
            self._seen, self._seen_since = (turn, lease), time.monotonic()
        if lease and lease.released:
            return LeaseState(turn, lease, "released")
        is_silent = asked - self._seen_since > (lease.seconds if lease else lease_seconds())
        return LeaseState(turn, lease, "silent" if is_silent else "held")

    def was_released(self, turn: int) -> bool:
        """Whether an earlier turn's holder ended it, and did not die or give up."""
        return bool((lease := self._read(turn)) and lease.released)

    def claim(self, turn: int) -> bool | None:
        """Tries for a turn, and hands it to `on_turn`. `None` where the remote has no leases."""
        holder = f"process {os.getpid()} on {os.uname().nodename}"
        lease = Lease(holder, datetime.now(UTC), lease_seconds(), scope="")
        if not (created := self._remote.create(self._path(turn), canonical(lease))):
            return created
        turns = self._turns()
        if max(turns, default=turn) != turn:  # We were so slow that this turn is history.
            return False
        self._on_turn(Turn(self._remote, self._path(turn), lease))
        with suppress(RemoteError):  # A node need not have the right to delete.
            self._remote.change({self._path(old): None for old in turns if old < turn - 1})
        return True

    def _turns(self) -> list[int]:
        return [int(match[1]) for match in map(is_lease, self._remote.files(self._folder)) if match]

    def _read(self, turn: int) -> Lease | None:
        with suppress(CorruptArtifact, ValueError, RecursionError):
            data = self._remote.read(self._path(turn), _MAX_BYTES)
            return msgspec.json.decode(data or b"", type=Lease)
        return None

    def _path(self, turn: int) -> str:
        return f"{self._folder}/{turn}.lease"
