"""The store of attached models, on a folder that stops answering."""

import contextlib
import subprocess
import sys
import threading
import time

import pytest

from support import scripts
from support.entries import make_entry, make_key
from support.folders import add
from support.forks import PATIENCE, Fork
from support.hangs import Mount
from warmpipe.errors import UsageError
from warmpipe.keys.manifest import Failure
from warmpipe.store import BoundedStore, CacheHung, LockTimeout, Store, mounts
from warmpipe.system import background


@pytest.fixture
def mount(store, monkeypatch):
    monkeypatch.setenv("WARMPIPE_CACHE_TIMEOUT", "0.5")
    mount = Mount(store.root, monkeypatch.setattr)
    yield mount
    mount.answer()


def when_it_answers(operation):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(CacheHung):
            return operation()
        time.sleep(0.005)
    raise AssertionError("the store was not used again")


def test_every_operation_that_touches_the_folder_is_bounded():
    public = {name for name in vars(Store) if not name.startswith("_")}
    unbounded = public - set(vars(BoundedStore))
    assert unbounded == {"open", "count", "count_call", "count_miss", "build_lock", "fetch_lock"}


def test_the_wait_is_paid_once_and_the_store_comes_back(store, mount):
    manifest, bounded = add(store), BoundedStore(store.root)
    mount.hang()
    bounded.check_access()
    calls = mount.calls
    for each in (bounded, BoundedStore(store.root)):
        with pytest.raises(CacheHung, match=f"{store.root} .*WARMPIPE_CACHE_TIMEOUT"):
            list(each.scan(manifest.key.folder))
        each.remember(Failure(manifest.key, "it branches", False))
        each.set_aside(manifest)
        with each.build_lock(manifest.key):
            pass
    assert mount.calls == calls
    mount.answer()
    assert when_it_answers(lambda: bounded.at(manifest.key)) == manifest


def test_a_hang_at_any_moment_of_a_build_leaves_no_lock_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMPIPE_CACHE_TIMEOUT", "0.02")
    mount, (manifest, blobs) = Mount(tmp_path, monkeypatch.setattr), make_entry()

    def build(store):
        with store.build_lock(manifest.key), contextlib.suppress(CacheHung):
            store.publish(manifest, blobs)

    build(Store(tmp_path / "whole"))
    total = mount.calls
    for after in {*range(0, total, 7), *range(total - 8, total)}:
        bounded = BoundedStore(tmp_path / str(after))
        mount.hang(after)
        build(bounded)
        mount.answer()
        with Store(bounded.root).build_lock(manifest.key, timeout=20):
            assert Store(bounded.root).publish(manifest, blobs) == manifest


def test_a_stuck_heartbeat_does_not_hold_up_the_builder(store, mount, monkeypatch):
    monkeypatch.setenv("WARMPIPE_LOCK_LEASE", "0.06")
    with BoundedStore(store.root).build_lock(make_key()):
        mount.hang()
        time.sleep(0.1)
    mount.answer()
    with store.build_lock(make_key(), timeout=20):
        pass


def test_a_builder_keeps_no_file_open_on_fuse(store, monkeypatch):
    monkeypatch.setattr(mounts, "mount_of", lambda _: mounts.Mount("fuse.sshfs", frozenset()))
    with store.build_lock(make_key()):
        assert [path.name for path in store.tree.locks.glob("*/*")] == ["0.lease"]
        with pytest.raises(LockTimeout), Store(store.root).build_lock(make_key(), timeout=0):
            pass


def test_threads_still_take_turns_while_it_hangs(store, mount):
    bounded = BoundedStore(store.root)
    with bounded.build_lock(make_key()):
        mount.hang()
        with pytest.raises(LockTimeout), bounded.build_lock(make_key(), timeout=0):
            pass
    with bounded.build_lock(make_key(), timeout=0):
        pass


def test_waiting_for_a_live_builder_is_no_hang(store, mount):
    with contextlib.ExitStack() as other:
        other.enter_context(store.build_lock(make_key()))
        threading.Timer(1, other.close).start()
        with BoundedStore(store.root).build_lock(make_key()):
            assert len([*store.tree.locks.glob("*/1.lease")]) == 1


def test_a_long_prune_is_no_hang(store, mount):
    for number in range(20):
        add(store, shape=(number + 1,))
    mount.before_each_call = lambda: time.sleep(0.002)
    bounded = BoundedStore(store.root, max_size=1)
    newest = bounded.publish(*make_entry())
    assert background.wait([bounded.pruning], PATIENCE)
    assert list(store.scan("")) == [newest]


def test_a_child_inherits_neither_a_stuck_operation_nor_a_turn(store, mount, monkeypatch):
    manifest, bounded = add(store), BoundedStore(store.root)

    def child():
        with bounded.build_lock(manifest.key, timeout=0):
            mount._hangs_from = None  # It answers the child, where no thread waits for it.
        return True

    def reader():
        mount._hangs_from = None
        return bounded.at(manifest.key) == manifest

    monkeypatch.setattr("fcntl.flock", lambda *_: mount.hang() or mount.before_each_call())
    with bounded.build_lock(manifest.key), Fork(child) as first, Fork(reader) as second:
        monkeypatch.setattr("fcntl.flock", lambda *_: None)
        assert (first.result(), second.result()) == (True, True)


@pytest.mark.parametrize("hangs", [True, False])
def test_the_counters_do_not_keep_a_process_from_exiting(store, cache, hangs):
    add(store)
    code = (
        "import sys; from support.hangs import Mount; from warmpipe.store import BoundedStore\n"
        "BoundedStore(sys.argv[1]).count('hit')\n"
        f"if {hangs}: Mount(sys.argv[1]).hang()"
    )
    environment = scripts.environment(WARMPIPE_CACHE_TIMEOUT=0.2 if hangs else PATIENCE)
    command = [sys.executable, "-c", code, store.root]
    ended = subprocess.run(command, env=environment, timeout=PATIENCE, capture_output=True)
    assert (ended.returncode, ended.stderr, cache.stats().hits) == (0, b"", 0 if hangs else 1)


@pytest.mark.parametrize("value", ["0", "-1", "soon"])
def test_a_bad_timeout_is_named(store, monkeypatch, value):
    monkeypatch.setenv("WARMPIPE_CACHE_TIMEOUT", value)
    with pytest.raises(UsageError, match="WARMPIPE_CACHE_TIMEOUT"):
        BoundedStore(store.root)
