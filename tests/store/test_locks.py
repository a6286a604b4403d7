import errno
import fcntl
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import filelock
import pytest

from support.entries import make_key
from support.fleet import find_or_build
from support.folders import age
from support.forks import PATIENCE, Fork, context, failing
from warmpipe.errors import UsageError
from warmpipe.store import LockTimeout, Store, mounts
from warmpipe.system import file_locks
from warmpipe.system.scratch import Scratch

KEY = make_key()


@pytest.fixture(params=["working", "nolock", "ENOLCK", "ENOSYS"])
def kernel_locks(request, monkeypatch):
    if request.param == "nolock":  # Each process is a machine whose locks only it can see.
        monkeypatch.setattr(fcntl, "flock", lambda descriptor, operation: None)
        monkeypatch.setattr(mounts, "lock_scope", lambda folder: f"{threading.get_native_id()}")
    elif request.param != "working":
        monkeypatch.setattr(fcntl, "flock", failing(getattr(errno, request.param)))


@contextmanager
def builder(store):
    """Another process, in the middle of a build until it is told to finish."""
    started, finish = context.Semaphore(0), context.Semaphore(0)

    def work():
        started.release()
        finish.acquire()

    with Fork(find_or_build, store, work) as child:
        assert started.acquire(timeout=PATIENCE)
        yield child, finish.release


def is_free(store, key=KEY, timeout=0):
    try:
        with store.build_lock(key, timeout=timeout):
            return True
    except LockTimeout:
        return False


def can_flock(path):
    """Tries for the lock as releases without `filelock` do."""
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


def test_locks_are_taken_through_filelock(store):
    with (
        mock.patch.object(filelock, "lock_descriptor", wraps=filelock.lock_descriptor) as lock,
        mock.patch.object(
            filelock, "unlock_descriptor", wraps=filelock.unlock_descriptor
        ) as unlock,
    ):
        with store.build_lock(KEY):
            assert (lock.call_count, unlock.call_count) == (1, 0)
        assert unlock.call_count == 1
        with Scratch():
            assert lock.call_count == 2


def test_a_filelock_that_cannot_be_imported_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "filelock", None)
    with pytest.raises(ImportError), file_locks.locked(tmp_path / "lock", 0o600):
        pass


def test_a_server_imports_filelock_before_it_needs_a_lock():
    script = "import sys; from warmpipe import attach; print('filelock' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "True"


def test_a_release_that_calls_flock_itself_is_excluded_and_excludes(store):
    with builder(store):
        (path,) = store.tree.locks.glob("*/0.lock")
        assert not can_flock(path)
    with path.open("a") as file:  # The lease is not released, so only this lock shows life.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert not is_free(store)
    assert is_free(store)


@pytest.mark.parametrize(
    ("code", "result"),
    [("EAGAIN", False), ("EACCES", False), ("ENOLCK", None), ("ENOSYS", None), ("EIO", None)],
)
def test_a_lock_that_fails_is_told_from_one_that_is_held(tmp_path, monkeypatch, code, result):
    monkeypatch.setattr(fcntl, "flock", failing(getattr(errno, code)))
    with file_locks.locked(tmp_path / "lock", 0o600) as found:
        assert found is result


def test_a_forked_child_neither_frees_nor_keeps_its_parents_lock(tmp_path):
    path = tmp_path / "lock"
    lock = file_locks.locked(path, 0o600)
    assert lock.__enter__()
    Fork(lock.__exit__, None, None, None).result()
    assert not can_flock(path)
    with Fork(time.sleep, PATIENCE):
        lock.__exit__(None, None, None)
        assert can_flock(path)


def test_eight_cold_processes_make_one_build(store, kernel_locks):
    start = context.Barrier(8)

    def node():
        start.wait()
        return find_or_build(store, lambda: time.sleep(0.2))

    outcomes = [child.result() for child in [Fork(node) for _ in range(8)]]
    assert sum(built for built, _ in outcomes) == 1
    assert len({package for _, package in outcomes}) == 1


def test_racing_to_make_the_folders_lets_nobody_past_the_lock(tmp_path):
    start = context.Barrier(4)

    def node():
        builds = 0
        for number in range(25):
            start.wait()
            builds += find_or_build(Store(tmp_path / str(number)))[0]
        return builds

    assert sum(child.result() for child in [Fork(node) for _ in range(4)]) == 25


def test_threads_exclude_each_other(store, kernel_locks):
    inside, crowds = [], []

    def enter(number):
        with (store if number % 2 else Store(store.root)).build_lock(make_key()):
            inside.append(number)
            time.sleep(0.002)
            crowds.append(len(inside))
            inside.remove(number)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(enter, range(40)))
    assert crowds == [1] * 40
    assert len(list(store.tree.locks.glob("*/*"))) < 12


def test_the_lock_covers_all_revisions_and_no_other_graph(store):
    with builder(store):
        assert not is_free(store, make_key(revision="another"))
        assert is_free(store, make_key(shape=(2,)))


def test_a_waiter_says_who_is_building_and_gives_up_at_the_deadline(store, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "warmpipe")
    monkeypatch.setenv("WARMPIPE_LOCK_TIMEOUT", "0.1")
    with builder(store) as (child, _):
        assert not is_free(store)
        assert caplog.messages == []
        who = f"process {child.process.pid} on {os.uname().nodename} has been building unet since 2"
        with (
            pytest.raises(LockTimeout, match="WARMPIPE_LOCK_TIMEOUT") as refusal,
            store.build_lock(KEY),
        ):
            pass
    assert who in str(refusal.value)
    assert [who in message for message in caplog.messages] == [True]


def test_a_wait_can_be_cancelled(store):
    cancelled = threading.Event()
    with builder(store):
        threading.Timer(0.05, cancelled.set).start()
        with pytest.raises(LockTimeout, match="cancel"), store.build_lock(KEY, cancelled=cancelled):
            pass


def test_a_dead_holders_lock_is_free_at_once(store):
    with builder(store) as (child, _):
        child.kill()
        assert is_free(store)


def test_a_dead_holder_is_replaced_whatever_the_locks(store, kernel_locks, monkeypatch):
    monkeypatch.setenv("WARMPIPE_LOCK_LEASE", "0.3")
    with builder(store) as (child, _):
        child.kill()
        assert is_free(store, timeout=PATIENCE)


def test_a_slow_holder_keeps_its_lock_and_a_frozen_one_loses_it(store, cache, monkeypatch, caplog):
    monkeypatch.setenv("WARMPIPE_LOCK_LEASE", "1.5")
    with builder(store) as (child, finish):
        assert not is_free(store, timeout=2.5)
        child.signal(signal.SIGSTOP)
        built, package = find_or_build(store)
        assert built
        assert "has gone silent" in caplog.text
        with store.build_lock(KEY, timeout=0):
            child.signal(signal.SIGCONT)
            finish()
            assert child.result() == (True, package)
            assert not is_free(Store(store.root))
    assert cache.verify().ok


def test_tries_without_waiting_add_up_to_a_takeover(store, monkeypatch):
    monkeypatch.setenv("WARMPIPE_LOCK_LEASE", "0.2")
    with builder(store) as (child, _):
        child.signal(signal.SIGSTOP)
        os.waitpid(child.process.pid, os.WUNTRACED)
        assert not is_free(store)
        time.sleep(0.3)
        assert is_free(store)


def test_a_garbled_lease_blocks_nobody_for_long(store, monkeypatch):
    monkeypatch.setenv("WARMPIPE_LOCK_LEASE", "0.1")
    assert is_free(store)
    next(store.tree.locks.glob("*/*.lease")).write_bytes(b"\0")
    assert is_free(store, timeout=PATIENCE)


def test_an_error_releases_the_lock(store, kernel_locks):
    with pytest.raises(OSError, match="of the build"), store.build_lock(KEY):
        raise OSError("of the build")
    assert is_free(store)


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC, errno.EACCES])
def test_work_goes_on_where_no_lock_can_be_made(store, monkeypatch, code):
    monkeypatch.setattr(os, "mkdir", failing(code))
    assert is_free(store)


def test_prune_clears_idle_locks_and_leaves_held_ones(store, cache):
    assert is_free(store, make_key(shape=(2,)))
    (idle,) = store.tree.locks.iterdir()
    age(idle, 1)
    with builder(store):
        cache.prune(all=True)
        assert not idle.exists()
        assert not is_free(store)


@pytest.mark.parametrize("setting", ["WARMPIPE_LOCK_LEASE=0", "WARMPIPE_LOCK_TIMEOUT=soon"])
def test_a_bad_setting_is_named(store, monkeypatch, setting):
    name, value = setting.split("=")
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=name):
        find_or_build(store)


def test_mounts_are_read_from_the_kernels_table(tmp_path):
    table = (
        "/dev/vda / ext4 rw 0 0\n"
        "s:/a /mnt/my\\040graphs nfs4 rw,vers=4.2,local_lock=none 0 0\n"
        "s:/b /mnt/old nfs rw,vers=3,nolock,local_lock=all 0 0\n"
    )
    found = [
        mounts.find_mount(table, tmp_path / path)
        for path in ("/mnt/my graphs/cache", "/mnt/old", "/mnt/older")
    ]
    assert [(each.kind, each.server_keeps_locks) for each in found] == [
        ("nfs4", True),
        ("nfs", False),
        ("ext4", False),
    ]
