"""A fleet that shares one Hub token, in simulated time, against a server that enforces the quotas.

The nodes run the product's look-up, prefetch, write-back and logs, with the real Hub client and
caches of their own. Only the compiler is a stand-in.
"""

import logging
import os
from collections import Counter
from functools import partial
from typing import NamedTuple

import pytest

from support.entries import CPU, make_entry
from support.fleet import find_or_build, look_up
from support.simulation import World
from support.sites import list_remote
from warmpipe.lookup import Caches
from warmpipe.remote import retries
from warmpipe.remote.sync import gathering, prefetch
from warmpipe.remote.sync.commands import push
from warmpipe.remote.trust import signing_keys
from warmpipe.store import Store, log
from warmpipe.store.contents.recorded_calls import RecordedCall

FREE_QUOTAS = {"api": 1000, "resolvers": 5000, "commits": 128}
"""For 200 nodes. A smaller fleet gets its share."""
GRAPHS = [
    {"class_name": name, "component": component, "shape": (1, 4, side, side)}
    for side in (32, 48, 64)
    for name, component in (("diffusers.UNet", "unet"), ("diffusers.Decoder", "vae.decoder"))
]
REQUEST_SECONDS = 0.3
BUILD_SECONDS = 60
RETRY_SECONDS = 30  # How long an attachment remembers a miss.
MISS_EVERY_SECONDS = 600


class Outcome(NamedTuple):
    busiest: Counter
    """The most requests of each kind in one window."""
    total: Counter
    refused: int
    seconds_to_ready: float
    """Until every node had every graph."""
    ready: int
    builds: int
    entries: int
    refused_at_start: int
    """In the first window. Later, the Xet client repeats a refused note of use by itself."""


class _Call(str):
    def repeated(self, times):
        return RecordedCall({"model": str(self)}, [], [], times)


def simulate(site, folder, nodes, *, start, seconds=0, seed=0):
    """Starts the nodes together, and lets them serve for so long.

    `start` is "write-back", to an empty remote; "read-through"; or "no shortlists", which reads
    through a remote that an earlier release has filled.
    """
    key = folder / "team"
    signing_keys.generate(key)
    site.server.page_size = 1000
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr(logging.getLogger("warmpipe"), "disabled", True)
        if start == "write-back":
            options = {"write_back": site.address, "sign_key": key}
        else:
            options = {"remotes": [site.address], "trust_keys": [f"{key}.pub"]}
            _fill(site, Store(folder / "builder"), key, has_shortlists=start == "read-through")
        fleet = _Fleet(World(seed), seconds)
        fleet.install(patch)
        shares = {kind: quota * nodes // 200 for kind, quota in FREE_QUOTAS.items()}
        quotas = site.server.enforce_quotas(fleet.clock, **shares)
        stores = (Store(folder / f"node{number}") for number in range(nodes))
        fleet.world.run([partial(fleet.node, site.server, store, options) for store in stores])
    site.server.quotas = None
    busiest, total = Counter(), Counter()
    for (kind, _), count in quotas.used.items():
        busiest[kind] = max(busiest[kind], count)
        total[kind] += count
    refused, entries = quotas.refused.total(), len(list_remote(site.address))
    ready = fleet.ready
    at_start = sum(count for (_, window), count in quotas.refused.items() if window == 0)
    return Outcome(busiest, total, refused, max(ready), len(ready), fleet.builds, entries, at_start)


def _fill(site, builder, key, *, has_shortlists):
    for graph in GRAPHS:
        builder.publish(*make_entry(**graph))
    push(builder, site.address, sign_key=key)
    if not has_shortlists:
        site.change({name: None for name in site.all_files() if "shortlists" in name})


class _Fleet:
    def __init__(self, world, seconds):
        self.world, self.ready, self.builds = world, [], 0
        self._began, self._seconds = world.now, seconds

    def clock(self):
        return self.world.now - self._began

    def install(self, patch):
        def slowly(seconds, name, call):
            self.world.sleep(REQUEST_SECONDS * self.world.random.uniform(0.5, 1.5))
            return call()

        self.world.install_clock(patch)
        patch.setattr(retries, "within", slowly)

    def node(self, server, store, options):
        log._logs.clear()  # Each node is a process, with logs of its own.
        caches = Caches.open(store, **options)
        calls = None
        if caches.write_back and not caches.write_back.address.kind.has_commits:
            calls = gathering.log_of_calls(caches.write_back)
        prefetch._prefetch(store, caches.remotes, "acme/tiny", CPU)
        if caches.write_back:
            for graph in GRAPHS:
                find_or_build(caches, self._build, waits=False, **graph)
        else:
            while [graph for graph in GRAPHS if not look_up(caches, **graph).find()]:
                self.world.sleep(RETRY_SECONDS)
        self.ready.append(self.clock())

        served = [*store.scan("")]
        while self.clock() < self._seconds:
            for manifest in served:
                caches.note_use(manifest)
            if calls:
                calls.keep(_Call("acme/tiny"))
            odd = GRAPHS[0] | {"shape": (1, 4, 8, self.world.random.randrange(10_000))}
            assert look_up(caches, **odd).find() is None
            server.requests.clear()
            self.world.sleep(MISS_EVERY_SECONDS * self.world.random.uniform(0.5, 1.5))

    def _build(self):
        self.builds += 1
        self.world.sleep(BUILD_SECONDS * self.world.random.uniform(0.9, 1.1))
