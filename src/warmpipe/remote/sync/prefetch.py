"""Takes a model's graphs into the store together, while the program loads its weights."""

import logging
from collections.abc import Callable, Iterable
from concurrent import futures
from contextlib import suppress
from functools import partial
from itertools import islice

from msgspec.structs import replace

from warmpipe.errors import WarmpipeError
from warmpipe.keys.key import Key, MachineKey
from warmpipe.keys.matching import machine_differences
from warmpipe.keys.recipe import FINGERPRINT_VERSION
from warmpipe.remote import threads
from warmpipe.remote.sync.read_through import Fetched, ReadThrough, fetch_lock
from warmpipe.store import Store
from warmpipe.system import daemons

# A model may have graphs for many more sizes than a node serves. It fetches those when it must.
MAX_GRAPHS = 16
MAX_BYTES = 256 << 20

_MANIFESTS_READ = 256

_log = logging.getLogger("warmpipe")


def start(store: Store, remotes: ReadThrough, model: str, cpu: MachineKey) -> futures.Future[None]:
    """Fetches the model's newest graphs for this machine, unless the store has one already.

    It reports no failure. A call that needs the graph asks again, and does.
    """

    def run() -> None:
        held = islice(store.scan(""), _MANIFESTS_READ)
        if any(each.model == model and _may_run(each.key, cpu) for each in held):
            return
        chosen: dict[tuple[str, str], tuple[Key, Callable[[], Fetched | None]]] = {}
        size = 0
        for manifest, download in remotes.offers(model):
            graph = manifest.key.folder, manifest.blobs["package"].digest  # Revisions share it.
            if graph not in chosen and _may_run(manifest.key, cpu):
                if len(chosen) == MAX_GRAPHS or (size := size + manifest.size_bytes) > MAX_BYTES:
                    break
                chosen[graph] = manifest.key, download
        _together(partial(_take, store, *pair) for pair in chosen.values())

    return threads.in_background(run)


def _may_run(key: Key, cpu: MachineKey) -> bool:
    """Takes any GPU for this machine's, since to ask would start CUDA, and forbid a fork."""
    host = replace(key.machine, device="cpu", gpu_capability=None, cuda_version=None)
    return key.recipe.fingerprint == FINGERPRINT_VERSION and not [*machine_differences(host, cpu)]


def _take(store: Store, key: Key, download: Callable[[], Fetched | None]) -> None:
    # A call that needs this graph, in any process, waits for the lock and then finds it stored.
    with suppress(WarmpipeError), fetch_lock(store, key, None):
        if not store.at(key, fresh=True) and (fetched := download()):
            store.publish_signed(*fetched)
            _log.debug("fetched %s ahead of its call", key.id[:8])


def _together(calls: Iterable[Callable[[], None]]) -> None:
    futures.wait([daemons.start(call) for call in calls])
