"""Keeps a lock's leases in a remote, so that nodes with no shared disk build a graph once.

Each heartbeat is a new file. So it needs no right to overwrite, and one that arrives late can't
undo a later one.
"""

import itertools
import os
import re
from contextlib import suppress

import msgspec

from warmpipe.errors import RemoteError
from warmpipe.keys.encoding import canonical, sha256
from warmpipe.remote import remote_paths
from warmpipe.remote.contract import Remote
from warmpipe.remote.retries import within
from warmpipe.store.locks import leases
from warmpipe.store.tree import DIGEST

is_lease = re.compile(
    rf"{remote_paths.LOCKS}/{DIGEST.pattern}/(?P<turn>[0-9]{{1,18}})\.(?:lease|(?P<beat>[0-9]{{1,9}}))"
).fullmatch


class RemoteTurns(leases.Turns):
    def __init__(self, remote: Remote, name: str) -> None:
        self._remote = remote
        self._folder = f"{remote_paths.LOCKS}/{sha256(name.encode())}"
        # It stands for the host's name, which is not for a remote's readers to know.
        self._holder = f"node {os.urandom(8).hex()}"
        self._beats = itertools.count(1)
        self._beat_seconds = leases.lease_seconds() / leases.BEATS_PER_LEASE
        self._listed: dict[int, list[str]] = {}  # Each turn's files, oldest first.

    def _numbers(self) -> list[int]:
        matches = filter(None, map(is_lease, self._remote.files(self._folder)))
        listed: dict[int, list[str]] = {}
        for match in sorted(matches, key=lambda match: int(match["beat"] or 0)):
            listed.setdefault(int(match["turn"]), []).append(match[0])
        self._listed = listed
        return [*listed]

    def _read(self, turn: int) -> bytes | None:
        paths = self._listed.get(turn)
        return self._remote.read(paths[-1], leases.MAX_LEASE_BYTES) if paths else None

    def _create(self, turn: int, data: bytes) -> bool | None:
        path, data = f"{self._folder}/{turn}.lease", self._anonymous(data)
        if (created := self._remote.create(path, data)) is False:
            # The file is ours if a reply was lost, and the request was repeated.
            return self._remote.read(path, leases.MAX_LEASE_BYTES) == data
        return created

    def _rewrite(self, turn: int, data: bytes) -> None:
        path, data = f"{self._folder}/{turn}.{next(self._beats)}", self._anonymous(data)
        with suppress(RemoteError, RuntimeError):  # One that stalls must not hold up the next.
            within(self._beat_seconds, self._remote.name, lambda: self._remote.create(path, data))

    def _remove(self, turns: set[int]) -> None:
        with suppress(RemoteError):  # A node need not have the right to delete.
            self._remote.change({path: None for turn in turns for path in self._listed[turn]})

    def _anonymous(self, data: bytes) -> bytes:
        lease = msgspec.json.decode(data, type=leases.Lease)
        return canonical(msgspec.structs.replace(lease, holder=self._holder))
