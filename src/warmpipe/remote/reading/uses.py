"""Notes of which entries nodes have asked a remote for. A note's time is that of its file."""

import logging
import re
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from warmpipe.errors import RemoteError
from warmpipe.keys.encoding import sha256
from warmpipe.remote import remote_paths, threads
from warmpipe.remote.contract import Reader, Remote
from warmpipe.remote.reading import download
from warmpipe.store.tree import DIGEST
from warmpipe.system import daemons

_FILES_AT_MOST = 3
_MAX_LIST_BYTES = 16 << 20
_NOTE = re.compile(rf"{remote_paths.USED}/({DIGEST.pattern})(\.ids)?")

_log = logging.getLogger("warmpipe")


class Note(NamedTuple):
    names: list[str]
    """The ids of entries, and the digests of graphs."""
    time: float


def notes(ids: Collection[str], *, under_a_new_name: bool = False) -> dict[str, bytes]:
    """The files that note a use: an empty one for each of a few ids, or one list of many."""
    if len(ids) <= _FILES_AT_MOST and not under_a_new_name:
        return {f"{remote_paths.USED}/{entry_id}": b"" for entry_id in ids}
    today = [time.strftime("%Y-%m-%d", time.gmtime())] if under_a_new_name else []
    listed = "\n".join([*sorted(ids), *today]).encode()
    return {f"{remote_paths.USED}/{sha256(listed)}.ids": listed}


@contextmanager
def noting(remote: Remote, ids: Collection[str], wait: float) -> Iterator[None]:
    """Notes a use while the body runs. A failure is only logged, as most nodes may not write."""
    noted = daemons.start(lambda: remote.note_use(ids) if ids else None)
    yield
    try:
        noted.result(wait)
    except (RemoteError, TimeoutError):
        _log.info("%s did not note this use. Pin there what this node needs.", remote.name)


def read(remote: Reader) -> dict[str, Note]:
    """The remote's notes, by path."""
    listed = remote.files(remote_paths.USED)
    names = [match for path in listed if (match := _NOTE.fullmatch(path))]
    ids = {name[0]: [name[1]] for name in names if not name[2]}
    lists = [name[0] for name in names if name[2]]
    ids.update(zip(lists, threads.concurrently(partial(_ids_in, remote), lists), strict=True))
    return {path: Note(used, listed[path].modified or 0) for path, used in ids.items()}


def _ids_in(remote: Reader, path: str) -> list[str]:
    return DIGEST.findall(download.named_by_digest(remote, path, _MAX_LIST_BYTES).decode("latin-1"))
