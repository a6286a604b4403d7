"""Fetches a model's graphs together, while the program loads its weights.

A call that needs one of them gets it as soon as it has arrived, and does not wait for the disk.
"""

from collections.abc import Callable
from concurrent.futures import Future
from itertools import islice

from msgspec.structs import replace

from warmpipe.keys.key import Key, MachineKey
from warmpipe.keys.matching import machine_differences
from warmpipe.keys.recipe import FINGERPRINT_VERSION
from warmpipe.remote import addresses, threads
from warmpipe.remote.sync.read_through import Downloads, Fetched, ReadThrough
from warmpipe.store import Store
from warmpipe.system import daemons

# A model may have graphs for many more sizes than a node serves. It fetches those when it must.
MAX_GRAPHS = 16
MAX_BYTES = 256 << 20

_MANIFESTS_READ = 256


def start(store: Store, remotes: ReadThrough, model: str, cpu: MachineKey) -> Future[None]:
    """Stores the model's newest graphs for this machine, unless the store has one already.

    It reports no failure. A call that needs the graph asks again, and does.
    """
    begun: Future[Downloads] = Future()

    def is_fresh() -> bool:
        held = islice(store.scan("", fresh=True), _MANIFESTS_READ)
        return not any(each.model == model and _may_run(each.key, cpu) for each in held)

    def fetch() -> None:
        downloads = [(key, daemons.start(call)) for key, call in _chosen(remotes, model, cpu)]
        begun.set_result(downloads)
        for _, download in downloads:
            if fetched := download.result():
                store.publish_signed(*fetched)

    def run() -> None:
        try:
            if is_fresh():
                # Of the processes that share the cache, one downloads.
                with store.lock(f"prefetch {model}", timeout=addresses.timeout_seconds()):
                    if is_fresh():
                        fetch()
        finally:
            remotes.ahead.discard(begun)
            if not begun.done():
                begun.set_result([])

    remotes.ahead.add(begun)
    return threads.in_background(run)


def _chosen(
    remotes: ReadThrough, model: str, cpu: MachineKey
) -> list[tuple[Key, Callable[[], Fetched | None]]]:
    chosen, size = {}, 0
    for manifest, download in remotes.offers(model):
        graph = manifest.key.folder, manifest.blobs["package"].digest  # Revisions share it.
        if graph not in chosen and _may_run(manifest.key, cpu):
            chosen[graph] = manifest.key, download
            if len(chosen) == MAX_GRAPHS or (size := size + manifest.size_bytes) >= MAX_BYTES:
                break
    return [*chosen.values()]


def _may_run(key: Key, cpu: MachineKey) -> bool:
    """Takes any GPU for this machine's, since to ask would start CUDA, and forbid a fork."""
    host = replace(key.machine, device="cpu", gpu_capability=None, cuda_version=None)
    return key.recipe.fingerprint == FINGERPRINT_VERSION and not [*machine_differences(host, cpu)]
