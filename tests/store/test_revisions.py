"""A server whose weights keep changing does not fill the cache, and keeps its graph."""

from support.fleet import find_or_build, report_uses
from support.folders import age
from warmpipe.lookup import Caches


def serve(caches, revisions):
    for number in revisions:
        find_or_build(caches, revision=f"fused {number}", must_store=False)


def test_a_slot_takes_only_so_many_revisions(store, cache, monkeypatch):
    monkeypatch.setattr("warmpipe.store.store.MAX_REVISIONS", 5)
    caches = Caches.open(store)
    serve(caches, range(20))
    report_uses(caches)
    assert len(cache.entries()) == 5 and cache.stats().compiles == 1
    assert len([*store.tree.used.iterdir()]) == 5 + 1


def test_a_graph_in_use_under_a_revision_with_no_entry_is_not_pruned(store, cache, monkeypatch):
    monkeypatch.setattr("warmpipe.store.store.MAX_REVISIONS", 2)
    caches = Caches.open(store)
    serve(caches, range(3))
    report_uses(caches)
    age(store.root, 30)
    caches.note_use(next(store.scan("")).adopted("fused 2", "acme/tiny"))
    report_uses(caches)
    assert cache.prune(older_than="7d").removed == []
    age(store.root, 30)
    assert len(cache.prune(older_than="7d").removed) == 2
