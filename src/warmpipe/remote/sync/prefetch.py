"""Fetches a model's graphs together, while the program loads its weights.

A call that needs one of them waits at that graph's fetch lock, and then finds it in the cache.
"""

import logging
from collections.abc import Sequence
from concurrent import futures
from functools import partial
from itertools import islice

from msgspec.structs import replace

from warmpipe.errors import WarmpipeError
from warmpipe.keys.key import Key, MachineKey
from warmpipe.keys.manifest import Offer
from warmpipe.keys.matching import machine_differences
from warmpipe.keys.recipe import FINGERPRINT_VERSION
from warmpipe.remote.sync.read_through import ReadThrough
from warmpipe.store import Store
from warmpipe.system import background, daemons, forks

# A model may have graphs for many more sizes than a node serves. It fetches those when it must.
MAX_GRAPHS = 16
MAX_BYTES = 256 << 20

_MANIFESTS_READ = 256

_log = logging.getLogger("warmpipe")
work = background.Work(exit_seconds=5)


def start(store: Store, remotes: Sequence[ReadThrough], model: str, cpu: MachineKey) -> None:
    """Stores the model's newest graphs for this machine, unless the store has one already.

    It reports no failure. A call that needs the graph asks again, and does.
    """
    work.start(partial(_prefetch, store, remotes, model, cpu))


def _prefetch(store: Store, remotes: Sequence[ReadThrough], model: str, cpu: MachineKey) -> None:
    with forks.delayed():
        held = islice(store.scan("", fresh=True), _MANIFESTS_READ)
        if any(each.model == model and _may_run(each.key, cpu) for each in held):
            return
        offers = [each for each in _offers(remotes, model) if _may_run(each.manifest.key, cpu)]
        if any(store.at(offer.manifest.key) for offer in offers):  # The cache is a large one.
            return
        slots = _by_slot(offers).values()
        futures.wait([daemons.start(partial(_fetch, store, slot)) for slot in slots])


def _offers(remotes: Sequence[ReadThrough], model: str) -> list[Offer]:
    offers = []
    for remote in remotes:
        try:
            offers += remote.offers_of_model(model)
        except WarmpipeError as error:
            _log.info("nothing is fetched ahead: %s", error)
    return offers


def _fetch(store: Store, slot: list[Offer]) -> None:
    # Whoever holds the lock is fetching from this slot.
    with store.fetch_lock(slot[0].manifest.key, timeout=0):
        for offer in slot:
            if store.at(offer.manifest.key, fresh=True) is None and (found := offer.take()):
                store.publish_signed(found)


def _by_slot(offers: list[Offer]) -> dict[str, list[Offer]]:
    """The first offer of each graph, up to the limits. Revisions share a graph."""
    slots: dict[str, list[Offer]] = {}
    count = size = 0
    for offer in offers:
        if count == MAX_GRAPHS or size >= MAX_BYTES:
            break
        slot = slots.setdefault(offer.manifest.key.folder, [])
        if all(each.manifest.graph != offer.manifest.graph for each in slot):
            slot.append(offer)
            count, size = count + 1, size + offer.manifest.size_bytes
    return slots


def _may_run(key: Key, cpu: MachineKey) -> bool:
    """Takes any GPU for this machine's, since to ask would start CUDA, and forbid a fork."""
    host = replace(key.machine, device="cpu", gpu_capability=None, cuda_version=None)
    return key.recipe.fingerprint == FINGERPRINT_VERSION and not [*machine_differences(host, cpu)]
