import os
import random
import shutil

import pytest
from msgspec.structs import replace

from support.entries import make_entry, make_key
from support.fleet import find_or_build
from support.folders import add, package_file
from warmpipe.errors import CorruptArtifact
from warmpipe.keys.manifest import BLOB_ROLES, MAX_MANIFEST_BYTES, BlobRef, Manifest


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def make_fifo(path):
    path.unlink()
    os.mkfifo(path)


def make_folder(path):
    path.unlink()
    path.mkdir()


def make_loop(path):
    path.unlink()
    path.symlink_to(path)


DAMAGE = {
    "flipped": flip,
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path: os.truncate(path, 0),
    "huge": lambda path: os.truncate(path, 1 << 36),
    "removed": os.unlink,
    "fifo": make_fifo,
    "folder": make_folder,
    "loop": make_loop,
}


def file_of(store, manifest, role):
    if role == "manifest":
        return store.tree.manifest(manifest.key)
    return store.tree.blob(manifest.blobs[role].digest)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("role", ["manifest", *BLOB_ROLES])
def test_any_damaged_file_is_a_miss_with_a_reason_and_is_rebuilt_once(store, cache, role, damage):
    manifest = add(store)
    DAMAGE[damage](file_of(store, manifest, role))
    if (role, damage) == ("manifest", "removed"):
        assert store.at(manifest.key) is None
    else:
        with pytest.raises(CorruptArtifact, match=f"{manifest.id[:8]}.* is (damaged: .+|missing)"):
            store.read(store.at(manifest.key))
        assert [problem.id for problem in cache.verify().problems] == [manifest.id]
    assert [find_or_build(store)[0] for _ in range(3)] == [True, False, False]
    assert cache.verify(repair=True).ok
    assert find_or_build(store)[0] is False


def test_no_flipped_bit_of_a_manifest_goes_unseen():
    data, generator = make_entry()[0].encode(), random.Random(4)
    for position in range(len(data)):
        changed = bytearray(data)
        changed[position] ^= 1 << generator.randrange(8)
        with pytest.raises(CorruptArtifact):
            Manifest.decode(bytes(changed))


@pytest.mark.parametrize(
    "content",
    [b"[" * 100_000, b" " * (MAX_MANIFEST_BYTES + 1), b"\xff\xfe", b'{"\\u001b[2J": 1}'],
    ids=["deep", "large", "binary", "escape"],
)
def test_a_bad_manifest_is_reported_and_stops_nothing(store, cache, caplog, content):
    good, bad = add(store), add(store, revision="r2")
    store.tree.manifest(bad.key).write_bytes(content)
    reports = []
    assert list(store.scan("", on_damage=reports.append)) == [good]
    assert [str(report).isprintable() for report in reports] == [True]
    assert [entry.id for entry in cache.entries()] == [good.id]
    assert f"entry {bad.id[:8]} is damaged" in caplog.text
    cache.remove(bad.id[:12])
    assert cache.verify().ok


def test_no_path_is_taken_from_a_manifest(store):
    manifest = add(store)
    blobs = {**manifest.blobs, "package": BlobRef("../" * 18 + "etc/passwd", 1)}
    forged = replace(manifest, blobs=blobs).sealed()
    store.tree.manifest(manifest.key).write_bytes(forged.encode())
    with pytest.raises(CorruptArtifact, match="malformed"):
        store.at(manifest.key)


def test_a_sound_manifest_in_anothers_place_is_not_served(store):
    half, full = add(store, dtype="float16"), add(store)
    shutil.copy(store.tree.manifest(half.key), store.tree.manifest(full.key))
    with pytest.raises(CorruptArtifact, match="another entry's place"):
        store.at(full.key)


def test_setting_aside_keeps_the_evidence_the_pin_and_sound_blobs(store, cache):
    manifest, neighbour = add(store), add(store, shape=(2,))
    cache.pin(manifest.id)
    flip(package_file(store, manifest))
    store.set_aside(manifest)
    assert store.at(manifest.key) is None
    assert len(list(store.tree.damaged.iterdir())) == 2
    assert store.read(neighbour)
    assert store.describe(add(store)).pinned


def test_a_late_reader_does_not_set_the_rebuilt_entry_aside(store):
    old = add(store, payload=b"old")
    flip(package_file(store, old))
    new = add(store, payload=b"new")
    store.set_aside(old)
    assert store.at(make_key()) == new != old


def test_publishing_mends_a_shared_blob(store, cache):
    first = add(store)
    flip(package_file(store, first))
    add(store, revision="r2")
    assert cache.verify().problems == []


def test_repair_sets_aside_what_is_damaged_and_no_more(store, cache):
    good, *bad = (add(store, shape=(size,)) for size in range(4))
    flip(package_file(store, bad[0]))
    flip(store.tree.manifest(bad[1].key))
    store.tree.manifest(bad[2].key).unlink()
    flip(package_file(store, bad[2]))
    report = cache.verify()
    assert not report.ok
    assert {problem.id for problem in report.problems} == {bad[0].id, bad[1].id, None}
    assert cache.verify(repair=True).ok
    assert cache.verify().problems == []
    assert list(store.scan("")) == [good]
