"""A graph that a node serves counts as in use, under any revision."""

import os
import time

import pytest

from support.entries import make_entry
from support.fleet import find_or_build, report_uses
from support.sites import only
from warmpipe import Cache
from warmpipe.lookup import Caches
from warmpipe.remote.sync.commands import pull, push
from warmpipe.store import Store


def reading(node, site):
    return Caches.open(node, remotes=[site.address], trust_unsigned=True)


@only("folder", "s3")
def test_a_graph_that_is_served_under_another_revision_is_not_pruned(site, builder, node, tmp_path):
    served, idle = (builder.publish(*make_entry(dtype=name)) for name in ("float32", "float16"))
    push(builder, site.address)
    for path in site.root.rglob("*") if site.server is None else ():
        os.utime(path, (time.time() - 3600,) * 2)
    pull(Store(tmp_path / "earlier"), site.address, trust_unsigned=True)
    pulled = time.time()
    # The node has the graph only under its own revision, as after a prune of its cache.
    node.publish(*make_entry(revision="a fine-tune"))
    time.sleep(2.5)  # Some stores keep whole seconds.
    caches = reading(node, site)
    assert not find_or_build(caches, revision="a fine-tune")[0]
    report_uses(caches)

    admin = Cache(tmp_path / "admin")
    age = time.time() - pulled - 1
    removed = admin.prune(older_than=age, remote=site.address).removed
    assert [entry.id for entry in removed] == [idle.id]
    assert [entry.id for entry in admin.entries(remote=site.address)] == [served.id]


@only("folder", "s3")
def test_a_prune_keeps_the_last_record_of_a_graph(site, builder, node, monkeypatch):
    manifest = builder.publish(*make_entry())
    push(builder, site.address)
    caches = reading(node, site)
    find_or_build(caches, revision="a fine-tune")
    report_uses(caches)
    for module in ("remote.upkeep.removal", "store.upkeep.sweep"):
        monkeypatch.setattr(f"warmpipe.{module}.GRACE_SECONDS", -5)
    Cache(node.root).prune(remote=site.address)
    records = [name for name in site.all_files() if name.startswith("v1/used/")]
    assert f"v1/used/{manifest.graph}" in records


@only("s3")
@pytest.mark.parametrize("is_same_node", [True, False])
def test_a_record_that_failed_is_sent_later(is_same_node, site, builder, node):
    builder.publish(*make_entry())
    push(builder, site.address)
    site.server.fail("put", 403, matching="used", times=float("inf"))
    caches = reading(node, site)
    find_or_build(caches)
    report_uses(caches)
    assert site.server.seen("put", "used")
    site.server._faults.clear()
    if not is_same_node:
        caches = reading(Store(node.root), site)
        find_or_build(caches)
    report_uses(caches)
    assert any(name.startswith("v1/used/") for name in site.all_files())
