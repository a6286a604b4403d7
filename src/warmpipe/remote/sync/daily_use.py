"""Tells the remotes which entries this node serves, about once a day, from a thread."""

import atexit
import logging
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from warmpipe.errors import StoreError
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.records import sha256
from warmpipe.remote import addresses, threads
from warmpipe.remote.addresses import Address
from warmpipe.remote.contract import Access
from warmpipe.store import Store, files
from warmpipe.store.contents import pins_and_uses

EVERY_SECONDS = 20 * 3600  # Under a day, so that a daily job records each of its runs.
LOOK_SECONDS = 3600

_GATHER_SECONDS = 1  # The graphs of one call then share a record.
_EXIT_SECONDS = 2
_MAX_SIBLINGS = 256

_log = logging.getLogger("warmpipe")


class DailyUse:
    """The entries that one attachment has served. The cache notes when each was last recorded."""

    def __init__(self, store: Store, remotes: Sequence[Address]) -> None:
        self._store, self._remotes = store, remotes
        self._served: dict[str, Manifest] = {}
        self._recorded: dict[str, float] = {}  # In case the cache can't be written to.
        self._timer: threading.Timer | None = None
        self.is_behind = False

    def __del__(self) -> None:
        if self._timer:
            self._timer.cancel()

    def note(self, manifest: Manifest) -> None:
        if self._remotes and manifest.id not in self._served:
            self._served[manifest.id], self.is_behind = manifest, True
            _in_use.add(self)
            self.look_again_in(_GATHER_SECONDS)

    def look_again_in(self, seconds: float) -> None:
        earlier, timer = self._timer, threading.Timer(seconds, _look, [weakref.ref(self)])
        self._timer, timer.name, timer.daemon = timer, "warmpipe-uses", True
        if earlier:
            earlier.cancel()
        with suppress(RuntimeError):  # No thread starts while the interpreter exits.
            timer.start()

    def record(self) -> None:
        """Sends the records that are due. A failure is only logged, as most nodes may not write."""
        served = [*self._served.values()]
        for address in self._remotes:
            marks = {sha256(f"{address} {m.id}".encode(errors="surrogatepass")): m for m in served}
            if due := [*filter(self._is_due, marks)]:
                self._send(address, {each for mark in due for each in self._ids(marks[mark])})
            for mark in due:
                self._recorded[mark] = time.time()
                with suppress(StoreError), self._store.layout.access("write to"):
                    pins_and_uses.touch(self._store.layout, mark)
        self.is_behind = len(served) < len(self._served)

    def _is_due(self, mark: str) -> bool:
        last = self._recorded.get(mark, 0)
        with suppress(OSError):
            if found := files.status(self._store.layout.used / mark):
                last = max(last, found.st_mtime)
        return abs(time.time() - last) >= EVERY_SECONDS

    def _ids(self, manifest: Manifest) -> set[str]:
        """The graph's ids under each revision here, as the remote may have it under another."""
        ids = {manifest.id}
        with suppress(StoreError):
            siblings = islice(self._store.scan(manifest.key.folder), _MAX_SIBLINGS)
            ids.update(each.id for each in siblings if each.blobs == manifest.blobs)
        return ids

    def _send(self, address: Address, ids: set[str]) -> None:
        from warmpipe.remote.backends.schemes import connector  # Most starts do not need it.

        try:
            timeout = addresses.timeout_seconds()
            connector(address, Access(timeout, timeout))().note_use(ids)
        except Exception as error:
            _log.info("%s did not record this node's use: %s", address, error)


def _look(reference: weakref.ref[DailyUse]) -> None:
    if use := reference():
        use.look_again_in(LOOK_SECONDS)
        threads.in_background(use.record)


_in_use: weakref.WeakSet[DailyUse] = weakref.WeakSet()


@atexit.register
def _record_at_exit() -> None:
    for use in [each for each in _in_use if each.is_behind]:
        with suppress(RuntimeError, TimeoutError):
            threads.in_background(use.record).exception(_EXIT_SECONDS)
