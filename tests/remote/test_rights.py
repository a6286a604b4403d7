"""The rights that the docs name are enough: to get, to list, and to create files."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.entries import make_entry, make_key
from support.fleet import find_or_build
from support.sites import only
from warmpipe import Cache
from warmpipe.lookup import Caches
from warmpipe.remote.sync.commands import opener, pull, push
from warmpipe.store import Store

pytestmark = only("s3", pytest.param("gs", marks=pytest.mark.wide))


@pytest.fixture(autouse=True)
def _only_creates(site):
    site.server.may_delete, site.server.overwrite_deletes = False, True


def test_a_lease_is_kept_and_released(site, node, key, monkeypatch):
    monkeypatch.setenv("WARMPIPE_LOCK_LEASE", "3")
    shared = Caches.open(node, write_back=site.address, sign_key=key).write_back
    holder, waiter, turns = shared.turns(make_key()), shared.turns(make_key()), []
    assert holder.claim(1, turns.append)
    while not (state := waiter.observe()).lease.beat:
        assert state.status == "held"
        time.sleep(0.1)
    turns[0].release()
    turns[0].ended.result(60)
    while (state := waiter.observe()).status == "held":
        time.sleep(0.1)
    assert state.status == "released"


def test_nodes_push_the_same_blobs_at_once_and_a_prune_need_not_wait(site, tmp_path, node, key):
    stores = [Store(tmp_path / f"builder{number}") for number in range(3)]
    for number, store in enumerate(stores):
        store.publish(*make_entry(revision=f"r{number}"))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda store: push(store, site.address, sign_key=key), stores))
    reader = Caches.open(node, write_back=site.address, sign_key=key)
    assert [find_or_build(reader, revision=f"r{n}")[0] for n in range(3)] == [False] * 3
    remote = opener(site.address)()
    remote._access = remote._access._replace(patience=0)
    with remote.claimed("removal"):
        pass


def test_a_later_use_is_recorded_too(site, builder, node):
    builder.publish(*make_entry())
    push(builder, site.address)
    times = []
    for pause in (0, 1.1):  # Some stores keep whole seconds.
        time.sleep(pause)
        pull(node, site.address, trust_unsigned=True)
        times += [entry.last_used for entry in Cache(node.root).entries(remote=site.address)]
    assert times[0] < times[1]
