"""Gathers the records of a fleet's calls in its write-back remote.

Each process keeps one signed file there, with all that it has recorded. That needs no lock.
"""

import logging
import os
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from warmpipe.errors import CorruptArtifact, RemoteError, UntrustedArtifact
from warmpipe.remote import addresses, threads
from warmpipe.remote.backends.schemes import connector
from warmpipe.remote.contract import Access, Listed, Remote
from warmpipe.remote.retries import QuotaSpent, RemoteTimeout
from warmpipe.remote.sync.write_back import WriteBack
from warmpipe.remote.trust import signed_records
from warmpipe.remote.trust.signing import Trust
from warmpipe.store.contents.recorded_calls import RECORDS, RecordedCall
from warmpipe.store.contents.tallies import FILE_NAME, MAX_BYTES, PACE, TallyFile
from warmpipe.store.log import Log, log_for

MAX_FILES = 256

_GATHERED, _OF_A_CACHE = "v1/gathered", f"v1/{RECORDS.folder}"
_EXIT_SECONDS = 10

_log = logging.getLogger("warmpipe")


def log_of_calls(write_back: WriteBack) -> Log:
    """The log that sends this process's calls. Its pauses grow, as a plan needs no fresh counts."""

    def make() -> Log:
        pace = write_back.address.kind.pace(PACE.first)
        return Log(partial(_send, write_back, []), pace, _EXIT_SECONDS, writes_totals=True)

    return log_for((write_back.address, os.getpid()), make)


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

    paths = [*_files(remote, _GATHERED), *_files(remote, _OF_A_CACHE)]
    trusted, passed_over = dict[str, bytes](), Counter[str]()
    for path, found in zip(paths, threads.concurrently(admitted, paths), strict=True):
        if isinstance(found, UntrustedArtifact):
            passed_over[str(found)] += 1
        elif found:
            trusted[os.path.basename(path)] = found
    return Gathered(RECORDS.sum_of(trusted), passed_over)


def _send(write_back: WriteBack, names: list[str], calls: Counter[Any]) -> bool:
    """Writes this process's file. `names` are those that it has had, the current one last."""
    rows = RECORDS.rows_of(calls)

    def write(remote: Remote) -> None:
        data = signed_records.encode(names[-1], TallyFile(rows, names[:-1]), write_back.key)
        remote.change({f"{_GATHERED}/{names[-1]}": data})

    try:
        timeout = addresses.timeout_seconds()
        remote = connector(write_back.address, Access(timeout, timeout, push=True))()
        if not remote.takes_records:
            _log.info("%s gets no records of calls: it is public", remote.name)
            return True
        if not names:
            names.append(_first_name(remote))
        try:
            write(remote)
        except (RemoteTimeout, QuotaSpent):
            raise
        except RemoteError:  # It may have the right to create files, but not to overwrite them.
            if len(_files(remote, _GATHERED)) >= MAX_FILES:
                raise
            names.append(_new_name())
            write(remote)
    except Exception as error:
        write_back.warn("records of calls are not being written back", error)
        return False
    return True


def _first_name(remote: Remote) -> str:
    """In a full folder, a process takes over the oldest file. That needs no right to delete."""
    files = _files(remote, _GATHERED)
    if len(files) < MAX_FILES:
        return _new_name()
    oldest_first = sorted(files, key=lambda path: (files[path].modified or 0, path))
    with suppress(RemoteError):  # Processes that start together may have passed the limit.
        remote.change(dict.fromkeys(oldest_first[:-MAX_FILES]))
    return os.path.basename(oldest_first[-MAX_FILES])


def _new_name() -> str:
    return f"{int(time.time()):010x}{os.urandom(11).hex()}.json"


def _files(remote: Remote, folder: str) -> dict[str, Listed]:
    listed = remote.files(folder).items()
    return {path: file for path, file in listed if FILE_NAME.fullmatch(os.path.basename(path))}
