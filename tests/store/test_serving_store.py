"""The store of `attach` keeps to its size limit without holding up the call."""

import threading

from support.entries import make_entry
from warmpipe.store.serving import ServingStore, wait_for_prunes
from warmpipe.store.upkeep import prune


def test_a_publish_does_not_wait_for_the_prune_that_it_causes(store, monkeypatch):
    older, go_on, real = store.publish(*make_entry(payload=b"1")), threading.Event(), prune.prune
    monkeypatch.setattr(prune, "prune", lambda *a, **k: (go_on.wait(20), real(*a, **k)))
    newest = ServingStore(store.root, max_size=1).publish(*make_entry(dtype="float16"))
    assert not wait_for_prunes(0) and store.at(older.key) == older
    go_on.set()
    assert wait_for_prunes(60) and list(store.scan("")) == [newest]
