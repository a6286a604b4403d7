import errno
import itertools
import os
import re
import subprocess
import sys
import time
from importlib.metadata import version

import pytest

from support.entries import make_entry
from support.folders import add, snapshot
from support.forks import PATIENCE, Fork, at_file_operation, die, failing
from warmpipe.cache import Cache
from warmpipe.errors import StoreError
from warmpipe.store import Store
from warmpipe.store.contents import counters, tallies


@pytest.fixture(autouse=True)
def filled(store):
    add(store)


def test_counts_add_up_over_processes_and_are_written_at_exit(store, cache):
    script = (
        "import sys; from warmpipe.store import Store; store = Store(sys.argv[1]);"
        "store.count('hit', seconds=30); store.count('miss', reason='sample shape')"
    )
    for _ in range(2):
        assert subprocess.run([sys.executable, "-c", script, store.root]).returncode == 0
    store.count("hit", seconds=1.5)
    store.count("compile", seconds=40)
    store.count("eager", reason="hook")
    assert cache.stats() == counters.CacheStats(
        hits=3,
        misses=2,
        compiles=1,
        eager=1,
        hit_rate=0.6,
        seconds_saved=61.5,
        seconds_compiling=40,
        miss_reasons={"sample shape": 2},
        eager_reasons={"hook": 1},
    )


@pytest.mark.skipif(version("filelock") == "3.30.0", reason="it can't be imported during the exit")
def test_files_are_merged_even_while_python_exits(store, cache):
    for _ in range(tallies.MAX_FILES):
        store.count("hit")
        cache.stats()
    script = "import sys; from warmpipe.store import Store; Store(sys.argv[1]).count('hit')"
    done = subprocess.run([sys.executable, "-c", script, store.root], capture_output=True)
    assert done.stderr == b""
    assert len(os.listdir(store.tree.stats)) == 1
    assert cache.stats().hits == tallies.MAX_FILES + 1


def test_counting_touches_no_file_and_a_timer_writes_it_later(store):
    def serve():
        before = snapshot(store.root)
        tallies.PACE = tallies.PACE._replace(first=0.5)
        store.count("hit")
        assert snapshot(store.root) == before
        deadline = time.monotonic() + PATIENCE
        while not any(store.tree.stats.glob("*.json")) and time.monotonic() < deadline:
            time.sleep(0.02)

    Fork(serve).result()
    assert Cache(store.root).stats().hits == 1


def test_a_forked_child_does_not_count_its_parents_again(store, cache):
    store.count("hit")
    Fork(cache.stats).result()
    assert cache.stats().hits == 1


def test_files_and_reasons_do_not_pile_up(store, cache, monkeypatch):
    monkeypatch.setattr(tallies, "MAX_FILES", 4)

    def node(name):
        for number in range(40):
            store.count("miss", reason=f"{name} {number}")
            cache.stats()

    for child in [Fork(node, name) for name in "abc"]:
        child.result()
    store.count("hit")
    totals = cache.stats()
    assert (totals.misses, sum(totals.miss_reasons.values())) == (120, 120)
    assert len(totals.miss_reasons) <= counters.MAX_REASONS + 1
    assert len(os.listdir(store.tree.stats)) <= 4


def test_a_merge_that_is_killed_counts_nothing_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(tallies, "MAX_FILES", 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)

    def hit(store, number=-1):
        store.count("hit")
        if number >= 0:
            at_file_operation(number, die)
        return Cache(store.root).stats().hits

    for number in itertools.count():
        store = Store(tmp_path / str(number))
        store.tree.top.mkdir(parents=True)
        hit(store)
        if Fork(hit, store, number).result() != "killed":
            break
        before = Cache(store.root).stats().hits
        assert before in (1, 2)
        assert hit(store) == before + 1
    assert number > 20


def test_a_full_disk_or_a_garbled_file_fails_nothing(store, cache, monkeypatch):
    store.count("hit", seconds=float("nan"))
    assert cache.stats().seconds_saved == 0
    (store.tree.stats / f"{'0' * 32}.json").write_text("{")
    store.count("hit")
    monkeypatch.setattr(os, "link", failing())
    assert cache.stats().hits == 1


def test_counts_outlast_a_full_disk_and_it_is_named(store, cache, monkeypatch, warnings_logged):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store.count("hit")
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full)
        assert cache.stats().hits == 0
        with pytest.raises(StoreError, match=re.escape(str(store.root))):
            store.publish(*make_entry(shape=(7,)))
    [warning] = warnings_logged()
    assert f"the cache {store.root} is full" in warning
    assert cache.stats().hits == 1
