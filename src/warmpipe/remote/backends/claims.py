"""Keeps pushes, pins and removals apart in an object store, which has no locks or commits.

A writer creates a file that names its kind of work, and then lists the others' files. If one of
another kind is there, it steps back and waits. Each writes before it looks, so of two that start
together, at least one sees the other. cache_schema/THREATS.md has the rules.
"""

import logging
import math
import os
import random
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic, sleep

from warmpipe.errors import RemoteError
from warmpipe.remote import remote_paths
from warmpipe.remote.contract import Listed, Remote
from warmpipe.remote.reading.double_check import listed_twice
from warmpipe.remote.retries import QuotaSpent, RemoteTimeout, Unsettled

# Others respect a claim for this long. Its holder starts no write in the second half of that time,
# so a write that is under way has the rest to arrive.
LIFE_SECONDS = 300.0

is_claim = re.compile(
    rf"(?P<name>{remote_paths.LOCKS}/(?:claims|hints)/(?P<kind>[a-z0-9-]{{1,40}})\.[0-9a-f]{{32}})"
    r"\.(?:[0-9]{1,9}|done)"
).fullmatch

_RENEWALS_PER_LIFE = 10
_LONGEST_PAUSE = 5.0

_log = logging.getLogger("warmpipe")


class Claim:
    """One writer's claim. It only creates files, so it needs no right to overwrite or delete."""

    def __init__(self, remote: Remote, kind: str, among: str) -> None:
        self._remote, self._kind = remote, kind
        self._folder = f"{remote_paths.LOCKS}/{among}"
        self._name = f"{self._folder}/{kind}.{os.urandom(16).hex()}"
        self._paths: list[str] = []
        self._until = math.inf
        self._unfinished: set[object] = set()
        self._is_over = threading.Event()

    def check(self) -> None:
        """Raises `Unsettled` if others may no longer respect the claim."""
        if self._is_over.is_set() or monotonic() >= self._until:
            raise Unsettled(f"this process stalled for too long to go on with {self._remote.name}.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Surrounds a write. One that gets no answer may yet arrive, so the claim then stays."""
        self._unfinished.add(write := object())
        try:
            yield
        except RemoteError as error:
            if not isinstance(error, RemoteTimeout):
                self._unfinished.remove(write)
            raise
        self._unfinished.remove(write)

    def take(self) -> Callable[[], list[str]] | None:
        """Returns `None` if the claim holds. Otherwise it returns a way to list the rivals."""
        self._renew()
        files, asked = listed_twice(self._remote, self._folder), monotonic()
        if not (own := files.get(self._paths[0])):
            raise Unsettled(f"{self._remote.name} did not list a file that it had just taken.")
        now = own.modified or 0  # By the store's clock, so the machines' clocks need not agree.
        if self._rivals(files, now):
            return lambda: self._rivals(self._remote.files(self._folder), now + monotonic() - asked)
        with suppress(RuntimeError):  # No thread starts while the interpreter exits.
            threading.Thread(target=self._keep, name="warmpipe-claim", daemon=True).start()
        return None

    def end(self) -> None:
        self._is_over.set()
        if not self._unfinished:
            try:
                self._remote.change(dict.fromkeys(self._paths))
            except (RemoteTimeout, QuotaSpent):
                pass  # It expires.
            except RemoteError:
                with suppress(RemoteError):
                    self._remote.change({f"{self._name}.done": b""})

    def _renew(self) -> None:
        started, path = monotonic(), f"{self._name}.{len(self._paths)}"
        if self._remote.create(path, b"") is None:
            self._remote.change({path: b""})
        self._paths.append(path)
        self.check()
        self._until = started + LIFE_SECONDS / 2

    def _keep(self) -> None:
        while not self._is_over.wait(LIFE_SECONDS / _RENEWALS_PER_LIFE):
            with suppress(RemoteError):
                self._renew()
            if self._is_over.is_set():  # This renewal crossed the end.
                self.end()

    def _rivals(self, files: dict[str, Listed], now: float) -> list[str]:
        return [
            match["kind"]
            for path, file in files.items()
            if (match := is_claim(path))
            and match["kind"] != self._kind
            and f"{match['name']}.done" not in files
            and now - (file.modified or now) < LIFE_SECONDS
        ]


@contextmanager
def held(remote: Remote, kind: str, among: str, patience: float) -> Iterator[Claim]:
    """Waits until no other kind of work is under way, and keeps it out."""
    started, pause, has_warned = monotonic(), 0.1, False
    while True:
        claim = Claim(remote, kind, among)
        try:
            if (rivals := claim.take()) is None:
                yield claim
                claim.check()  # What was read under it counts only if it held to the end.
                return
        finally:
            claim.end()
        while True:
            sleep(pause * random.uniform(0.5, 1.5))
            pause = min(2 * pause, _LONGEST_PAUSE)
            others = ", ".join(sorted({*rivals()}))
            busy = f"{remote.name} is busy with other work ({others or 'just ended'})"
            if monotonic() - started > patience:
                raise RemoteError(f"{busy}. Try again later.")
            if not others:
                break
            if pause == _LONGEST_PAUSE and not has_warned:
                has_warned = True
                _log.warning("%s. If that was killed, the wait ends in %d s.", busy, LIFE_SECONDS)
