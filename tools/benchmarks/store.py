"""The store's costs as it grows. `tools/bench store` runs this."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from msgspec.structs import asdict, replace

from support.entries import make_entry, make_key
from warmpipe.cache import Cache
from warmpipe.graph.device import without_torch
from warmpipe.keys.key import Request, TensorKey
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.recipe import recipe_for
from warmpipe.plan.lock_file import write_lock_file
from warmpipe.store import Store
from warmpipe.store.contents import manifests, usage

SIZES = (10, 1_000, 10_000)
UPKEEP_ENTRIES, UPKEEP_IDS = 20_000, 4_000
LIMITED_SIZES = (2_000, 20_000)
LOCKED_SIZES = (6, 60)
SPREADS = {
    "a slot each": lambda number: {"shape": (2, 4, 64, number), "dtype": f"type{number % 10}"},
    "one slot": lambda number: {"revision": f"{number:040x}", "dtype": "type0"},
}


def full_key(**fields):
    """With as many inputs, switches and options as a real UNet's."""
    key = make_key(**fields)
    extra = {
        f"added_cond_kwargs.input_{n}": TensorKey(["float16"], [2, 77], "cpu") for n in range(4)
    }
    switches = {f"backends.some_switch_{n}": "False" for n in range(10)}
    call = replace(key.call, tensors=key.call.tensors | extra, switches=switches)
    options = {f"aot_inductor.some_option_{n}": "True" for n in range(10)}
    return replace(key, call=call, recipe=replace(key.recipe, options=options))


def fill(store, numbers, fields):
    """Entries that share one 3 MB package, written without waiting for the disk."""
    first = Manifest.create(full_key(**fields(0)), BLOBS, model="acme/model", build_seconds=60)
    store.publish(first, BLOBS)
    for number in numbers:
        key = full_key(**fields(number))
        manifest = replace(first, id=key.id, key=key).sealed()
        store.tree.write(store.tree.manifest(key), manifest.encode(), durable=False)
        store.touch(manifest)


def median_seconds(action, runs):
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(root, fields):
    key, missing = full_key(**fields(0)), Request(full_key(dtype="other", shape=(3,)))

    def hit():
        store = Store(root)
        manifest = store.at(next(store.scan(key.folder)).key.with_revision(key.model.revision))
        store.read(manifest)
        store.touch(manifest)

    def listing(*options):
        command = [sys.executable, "-m", "warmpipe", "list", "--cache-dir", root, *options]
        return median_seconds(lambda: subprocess.run(command, check=True, capture_output=True), 5)

    def explain():
        manifests._read_once.cache_clear()  # As in a process's first miss.
        Store(root).nearest(missing)

    with mock.patch.object(Manifest, "decode", wraps=Manifest.decode) as read:
        explain()
    explaining = median_seconds(explain, 21)
    return (
        f"{median_seconds(hit, 101) * 1000:.1f} ms",
        f"{explaining * 1000:.1f} ms, {read.call_count} manifests",
        f"{listing():.2f} s",
        f"{listing('--json'):.2f} s",
    )


def upkeep_rows(root):
    """Whole processes. One of the entries has a package of its own, which `rm` must free."""
    store, fields = Store(root), SPREADS["a slot each"]
    fill(store, range(1, UPKEEP_ENTRIES), fields)
    ids = [entry.id for entry in Cache(root).entries()][:UPKEEP_IDS]

    def run(command, ids):
        words = [sys.executable, "-m", "warmpipe", command, "--cache-dir", root, *ids]
        return median_seconds(lambda: subprocess.run(words, check=True, capture_output=True), 1)

    for some in (ids[:1], ids):
        own = store.publish(*make_entry(payload=os.urandom(1000))).id
        some = [own, *some[1:]]
        times = (f"{run(command, some):.2f} s" for command in ("pin", "unpin", "rm"))
        yield f"{len(some):,}", *times


def lock_row(root, size):
    """A whole process of `check --lock`, for that many entries of 3 MB."""
    lock, machine = Path(root, "warmpipe.lock"), asdict(without_torch.machines("cpu")[0])
    installed, found = {"diffusers": without_torch.library_version("diffusers")}, []
    for number in range(size):
        key = make_key(shape=(number, 4), libraries=installed, **machine)
        key = replace(key, recipe=recipe_for("default"))
        manifest = Manifest.create(key, BLOBS, model="acme/model", build_seconds=60)
        found.append(Store(root).publish(manifest, BLOBS))
    write_lock_file(lock, found)
    words = [sys.executable, "-m", "warmpipe", "check", "--lock", lock, "--cache-dir", root]
    seconds = median_seconds(lambda: subprocess.run(words, check=True, capture_output=True), 11)
    return str(size), f"{seconds:.2f} s"


def limit_row(root, size):
    """Every entry has a package of its own. At the limit, the mean is of one cycle of pruning."""
    store, fields = Store(root), SPREADS["a slot each"]
    numbers = itertools.count()

    def entry():
        blobs = make_entry(payload=os.urandom(1000))[1]
        key = full_key(**fields(next(numbers)))
        return Manifest.create(key, blobs, model="acme/model", build_seconds=60), blobs

    def publishing(limited):
        made = entry()
        return median_seconds(lambda: limited.publish(*made), 1)

    store.publish(*entry())
    for manifest, blobs in (entry() for _ in range(size - 1)):
        path = store.tree.blob(manifest.blobs["package"].digest)
        store.tree.write(path, blobs["package"], durable=False)
        store.tree.write(store.tree.manifest(manifest.key), manifest.encode(), durable=False)
    below = statistics.median(publishing(Store(root, max_size=1 << 40)) for _ in range(21))
    full = Store(root, max_size=usage.measure(store.tree).size)
    cycle = [publishing(full) for _ in range(size // 20)]
    times = below, statistics.median(cycle), statistics.mean(cycle)
    return f"{size:,}", *(f"{time * 1000:.1f} ms" for time in times), f"{max(cycle):.1f} s"


BLOBS = make_entry(payload=os.urandom(3_000_000))[1]

if __name__ == "__main__":
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n")
    print("| entries | spread | hit | finding the nearest entry | `list` | `list --json` |")
    print("| --- " * 6 + "|")
    for name, fields in SPREADS.items():
        with tempfile.TemporaryDirectory() as root:
            for start, size in zip((1, *SIZES), SIZES, strict=False):
                fill(Store(root), range(start, size), fields)
                print("|", " | ".join((f"{size:,}", name, *measure(root, fields))), "|", flush=True)
    print(f"\n| ids, among {UPKEEP_ENTRIES:,} entries | `pin` | `unpin` | `rm` |")
    print("| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as root:
        for row in upkeep_rows(root):
            print("|", " | ".join(row), "|", flush=True)
    print("\n| entries | below the limit | at it, median | at it, mean | at it, slowest |")
    print("| --- " * 5 + "|")
    for size in LIMITED_SIZES:
        with tempfile.TemporaryDirectory() as root:
            print("|", " | ".join(limit_row(root, size)), "|", flush=True)
    print("\n| locked entries | `check --lock` |\n| --- | --- |")
    for size in LOCKED_SIZES:
        with tempfile.TemporaryDirectory() as root:
            print("|", " | ".join(lock_row(root, size)), "|", flush=True)
