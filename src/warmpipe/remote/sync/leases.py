"""Keeps a lock's leases in a remote, so that nodes with no shared disk build a graph once."""

import re
from contextlib import suppress

from warmpipe.errors import RemoteError
from warmpipe.keys.records import sha256
from warmpipe.remote import remote_paths
from warmpipe.remote.contract import Remote
from warmpipe.store.layout import DIGEST
from warmpipe.store.locks.leases import MAX_LEASE_BYTES, Turns

is_lease = re.compile(rf"{remote_paths.LOCKS}/{DIGEST.pattern}/([0-9]{{1,18}})\.lease").fullmatch


class RemoteTurns(Turns):
    def __init__(self, remote: Remote, name: str) -> None:
        self._remote = remote
        self._folder = f"{remote_paths.LOCKS}/{sha256(name.encode())}"

    def _numbers(self) -> list[int]:
        return [int(match[1]) for match in map(is_lease, self._remote.files(self._folder)) if match]

    def _read(self, turn: int) -> bytes | None:
        return self._remote.read(self._path(turn), MAX_LEASE_BYTES)

    def _create(self, turn: int, data: bytes) -> bool | None:
        return self._remote.create(self._path(turn), data)

    def _rewrite(self, turn: int, data: bytes) -> None:
        with suppress(RemoteError):
            self._remote.change({self._path(turn): data})

    def _remove(self, turns: set[int]) -> None:
        with suppress(RemoteError):  # A node need not have the right to delete.
            self._remote.change(dict.fromkeys(map(self._path, turns)))

    def _path(self, turn: int) -> str:
        return f"{self._folder}/{turn}.lease"
