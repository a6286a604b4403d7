"""Clients of one object store in memory, in simulated time, with seeded faults.

The product's own commands run over the back ends' contract. Each client is a thread, and only one
runs at a time, so a seed gives one schedule. A request may be dropped, repeated or stalled, its
reply may be lost or cut, and its client may be killed. Two things never happen: a client is not
misled about one file twice in a row, and no request is under way for over two minutes.
"""

import hashlib
import heapq
import itertools
import random
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import SimpleNamespace

from support.logs import end_logs
from warmpipe.errors import CorruptArtifact, RemoteError, WarmpipeError
from warmpipe.lookup import lookup
from warmpipe.remote import kinds, retries
from warmpipe.remote.backends import claims, schemes
from warmpipe.remote.backends.flat import FlatRemote
from warmpipe.remote.contract import Listed
from warmpipe.remote.reading import answers
from warmpipe.remote.sync import commands, noting_uses, read_through
from warmpipe.store import log
from warmpipe.store.locks import leases
from warmpipe.system import background, chance, daemons

ADDRESS = "hf://buckets/acme/simulated"
LONGEST_FLIGHT = 120

_FAULTS = ("drop", "repeat", "lose", "cut", "cut", "stall", "slow", "late", "kill")


class _Lost(Exception):
    pass


@dataclass
class _Client:
    turn: threading.Lock = field(default_factory=threading.Lock)
    is_dead: bool = False
    misled: set = field(default_factory=set)


class World:
    """The store's files and the clock. `has_create` is false for a store like a Hub bucket."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.fault_rate = self.random.choice([0, 0.01, 0.04, 0.12])
        self.has_create = self.random.random() < 0.75
        self.now = time.time()
        self.files = {}
        self.faults = []
        self.client = _Client()
        self.client.turn.acquire()
        self._events, self._order, self._crashes = [], itertools.count(), []

    def install(self, patch):
        """Makes the product use this store and this clock, and start no threads."""

        def connector(address, access):
            return lambda: MemoryRemote(self, access)

        self.install_clock(patch)
        for module in schemes, commands, read_through, noting_uses:
            patch.setattr(module, "connector", connector)
        patch.setattr(leases, "time", SimpleNamespace(monotonic=lambda: self.now))
        patch.setattr(leases, "Heartbeat", lambda lease, write: (lease, write))

    def install_clock(self, patch):
        """Only the clock. Background work becomes further clients."""
        clock = SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now)
        work = SimpleNamespace(start=lambda task: self.start(task, 0), pause=self.sleep)
        work.follow = lambda task: None
        end_logs()  # Their threads are not ours, and must not reach this world.
        random.seed(self.random.random())
        patch.setattr(chance, "uniform", self.random.uniform)
        patch.setattr(chance, "expovariate", self.random.expovariate)
        patch.setattr(daemons, "start", _at_once)
        patch.setattr(log, "_logs", {})
        patch.setattr(background, "Work", lambda *_, **__: work)
        for module in answers, lookup, read_through, noting_uses:
            patch.setattr(module, "time", clock)
        for module in retries, claims:
            patch.setattr(module, "sleep", self.sleep)
        patch.setattr(claims.Claim, "_keep", lambda self: None)  # As if its thread stalled too.
        patch.setattr(claims, "monotonic", lambda: self.now)

    def start(self, action, after):
        client = _Client()
        client.turn.acquire()
        threading.Thread(target=self._live, args=(client, action), daemon=True).start()
        self._at(after, client)

    def put(self, path, data, age=0):
        self.files[path] = data, Listed(len(data), hashlib.md5(data).hexdigest(), self.now - age)

    def run(self, actions):
        """Runs the actions side by side, until all is quiet. After that there are no faults."""
        for action in actions:
            self.start(action, self.random.expovariate(1))
        self.sleep(1e7)
        self.fault_rate = 0
        if self._crashes:
            raise self._crashes[0]

    def sleep(self, seconds):
        self._at(seconds, me := self.client)
        self._next().turn.release()
        me.turn.acquire()

    def request(self, effect, cut=None):
        """`effect()` carries out the request. `cut(reply)` spoils a reading."""
        client = self.client
        if client.is_dead:
            raise RemoteError("killed")
        fault = self.random.choice(_FAULTS) if self.random.random() < self.fault_rate else None
        self.faults += [fault] if fault else []
        flight = self.random.uniform(0, LONGEST_FLIGHT)
        if fault == "late":
            self._at(flight, effect)
            raise retries.RemoteTimeout(ADDRESS, 30)
        self.sleep(flight if fault == "slow" else self.random.expovariate(20))
        if fault == "drop":
            raise _Lost
        reply = effect()
        if fault == "repeat":
            self.sleep(self.random.expovariate(2))
            reply = effect()
        if fault == "stall":
            self.sleep(self.random.uniform(0, 900))
        client.is_dead = fault == "kill"
        if fault in ("lose", "kill"):
            raise _Lost
        return cut(reply, fault == "cut") if cut else reply

    def misleads(self, path, wants_to):
        misled = self.client.misled
        does = wants_to and path not in misled
        (misled.add if does else misled.discard)(path)
        return does

    def _at(self, seconds, event):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event))

    def _next(self):
        while True:
            self.now, _, event = heapq.heappop(self._events)
            if not callable(event):
                self.client = event
                return event
            event()

    def _live(self, client, action):
        client.turn.acquire()
        try:
            action()
        except WarmpipeError:
            pass
        except Exception as error:
            self._crashes.append(error)
        self._next().turn.release()


def _at_once(call):
    future = Future()
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)
    return future


class _Calls(retries.Calls):
    def _translate(self, error):
        if isinstance(error, _Lost):
            return retries.Unsettled("the connection broke.")
        raise error


class MemoryRemote(FlatRemote):
    kind = kinds.HUB_BUCKET

    def __init__(self, world, access):
        super().__init__(ADDRESS, access, _Calls(ADDRESS, access))
        self._world = world

    def files(self, folder):
        world, start = self._world, f"{folder}/"

        def listing():
            return {path: file for path, (_, file) in world.files.items() if path.startswith(start)}

        def cut(files, is_cut):
            end = world.random.choice([0, len(files) // 2]) if is_cut else len(files)
            return {p: files[p] for n, p in enumerate(files) if not world.misleads(p, n >= end)}

        return self._calls.repeat(lambda: world.request(listing, cut))

    def read(self, path, limit):
        world = self._world

        def cut(data, is_cut):
            if data is not None and world.misleads(path, is_cut):
                return world.random.choice([None, b"", data[: len(data) // 2], data[::-1]])
            return data

        def get():
            return world.request(lambda: world.files.get(path, [None])[0], cut)

        if len((data := self._calls.repeat(get)) or b"") > limit:
            raise CorruptArtifact(f"it has more than {limit} bytes")
        return data

    def change(self, changes):
        world = self._world

        def apply(path, data):
            def effect():
                return world.files.pop(path, None) if data is None else world.put(path, data)

            self._write(lambda: world.request(effect))

        for path, data in changes.items():
            apply(path, data)

    def create(self, path, data):
        world = self._world

        def effect():
            if is_new := path not in world.files:
                world.put(path, data)
            return is_new

        return self._write(lambda: world.request(effect)) if world.has_create else None
