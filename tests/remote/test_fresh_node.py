"""A node with an empty cache fetches a model's graphs together, with few requests."""

import threading

import pytest
from msgspec.structs import replace

from support.entries import CPU, make_entry
from support.fleet import find_or_build, report_uses
from support.logs import end_logs
from support.sites import SERVERS, only
from warmpipe import Cache
from warmpipe.lookup import Caches
from warmpipe.remote import remote_paths
from warmpipe.remote.reading import shortlists
from warmpipe.remote.sync import noting_uses, prefetch
from warmpipe.remote.sync.commands import push
from warmpipe.remote.trust import signing, signing_keys
from warmpipe.system import background

SIZES = [(1, 4, 8, side) for side in range(1, 7)]


@pytest.fixture
def graphs(site, builder, key):
    made = [builder.publish(*make_entry(shape=shape)) for shape in SIZES]
    push(builder, site.address, sign_key=key)
    if site.server:
        site.server.requests.clear()
    return made


@pytest.fixture
def caches(site, node, key):
    return Caches.open(node, remotes=[site.address], trust_keys=[f"{key}.pub"])


def fetch_ahead(caches, model="acme/tiny", cpu=CPU):
    prefetch.start(caches.store, caches.remotes, model, cpu)
    assert background.wait([prefetch.work], 60)
    return {manifest.id for manifest in caches.store.scan("")}


def serve(caches, shapes=SIZES, **fields):
    """Whether each graph had to be built."""
    return [find_or_build(caches, waits=False, shape=s, **fields)[0] for s in shapes]


@only(*SERVERS)
@pytest.mark.parametrize("is_ahead", [True, False])
def test_a_graph_costs_at_most_four_requests(is_ahead, site, graphs, caches):
    if is_ahead:
        assert fetch_ahead(caches) == {each.id for each in graphs}
    assert serve(caches) == [False] * 6
    report_uses(caches)
    print(site.address, is_ahead, len(site.server.requests))
    assert len(site.server.requests) <= 4 * 6


@only("hub")
def test_all_the_downloads_are_under_way_together(site, graphs, caches):
    together = threading.Barrier(6, timeout=60)
    site.server.intercept("download", lambda answer: (together.wait(), answer())[1], times=6)
    assert len(fetch_ahead(caches)) == 6 and not together.broken


@only("hub")
def test_a_call_that_overtakes_the_prefetch_downloads_nothing_twice(site, graphs, caches):
    prefetch.start(caches.store, caches.remotes, "acme/tiny", CPU)
    assert serve(caches) == [False] * 6
    assert background.wait([prefetch.work], 60)
    assert len(site.server.seen("download")) == 6 and len(site.server.requests) <= 4 * 6


@only("hub")
def test_only_a_fresh_node_fetches_and_only_what_runs_there(site, graphs, caches, monkeypatch):
    assert fetch_ahead(caches, "acme/other") == set()
    assert fetch_ahead(caches, cpu=replace(CPU, torch_version="2.8.0")) == set()
    monkeypatch.setattr(prefetch, "MAX_GRAPHS", 2)
    assert len(fetch_ahead(caches)) == 2
    site.server.requests.clear()
    assert len(fetch_ahead(caches)) == 2 and site.server.requests == []


@only("hub")
@pytest.mark.parametrize("state", ["missing", "junk", "forged", "stale"])
def test_a_shortlist_is_only_a_hint(state, site, graphs, caches, key):
    evil, blobs = make_entry(shape=SIZES[0], payload=b"evil")
    signer = signing_keys.read_private(key)
    signature = signing.sign(evil if state == "stale" else graphs[0], signer)
    offered = shortlists.encode([shortlists.Row(evil, [signature], b"")])
    data = {"missing": None, "junk": b"[[["}.get(state, offered)
    site.change(dict.fromkeys(shortlists.naming(evil), data))
    if state == "forged":
        site.change({remote_paths.blob(evil.blobs["package"]): blobs["package"]})
    assert fetch_ahead(caches) == set()
    assert serve(caches, SIZES[:1]) == [False] and caches.store.at(evil.key) == graphs[0]


@only("hub")
def test_a_removal_leaves_the_shortlists_and_a_push_mends_them(site, graphs, builder, caches, key):
    twin = builder.publish(*make_entry(shape=SIZES[0], revision="r2"))  # It keeps the blobs there.
    site.change(dict.fromkeys(shortlists.naming(twin)))
    push(builder, site.address, sign_key=key)
    Cache(builder.root).remove(graphs[0].id, remote=site.address)
    offered = {offer.manifest.id for offer in caches.remotes[0].offers_of_model("acme/tiny")}
    assert offered == {each.id for each in (twin, *graphs[1:])}


@only("s3")
def test_a_node_that_serves_from_its_own_cache_records_that_daily(
    site, graphs, node, key, monkeypatch
):
    def start():
        caches = Caches.open(node, remotes=[site.address], trust_keys=[f"{key}.pub"])
        assert serve(caches, SIZES[:1], revision="a fine-tune") == [False]
        return caches

    def forget():
        site.change({name: None for name in site.all_files() if name.startswith("v1/used/")})

    record = f"v1/used/{graphs[0].graph}"
    report_uses(start())
    assert record in site.all_files()
    forget()
    site.server.requests.clear()
    end_logs()
    report_uses(running := start())
    assert site.server.requests == []

    monkeypatch.setattr(noting_uses, "EVERY_SECONDS", 0)
    running.note_use(graphs[0])  # A call on another day.
    report_uses(running)
    assert record in site.all_files()


@only("hub")
def test_a_prefetch_that_fails_does_not_rest_the_remote(site, graphs, caches):
    site.server.fail("resolve", 400, matching=shortlists.of_model("acme/tiny"))
    assert fetch_ahead(caches) == set()
    assert serve(caches, SIZES[:1]) == [False]


@only("hub")
def test_a_prefetch_downloads_a_shared_blob_once(site, graphs, caches):
    assert len(fetch_ahead(caches)) == 6
    assert len(site.server.seen("resolve", graphs[0].blobs["structure"].digest)) == 1


@only("hub")
def test_a_large_cache_fetches_nothing_that_it_has(site, graphs, caches, monkeypatch):
    fetch_ahead(caches)
    monkeypatch.setattr(prefetch, "_MANIFESTS_READ", 0)
    site.server.requests.clear()
    fetch_ahead(caches)
    assert site.server.seen("resolve", "blobs") == []
