"""Gathers the records of a fleet's calls in its write-back remote.

Each process keeps one signed file there, with all that it has recorded. That needs no lock.
"""

import logging
import os
import time
from collections import Counter
from typing import Any, NamedTuple

from warmpipe.errors import CorruptArtifact, UntrustedArtifact
from warmpipe.remote import addresses, threads
from warmpipe.remote.backends.schemes import connector
from warmpipe.remote.contract import Access, Remote
from warmpipe.remote.retries import until_settled
from warmpipe.remote.sync.write_back import WriteBack
from warmpipe.remote.trust import signed_records
from warmpipe.remote.trust.signing import Trust
from warmpipe.store.contents.batches import Batches
from warmpipe.store.contents.recorded_calls import RECORDS, RecordedCall
from warmpipe.store.contents.tallies import FILE_NAME, MAX_BYTES, Counted, TallyFile
from warmpipe.system import forks

MAX_FILES = 256

_GATHERED, _OF_A_CACHE = "v1/gathered", f"v1/{RECORDS.folder}"

_pending = Batches(longest_pause=3600)  # A plan needs no fresh counts, and requests cost money.
_senders: dict[addresses.Address, "_Sender"] = {}
_log = logging.getLogger("warmpipe")


def record(write_back: WriteBack, call: Counted[RecordedCall], *, is_urgent: bool) -> None:
    """Counts a call. It is sent later, in the background."""
    if write_back.address not in _senders:
        _senders.setdefault(write_back.address, _Sender(write_back))
    _pending.add(_senders[write_back.address], call, is_urgent=is_urgent)


class Gathered(NamedTuple):
    records: list[RecordedCall]
    passed_over: Counter[str]
    """How many files were not used, by the reason. Each reason ends "the file ..."."""


def read(remote: Remote, trust: Trust) -> Gathered:
    """What nodes have sent to the remote, and what they recorded in it if it is their cache."""

    def admitted(path: str) -> bytes | UntrustedArtifact | None:
        try:
            data = remote.read(path, MAX_BYTES)
            if data is None:  # Its node has just replaced it.
                return None
            return signed_records.admit(os.path.basename(path), data, trust)
        except CorruptArtifact:
            return UntrustedArtifact("is damaged")
        except UntrustedArtifact as refusal:
            return refusal.with_traceback(None)

    paths = [*_paths(remote, _GATHERED), *_paths(remote, _OF_A_CACHE)]
    trusted, passed_over = dict[str, bytes](), Counter[str]()
    for path, found in zip(paths, threads.concurrently(admitted, paths), strict=True):
        if isinstance(found, UntrustedArtifact):
            passed_over[str(found)] += 1
        elif found:
            trusted[os.path.basename(path)] = found
    return Gathered(RECORDS.sum_of(trusted), passed_over)


class _Sender:
    def __init__(self, write_back: WriteBack) -> None:
        self._write_back = write_back
        self._is_wanted = True
        self.after_fork()
        forks.follow(self)

    def after_fork(self) -> None:
        self._total: list[RecordedCall] = []
        self._earlier: list[str] = []
        """The names of this process's files that the remote may still have."""

    def __call__(self, calls: Counter[Any]) -> None:
        if not self._is_wanted:
            return
        self._total = RECORDS.summed([*self._total, *RECORDS.rows_of(calls)])
        name = f"{int(time.time()):010x}{os.urandom(11).hex()}.json"  # Names sort by age.
        replaced, self._earlier = self._earlier, [*self._earlier, name]
        data = signed_records.encode(name, TallyFile(self._total, replaced), self._write_back.key)

        def send(remote: Remote) -> None:
            if not remote.takes_records:
                self._is_wanted = False
                _log.info("%s gets no records of calls: it is a Hub repo, or public", remote.name)
                return
            listed = {*_paths(remote, _GATHERED)} - {f"{_GATHERED}/{name}"}
            own = listed & {f"{_GATHERED}/{each}" for each in replaced}
            oldest = sorted(listed - own, reverse=True)[MAX_FILES - 1 :]
            remote.change({f"{_GATHERED}/{name}": data, **dict.fromkeys([*own, *oldest])})

        try:
            timeout = addresses.timeout_seconds()
            access = Access(timeout, timeout, push=True)
            until_settled(connector(self._write_back.address, access), send)
            self._earlier = [name]
        except Exception as error:
            self._write_back.warn("records of calls are not being written back", error)


def _paths(remote: Remote, folder: str) -> list[str]:
    return [path for path in remote.files(folder) if FILE_NAME.fullmatch(os.path.basename(path))]
