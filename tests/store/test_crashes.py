"""Faults at every file operation of a publish and of a prune."""

import itertools
import os
import random
from collections import Counter
from contextlib import suppress

import pytest

from support.entries import make_entry, make_key
from support.fleet import try_read
from support.folders import add, age, temporaries
from support.forks import Fork, at_file_operation, die, failing
from warmpipe.cache import Cache
from warmpipe.errors import CacheMiss, StoreError, UsageError
from warmpipe.store import Store
from warmpipe.store.locks import lock as locks

NEW = make_entry(dtype="float16")
PINNED = make_entry(shape=(7,))
ADOPTED = make_entry(shape=(1,), revision="r2")
FAULTS = {"killed": die, "disk full": failing()}


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """A killed process loses nothing that it has written, synced or not."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def empty(store):
    pass


def filled(store):
    add(store, shape=(1,))
    add(store, shape=(2,))
    store.publish(*PINNED)
    store.tree.write(store.tree.pins / PINNED[0].id, b"")


def publish(store):
    with store.build_lock(NEW[0].key):
        store.publish(*NEW)


def prune(store):
    Cache(store.root).prune(all=True)


def remove(store):
    with suppress(UsageError):  # It was pinned in time.
        Cache(store.root).remove(make_key(shape=(1,)).id)


def interrupted(tmp_path, prepare, action, fault):
    """Yields a store for each file operation of the action, after a fault at that one."""

    def run(store, number):
        begun = at_file_operation(number, lambda: fault(store))
        try:
            action(store)
        except StoreError as error:
            assert "No space left" in str(error)
            assert "cachectl prune" in str(error)
        return "finished" if len(begun) <= number else "interrupted"

    for number in itertools.count():
        store = Store(tmp_path / str(number))
        prepare(store)
        if Fork(run, store, number).result() == "finished":
            assert number > {remove: 15, prune: 25, publish: 30}[action]
            return
        yield store


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("prepare", "action"), [(empty, publish), (filled, prune), (filled, remove)]
)
def test_the_store_verifies_and_recovers(tmp_path, monkeypatch, prepare, action, fault):
    monkeypatch.setenv("WARMPIPE_LOCK_TIMEOUT", "0")  # Nobody may be left holding a lock.
    for store in interrupted(tmp_path, prepare, action, lambda store: FAULTS[fault]()):
        cache = Cache(store.root)
        assert cache.verify().problems == []
        assert try_read(store, NEW[0].key) in (None, NEW[1])
        publish(store)
        assert try_read(store, NEW[0].key) == NEW[1]
        age(store.root, 1)
        cache.prune(all=True)
        assert temporaries(store.root) == []
        blobs = {path.read_bytes() for path in store.tree.blobs.glob("*/*")}
        assert blobs == (set(PINNED[1].values()) if prepare is filled else set())
        assert list(store.scan("")) == ([PINNED[0]] if prepare is filled else [])


@pytest.fixture
def lying_locks(monkeypatch):
    monkeypatch.setattr(locks.Lock, "_try", lambda self, turn: True)


@pytest.mark.parametrize("action", [prune, remove])
def test_an_entry_adopted_at_any_step_of_a_prune_stays_whole(tmp_path, lying_locks, action):
    def adopt_and_pin(store):
        Cache(store.root).pin(store.publish(*ADOPTED).id)

    for store in interrupted(tmp_path, filled, action, adopt_and_pin):
        assert try_read(store, ADOPTED[0].key) == ADOPTED[1]


@pytest.mark.parametrize("action", [prune, remove])
def test_an_entry_pinned_at_any_step_of_a_prune_is_kept_or_said_to_be_gone(
    tmp_path, lying_locks, action
):
    manifest, blobs = make_entry(shape=(1,))

    def pin(store):
        with suppress(CacheMiss):
            Cache(store.root).pin(manifest.id)

    outcomes = {
        ((store.tree.pins / manifest.id).exists(), try_read(store, manifest.key) == blobs)
        for store in interrupted(tmp_path, filled, action, pin)
    }
    assert outcomes == {(True, True), (False, False)}


def test_a_prune_at_any_step_of_a_publish_leaves_no_entry_without_blobs(tmp_path):
    def prune_the_rest(store):
        age(store.tree.blobs, 1)
        Cache(store.root).prune(filters=["dtype=float32"])

    for store in interrupted(tmp_path, filled, publish, prune_the_rest):
        assert try_read(store, NEW[0].key) == NEW[1]


def test_a_writer_clears_what_killed_writers_left_but_not_what_live_ones_have(store):
    add(store)
    old, new = (store.tree.staging / f".warmpipe-{digit * 32}.tmp" for digit in "ab")
    old.touch()
    new.touch()
    age(old, 1)
    add(store, revision="r2")
    assert temporaries(store.root) == [new]


@pytest.mark.parametrize("locks_lie", [False, True])
def test_concurrent_put_get_and_prune(store, cache, request, locks_lie):
    if locks_lie:
        request.getfixturevalue("lying_locks")
    entries = [make_entry(shape=(size,), revision=f"r{n}") for size in range(4) for n in range(3)]
    pinned = entries[:2]
    cache.pin(*(store.publish(*entry).id for entry in pinned))

    def work(seed):
        generator, seen = random.Random(seed), Counter()
        for _ in range(150):
            manifest, blobs = entry = generator.choice(entries)
            action = generator.choices(["put", "get", "prune"], [4, 5, 1])[0]
            if action == "put":
                store.publish(manifest, blobs)
            elif action == "prune":
                seen["pruned"] += len(cache.prune(max_size=generator.choice([0, 700])).removed)
            else:
                found = try_read(store, manifest.key)
                assert found == blobs or (found is None and entry not in pinned)
                seen["hit" if found else "miss"] += 1
        return seen

    seen = sum((each.result() for each in [Fork(work, seed) for seed in range(4)]), Counter())
    assert set(seen) == {"hit", "miss", "pruned"}
    assert [try_read(store, manifest.key) for manifest, _ in pinned] == [each for _, each in pinned]
    assert cache.verify().problems == []
    assert list(store.root.rglob("*.tmp")) == []
