"""The store of `attach` keeps to its size limit without holding up the call."""

import threading

from support.entries import make_entry
from warmpipe.lookup import Caches
from warmpipe.store import BoundedStore
from warmpipe.store.upkeep import plans


def test_a_publish_does_not_wait_for_the_prune_that_it_causes(store, monkeypatch):
    older = store.publish(*make_entry(payload=b"1"))
    go_on, real = threading.Event(), plans.plan_prune
    monkeypatch.setattr(plans, "plan_prune", lambda *args: go_on.wait(20) and real(*args))
    caches = Caches(BoundedStore(store.root, max_size=1))
    newest = caches.store.publish(*make_entry(dtype="float16"))
    assert not caches.wait(0) and store.at(older.key) == older
    go_on.set()
    assert caches.wait(60) and list(store.scan("")) == [newest]
