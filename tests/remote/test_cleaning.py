"""Listing, pinning, removing, pruning and repairing, in every kind of remote."""

import time

import pytest

from support.entries import make_entry
from support.fleet import find_or_build, report_uses
from support.sites import FLAT, only
from warmpipe import Cache, CacheMiss, UsageError
from warmpipe.lookup import Caches
from warmpipe.remote import remote_paths
from warmpipe.remote.sync.commands import pull, push
from warmpipe.remote.upkeep import removal


def ids(entries):
    return {entry.id for entry in entries}


@pytest.fixture
def entries(site, builder, key):
    """Two revisions that share all their blobs, and another model."""
    fields = [{}, {"revision": "r2"}, {"model": "acme/big", "dtype": "float16"}]
    made = [builder.publish(*make_entry(**each)) for each in fields]
    push(builder, site.address, sign_key=key)
    return made


@pytest.fixture
def admin(tmp_path):
    """A cache that holds nothing."""
    return Cache(tmp_path / "admin")


def test_rm_takes_ids_and_models_and_frees_what_nothing_needs(site, entries, admin, node, key):
    first, second, big = entries
    before = site.all_files()
    planned = admin.remove("ACME/big", first.id[:9], remote=site.address, dry_run=True)
    with pytest.raises(CacheMiss, match="Did you mean 'acme/big'"):
        admin.remove(first.id, "acme/bug", remote=site.address)
    assert site.all_files() == before

    done = admin.remove("acme/big", first.id[:9], remote=site.address)
    assert ids(planned.removed) == ids(done.removed) == {first.id, big.id}
    freed = big.blobs["package"].size + big.blobs["structure"].size
    assert planned.freed_bytes == done.freed_bytes == freed
    assert (done.kept_bytes, done.leftovers) == (second.size_bytes, 0)
    assert len(site.files) == 1 + 3 + 1
    assert ids(pull(node, site.address, trust_keys=f"{key}.pub").transferred) == {second.id}
    assert not admin.dir.exists()


def test_pins_hold(site, entries, builder, admin):
    first, second, big = entries
    assert admin.pin(first.id[:9], remote=site.address) == [first.id]
    Cache(builder.root).pin(big.id)
    assert ids(Cache(builder.root).prune(all=True, remote=site.address, dry_run=True).removed) == {
        second.id
    }
    push(builder, site.address)  # Now everyone sees that pin.
    assert ids(admin.entries(filters=["pinned=true"], remote=site.address)) == {first.id, big.id}
    with pytest.raises(UsageError, match="cachectl unpin --remote"):
        admin.remove("acme/tiny", remote=site.address)
    assert ids(admin.prune(all=True, remote=site.address).removed) == {second.id}

    admin.unpin(first.id, big.id, remote=site.address)
    assert ids(admin.prune(all=True, remote=site.address).removed) == {first.id, big.id}
    assert site.files == {}


def test_prune_takes_filters_and_a_size(site, entries, admin):
    assert admin.prune(remote=site.address).removed == []
    assert admin.prune(filters=["diffusers<0.43"], remote=site.address).removed == []
    assert ids(admin.prune(filters=["dtype=fp16"], remote=site.address).removed) == {entries[2].id}
    assert admin.prune(max_size="1MB", remote=site.address).removed == []
    assert len(admin.prune(max_size=1, remote=site.address).removed) == 2


@only("folder", *FLAT)
def test_what_nodes_ask_for_is_not_pruned(site, builder, node, admin):
    many = [builder.publish(*make_entry(model="acme/many", component=name)) for name in "abcde"]
    fetched, idle = (builder.publish(*make_entry(dtype=name)) for name in ("float32", "float16"))
    push(builder, site.address)
    pull(node, site.address, model="acme/many", trust_unsigned=True)
    time.sleep(2.5)  # Some stores keep whole seconds.
    since = time.time() - 1.2
    assert not pull(node, site.address, model="acme/many", trust_unsigned=True).transferred
    caches = Caches.open(node, remotes=[site.address], trust_unsigned=True)
    assert not find_or_build(caches, waits=False)[0]
    report_uses(caches)

    recent = [e for e in admin.entries(remote=site.address) if e.last_used.timestamp() > since]
    assert ids(recent) == ids([*many, fetched])
    total = admin.prune(remote=site.address).kept_bytes
    assert ids(admin.prune(max_size=total - 1, remote=site.address).removed) == {idle.id}
    assert admin.prune(older_than="1h", remote=site.address).removed == []


@only("hub")
@pytest.mark.parametrize("rule", [{"older_than": "0s"}, {"filters": ["accessed>0s"]}])
def test_a_repo_is_not_pruned_by_a_use_that_it_cannot_know(rule, site, entries, admin):
    with pytest.raises(UsageError, match=r"notes no use.*created>90d"):
        admin.prune(remote=site.address, **rule)
    assert len(admin.entries(remote=site.address)) == 3


@only("hub")
@pytest.mark.parametrize("landed", [False, True])
def test_a_removal_that_meets_a_failure_is_finished(landed, site, entries, admin):
    site.server.fail("commit", 503, landed=landed)
    assert ids(admin.remove("acme/tiny", remote=site.address).removed) == ids(entries[:2])
    assert len(site.files) == 1 + 3 + 1


@only("hub")
@pytest.mark.parametrize("skipped", range(2))
def test_a_push_during_a_prune_keeps_its_blobs(skipped, site, builder, node, admin, key):
    builder.publish(*make_entry())
    push(builder, site.address, sign_key=key)
    late = node.publish(*make_entry(revision="r2"))
    site.server.intercept("commit", lambda answer: answer(), times=skipped)
    site.server.intercept(
        "commit", lambda answer: (push(node, site.address, sign_key=key), answer())[1]
    )
    admin.prune(filters=["revision=r1"], remote=site.address)
    assert ids(admin.entries(remote=site.address)) == {late.id}
    assert admin.verify(remote=site.address).problems == []


@only("s3")
def test_what_a_killed_prune_of_an_earlier_release_left_stays_whole(
    site, entries, admin, node, monkeypatch
):
    before = site.files
    blob, stray = remote_paths.blob(entries[0].blobs["package"]), f"v1/blobs/00/{'0' * 64}"
    site.change({blob: None, f"{blob}.doomed": before[blob], stray: b"x", "v1/blobs/notes": b"y"})
    assert len(pull(node, site.address, trust_unsigned=True).transferred) == 3
    admin.prune(remote=site.address)
    before[f"{blob}.doomed"] = before.pop(blob)
    assert site.files == before | {stray: b"x", "v1/blobs/notes": b"y"}  # A writer's, maybe.
    monkeypatch.setattr(removal, "GRACE_SECONDS", -5)
    assert admin.prune(remote=site.address).leftovers == 1
    assert site.files == before | {"v1/blobs/notes": b"y"}


@pytest.mark.parametrize("has_copy", [True, False])
@pytest.mark.parametrize("part", ["blob", "manifest"])
def test_verify_finds_wrong_bytes_and_repairs(part, has_copy, site, entries, builder, admin):
    big, before = entries[2], site.files
    path = remote_paths.blob(big.blobs["package"])
    path = path if part == "blob" else remote_paths.manifest(big.key)
    site.change({path: before[path][::-1]})
    cache = Cache(builder.root) if has_copy else admin

    found = cache.verify(remote=site.address)
    assert (found.ok, found.entries, [each.id for each in found.problems]) == (False, 3, [big.id])
    [mended] = cache.verify(remote=site.address, repair=True).problems
    assert mended.repaired and ("restored" if has_copy else "removed") in mended.reason
    assert cache.verify(remote=site.address).problems == []
    assert len(push(builder, site.address).transferred) == (0 if has_copy else 1)
    assert site.files == before


@only("folder")
def test_a_push_goes_on_without_an_entry_that_is_pruned_meanwhile(site, builder, warnings_logged):
    going, staying = (builder.publish(*make_entry(dtype=name)) for name in ("float32", "float16"))

    def prune_once(done, total):
        if builder.at(going.key):
            Cache(builder.root).remove(going.id)

    report = push(builder, site.address, trust_unsigned=True, progress=prune_once)
    assert ids(report.transferred) == {staying.id}
    assert warnings_logged() == [f"entry {going.id[:8]} was removed during the push"]
