"""The index and the shortlists save requests. Nothing is lost when they are wrong or contended."""

import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.entries import make_entry
from support.fleet import find_or_build
from support.sites import FLAT, only
from warmpipe import Cache, RemoteError
from warmpipe.lookup import Caches
from warmpipe.remote import remote_paths
from warmpipe.remote.reading import shortlists
from warmpipe.remote.sync.commands import opener, pull, push
from warmpipe.store import Store

ALWAYS = float("inf")


@pytest.fixture
def admin(tmp_path):
    return Cache(tmp_path / "admin")


@pytest.fixture
def misindexed(site, builder, key, admin):
    """A pinned entry, whose row in the index names another package."""
    entries = [builder.publish(*make_entry(shape=(size,))) for size in range(1, 13)]
    push(builder, site.address, sign_key=key)
    admin.pin(entries[0].id, remote=site.address)
    rows = json.loads(gzip.decompress(site.all_files()[remote_paths.INDEX]))
    other, _ = make_entry(shape=(1,), payload=b"other")
    rows[remote_paths.manifest(other.key)][2] = json.loads(other.encode())
    site.change({remote_paths.INDEX: gzip.compress(json.dumps(rows).encode())})
    return entries[0]


def shortlisted(site):
    rows = shortlists.read(opener(site.address)(), shortlists.of_class("diffusers.UNet2DModel"))
    return {row.manifest.id for row in rows}


@only("hub", *FLAT)
def test_a_wrong_index_makes_no_prune_delete_a_pinned_package(
    site, misindexed, admin, node, key, monkeypatch
):
    monkeypatch.setattr("warmpipe.remote.upkeep.removal.GRACE_SECONDS", -5)
    assert len(admin.prune(all=True, remote=site.address).removed) == 11
    [pulled] = pull(node, site.address, trust_keys=f"{key}.pub").transferred
    assert pulled.content == misindexed.content


@only("hub", "s3")
def test_verify_reports_a_wrong_index_and_a_pull_gets_past_it(site, misindexed, admin, node, key):
    assert len(pull(node, site.address, trust_keys=f"{key}.pub").transferred) == 12
    before = site.files
    [problem] = admin.verify(remote=site.address).problems
    assert problem.id == misindexed.id and "index" in problem.reason
    assert admin.verify(remote=site.address, repair=True).ok
    assert admin.verify(remote=site.address).problems == []
    assert site.files == before and remote_paths.INDEX in site.all_files()


@only("s3", pytest.param("hub", marks=pytest.mark.wide))
def test_simultaneous_pushes_are_all_on_the_shortlist(site, key, tmp_path):
    stores = [Store(tmp_path / f"node{number}") for number in range(8)]
    ids = {store.publish(*make_entry(shape=(n + 1,))).id for n, store in enumerate(stores)}
    together = threading.Barrier(8, timeout=60)

    def once_all_have_read(answer):
        reply = answer()
        together.wait()
        return reply

    path = shortlists.of_class("diffusers.UNet2DModel")
    site.server.intercept("get", once_all_have_read, matching=path, times=8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda store: push(store, site.address, sign_key=key), stores))
    assert shortlisted(site) == ids


@only("hub")
def test_a_readme_that_fails_holds_up_no_shortlist(site, builder, admin, node, key):
    first, twin = (builder.publish(*make_entry(revision=name)) for name in ("r1", "r2"))
    site.server.fail("resolve", 400, matching="README", times=ALWAYS)
    push(builder, site.address, sign_key=key)
    assert shortlisted(site) == {first.id, twin.id}
    admin.remove(first.id, remote=site.address)
    assert shortlisted(site) == {twin.id}


@only("s3")
def test_an_entry_that_stays_on_its_shortlist_is_not_said_to_be_removed(site, builder, admin, key):
    first, _ = (builder.publish(*make_entry(revision=name)) for name in ("r1", "r2"))
    push(builder, site.address, sign_key=key)
    site.server.fail("put", 403, matching="shortlists", times=ALWAYS)
    with pytest.raises(RemoteError, match="403"):
        admin.remove(first.id, remote=site.address)
    assert len(admin.entries(remote=site.address)) == 2


@only("hub")
def test_a_node_pushes_no_graph_that_another_has_just_written_back(site, key, tmp_path):
    def start(name):
        return Caches.open(Store(tmp_path / name), write_back=site.address, sign_key=key)

    def build_elsewhere():
        assert find_or_build(start("first"))[0]
        site.server.requests.clear()

    assert find_or_build(start("second"), build_elsewhere)[0]
    assert [request.route for request in site.server.requests] == ["resolve"]
