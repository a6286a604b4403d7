import json
import os
from datetime import timedelta
from unittest import mock

import pytest
from msgspec.structs import replace

from support.entries import make_entry
from support.folders import add, age, package_file, snapshot
from support.schemas import validate_cache
from warmpipe.errors import CacheMiss, UsageError
from warmpipe.keys.manifest import Manifest
from warmpipe.store import Store
from warmpipe.store.contents import manifests, usage
from warmpipe.store.upkeep import plans


def add_10kb(store, days, **fields):
    payload = bytes([days]) * 10_000
    return add(store, shape=(days,), payload=payload, days_unused=days, **fields)


def days_left(store):
    return sorted(manifest.key.call.tensors["sample"].shape[0] for manifest in store.scan(""))


@pytest.mark.parametrize(
    ("rules", "left"),
    [
        ({}, [1, 10, 20, 40]),
        ({"max_size": "25 kB"}, [1, 10]),
        ({"max_size": 0}, []),
        ({"older_than": "2 weeks"}, [1, 10]),
        ({"older_than": timedelta(days=30)}, [1, 10, 20]),
        ({"older_than": "30d", "max_size": "15kB"}, [1]),
        ({"filters": ["torch_version<2.13"]}, [10, 40]),
        ({"filters": "torch_version<2.13", "older_than": "5d"}, [1, 10, 40]),
        ({"filters": ["torch_version<2.13"], "max_size": "35kB"}, [1, 10, 40]),
        ({"all": True}, []),
    ],
)
def test_what_goes(store, cache, rules, left):
    for days, version in ((20, "2.9.1"), (1, "2.11.0"), (40, "2.13.0"), (10, "2.13.0")):
        add_10kb(store, days, torch_version=version)
    before = snapshot(store.root)
    planned = cache.prune(**rules, dry_run=True)
    assert snapshot(store.root) == before
    done = cache.prune(**rules)
    assert (done.removed, done.freed_bytes) == (planned.removed, planned.freed_bytes)
    assert days_left(store) == left
    assert done.kept_bytes == sum(path.stat().st_size for path in store.tree.blobs.glob("*/*"))
    assert cache.verify().ok


def test_a_use_saves_an_entry(store, cache):
    add_10kb(store, 1)
    store.touch(add_10kb(store, 9))
    cache.prune(max_size="15kB")
    assert days_left(store) == [9]


def test_all_takes_no_other_rule(cache):
    with pytest.raises(UsageError, match="can't be combined"):
        cache.prune(all=True, filters=["dtype=float16"])


def test_a_pinned_entry_stays_until_it_is_unpinned(store, cache):
    kept, other = add_10kb(store, 9), add_10kb(store, 1)
    assert cache.pin(kept.id[:10]) == [kept.id]
    with pytest.raises(UsageError, match=f"cachectl unpin {kept.id[:8]}"):
        cache.remove(other.id, kept.id)
    with pytest.raises(CacheMiss):
        cache.remove(other.id, "f00dfeed")
    assert days_left(store) == [1, 9]
    for rules in ({"max_size": 0}, {"older_than": "1s"}, {"all": True}):
        cache.prune(**rules)
        assert store.read(store.at(kept.key))
    cache.unpin(kept.id[:10])
    assert [entry.id for entry in cache.remove(kept.id).removed] == [kept.id]


def test_a_shared_blob_goes_with_its_last_entry(store, cache):
    first, second = add(store), add(store, revision="r2")
    assert cache.remove(first.id).freed_bytes == 0
    assert store.read(second)
    assert cache.remove(second.id).freed_bytes == second.size_bytes
    assert [*store.tree.blobs.iterdir(), *store.tree.entries.iterdir()] == []


def test_shrinking_spares_an_old_entry_whose_removal_frees_nothing(store, cache):
    shared = add_10kb(store, 9)
    store.publish(shared.adopted("r2", "acme/tuned"), {})
    add_10kb(store, 5)
    cache.prune(max_size="15kB")
    assert days_left(store) == [9, 9]


def test_a_blob_whose_manifest_may_still_come_gets_a_grace(store, cache):
    manifest = add(store)
    store.tree.manifest(manifest.key).unlink()
    cache.prune(all=True)
    assert package_file(store, manifest).exists()
    age(store.root, 1)
    assert cache.prune().freed_bytes == manifest.size_bytes
    assert not package_file(store, manifest).exists()


def test_a_blob_that_a_killed_prune_had_doomed_still_serves_and_is_restored(store, cache):
    manifest, blobs = make_entry()
    path = package_file(store, store.publish(manifest, blobs))
    path.rename(path.with_suffix(".doomed"))
    assert store.read(manifest) == blobs
    cache.remove(add(store, shape=(2,)).id)
    assert path.read_bytes() == blobs["package"]


def test_below_its_size_limit_a_cache_is_not_read_through(store):
    limited = Store(store.root, max_size=35_000)
    add_10kb(limited, 9)
    add_10kb(store, 8)  # As a writer with no limit does, or an earlier release.
    with mock.patch.object(manifests, "all_paths", side_effect=AssertionError):
        add_10kb(limited, 7)
    assert "usage" in validate_cache(store.root)
    add_10kb(limited, 6)
    assert days_left(store) == [6, 7, 8]


@pytest.mark.parametrize("noted", [b"", b"[]", b'{"00": {"size": -1}}', b"\xff"])
def test_a_damaged_note_of_the_size_is_passed_over(store, noted):
    add_10kb(store, 9)
    true = usage.measure(store.tree)
    store.tree.usage.write_bytes(noted)
    assert usage.measure(store.tree) == true
    assert true.size == sum(path.stat().st_size for path in store.tree.blobs.glob("*/*"))


def test_a_large_cache_at_its_limit_is_pruned_seldom(store, monkeypatch):
    monkeypatch.setattr("warmpipe.store.store._FEW_BLOBS", 50)
    limited = Store(store.root, max_size=100_000)
    with counting(plans, "plan_prune") as pruning:
        for number in range(130):
            add(limited, shape=(number,), payload=os.urandom(830))
            assert usage.measure(store.tree).size <= 100_000
    assert 1 <= pruning.call_count <= 7
    assert usage.measure(store.tree).size > 93_000


def test_a_size_limit_prunes_as_entries_are_added(store, cache, monkeypatch):
    monkeypatch.setenv("WARMPIPE_MAX_SIZE", "35 kB")
    limited = Store(store.root)
    cache.pin(add_10kb(limited, 9).id)
    for days in (8, 7, 6, 5):
        add_10kb(limited, days)
    assert days_left(store) == [5, 6, 9]
    add_10kb(Store(store.root, max_size=1), 4)
    assert days_left(store) == [4, 9]
    monkeypatch.setenv("WARMPIPE_MAX_SIZE", "plenty")
    with pytest.raises(UsageError, match="WARMPIPE_MAX_SIZE"):
        Store(store.root)


FOREIGN = [
    "notes.txt",
    "v1/notes.json",
    "v1/tmp/draft.tmp",
    "v1/entries/2024/01/02/diary.json",
    "v1/blobs/ab/photo.jpg",
    "v1/blobs/ab/.nfs000000000001",
    f"v1/blobs/ab/{'c' * 64}",
    "v1/locks/door.lock",
    "v1/used/cars",
    "v1/damaged/vase",
]


def furnish(home):
    for name in FOREIGN:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("mine")
    (home / "v1/entries/empty").mkdir()
    age(home, 400)


def test_a_home_folder_is_left_exactly_as_it_is(store, cache):
    furnish(store.root)
    before = snapshot(store.root)
    cache.prune(all=True)
    cache.verify(repair=True)
    assert snapshot(store.root) == before


def test_other_files_and_links_in_a_cache_are_left_alone(store, cache, tmp_path):
    furnish(store.root)
    elsewhere = Store(tmp_path / "elsewhere")
    theirs = add(elsewhere, class_name="Theirs")
    for target in (
        elsewhere.tree.entries / theirs.key.folder[:16],
        package_file(elsewhere, theirs).parent,
    ):
        (store.root / target.relative_to(elsewhere.root)).symlink_to(target)
    age(elsewhere.root, 400)
    before = snapshot(elsewhere.root)
    add(store)
    assert len(cache.prune(all=True).removed) == 1
    assert all((store.root / name).exists() for name in [*FOREIGN, "v1/entries/empty"])
    assert snapshot(elsewhere.root) == before


@pytest.fixture
def many(store):
    """The ids of 300 entries, each in a slot of its own."""
    entries = [make_entry(shape=(size,), payload=b"shared")[0] for size in range(300)]
    add(store, shape=(0,), payload=b"shared")
    for each in entries:
        store.tree.write(store.tree.manifest(each.key), each.encode(), durable=False)
    return [each.id for each in entries]


def counting(owner, name):
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


def test_rm_decodes_only_its_own_entry_and_lists_each_slot_twice(store, cache, many):
    own = add(store, shape=(1, 1))
    planned = cache.remove(own.id, dry_run=True)
    with counting(Manifest, "decode") as decode, counting(os, "scandir") as listing:
        done = cache.remove(own.id[:12])
    assert decode.call_count == 1
    assert listing.call_count < 2.5 * len(many)
    assert done == replace(planned, dry_run=False)
    assert (done.freed_bytes, done.leftovers) == (own.blobs["package"].size, 0)
    assert done.kept_bytes == sum(path.stat().st_size for path in store.tree.blobs.glob("*/*"))
    assert not store.tree.manifest(own.key).parent.exists()
    assert cache.verify().ok


@pytest.mark.parametrize(("action", "decoded"), [("pin", 0), ("unpin", 0), ("remove", 100)])
def test_an_id_is_not_compared_with_every_entry(cache, many, action, decoded):
    with counting(manifests, "id_of") as looked_at, counting(Manifest, "decode") as decode:
        getattr(cache, action)(*(entry_id[:12] for entry_id in many[:100]))
    assert looked_at.call_count < 3 * len(many)
    assert decode.call_count == decoded


def test_push_lists_the_cache_once_for_all_its_ids(cache, many, tmp_path):
    with counting(os, "scandir") as listing:
        report = cache.push(tmp_path / "share", many[:20], dry_run=True)
    assert {entry.id for entry in report.transferred} == set(many[:20])
    assert listing.call_count < 2 * len(many)


def test_pins_are_synced_together(cache, many):
    cache.pin(many[49])
    with counting(os, "fsync") as sync:
        cache.pin(*many[:50])
    assert sync.call_count == 2  # The last new pin, and the folder.
    assert {entry.id for entry in cache.entries(filters="pinned=true")} == set(many[:50])


def test_whole_ids_are_unpinned_without_listing_the_entries(cache, many):
    cache.pin(*many[:2])
    with counting(os, "scandir") as listing:
        assert cache.unpin(*many[:2]) == many[:2]
    assert listing.call_count < 10


def test_a_prefix_of_several_ids_is_refused(cache, many):
    with pytest.raises(UsageError, match="starts several ids"):
        cache.remove(many[0], " A ")


def test_rm_spares_the_blobs_of_a_manifest_that_is_spelled_another_way(store, cache):
    first, second = add(store), add(store, revision="r2")
    digest = second.blobs["package"].digest
    text = json.dumps(json.loads(second.encode()), indent=2)
    escaped = text.replace(digest, f"\\u{ord(digest[0]):04x}{digest[1:]}")
    store.tree.manifest(second.key).write_text(escaped)
    assert cache.remove(first.id).freed_bytes == 0
    assert store.read(store.at(second.key))


def test_rm_of_a_damaged_entry_frees_its_old_blobs(store, cache):
    manifest = add(store)
    store.tree.manifest(manifest.key).write_text("{")
    age(store.root, 1)
    report = cache.remove(manifest.id)
    assert (report.removed, report.leftovers, report.freed_bytes) == ([], 4, manifest.size_bytes)
    assert [*store.tree.blobs.iterdir(), *store.tree.entries.iterdir()] == []
