"""Runs in a client guest: does each of the host's jobs in a process of its own.

Emulation is too slow for torch, so a build is a pause and some random bytes.
"""

import json
import os
import signal
import subprocess
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))

import filelock  # noqa: F401  # Once, because importing it in each job is slow under emulation.

from support.entries import make_entry, make_key
from support.fleet import find_or_build, try_read
from warmpipe.cache import Cache
from warmpipe.store import Store

GROUP = 3000


def mount(source, point, options):
    os.makedirs(point)
    command = ["mount", "-t", "nfs", "-o", f"{options},nosharecache", source, point]
    subprocess.run(command, check=True)


def make_group_folder(root, mode):
    os.mkdir(root)
    os.chown(root, 0, GROUP)
    os.chmod(root, mode)


def become(user):
    os.setgroups([GROUP])
    os.setgid(user)
    os.setuid(user)
    os.umask(0o077)


def build(root, keys, seconds=0):
    """For each key, whether this process built it, and the package that it ended up with."""
    store = Store(root)
    return [find_or_build(store, lambda: time.sleep(seconds), **fields) for fields in keys]


def hold(root, fields, flag):
    """Builds until `release` is called."""

    def wait():
        Path(f"/run/{flag}.pid").write_text(str(os.getpid()))
        _wait_for(f"/run/{flag}.go")

    return find_or_build(Store(root), wait, **fields)


def holding(flag):
    _wait_for(f"/run/{flag}.pid")


def release(flag):
    Path(f"/run/{flag}.go").touch()


def kill_holder(flag):
    os.kill(int(Path(f"/run/{flag}.pid").read_text()), signal.SIGKILL)


def wait_and_look(root, fields, flag):
    """Misses, waits for the lock, and looks again: first plainly, then as the store does."""
    store, key = Store(root), make_key(**fields)
    assert store.at(key) is None
    Path(f"/run/{flag}.pid").touch()
    with store.build_lock(key):
        return store.at(key) is not None, store.at(key, fresh=True) is not None


def churn(root, rounds):
    """Adds and prunes entries, beside a pinned one that shares their small blobs."""
    store, cache = Store(root), Cache(root)
    for _ in range(rounds):
        for size in (1, 2):
            store.publish(*_bulky_entry(size))
        cache.prune(all=True)


def put_pinned(root):
    Cache(root).pin(Store(root).publish(*_bulky_entry(0)).id)


def keep_reading(root, flag):
    store, outcomes = Store(root), Counter()
    entries = [_bulky_entry(size) for size in range(3)]
    while not os.path.exists(f"/run/{flag}.go"):
        for size, (manifest, blobs) in enumerate(entries):
            found = try_read(store, manifest.key, fresh=True)
            outcome = "miss" if found is None else "hit" if found == blobs else "wrong"
            outcomes[outcome if size else f"pinned {outcome}"] += 1
    return outcomes


def use(root, fields):
    store = Store(root)
    manifest = store.at(make_key(**fields), fresh=True)
    store.read(manifest)
    before = store.describe(manifest).last_used
    store.touch(manifest)
    return store.describe(manifest).last_used > before


def prune_all(root):
    return len(Cache(root).prune(all=True).removed)


def verify(root):
    return [problem.reason for problem in Cache(root).verify().problems]


def doctor(root):
    return {check.name: check.status for check in Cache(root).doctor()}


def _bulky_entry(size):
    return make_entry(shape=(size,), payload=bytes([size]) * 300_000)


def _wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.1)


def _answer(port, job, action, arguments):
    try:
        if user := arguments.pop("user", None):
            become(user)
        message = {"job": job, "result": globals()[action](**arguments)}
    except Exception:
        message = {"job": job, "error": traceback.format_exc()[-2000:]}
    os.write(port, json.dumps(message).encode() + b"\n")


def main():
    # Other users must reach Python, which may lie in a home. This changes the guest's layer only.
    for folder in {*Path(sys.base_prefix).parents, *Path(__file__).parents}:
        folder.chmod(folder.stat().st_mode | 0o005)
    port = os.open(next(Path("/dev").glob("vport*")), os.O_RDWR)
    os.write(port, b'{"job": 0, "result": "ready"}\n')
    for line in os.fdopen(port, closefd=False):
        if os.fork() == 0:
            _answer(port, *json.loads(line))
            os._exit(0)


if __name__ == "__main__":
    main()
