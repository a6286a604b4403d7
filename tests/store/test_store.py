import errno
import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from support.entries import make_entry, make_key
from support.folders import add, age, package_file, snapshot, temporaries
from support.forks import failing
from warmpipe.errors import CacheMiss, CorruptArtifact, StoreError, UsageError
from warmpipe.keys.key import Request
from warmpipe.keys.manifest import Failure
from warmpipe.store import Store, files
from warmpipe.store.contents import manifests


@pytest.fixture
def opened(monkeypatch):
    """The files that are read from here on."""
    paths, read = [], files.read
    monkeypatch.setattr(files, "read", lambda path, limit: paths.append(path) or read(path, limit))
    return paths


def test_a_published_entry_is_found_in_every_way(store):
    manifest, blobs = make_entry()
    assert store.publish(manifest, blobs) == manifest
    assert store.at(manifest.key) == store.at(manifest.key, fresh=True) == manifest
    assert store.get(manifest.id[:4].upper()) == manifest
    parts = manifest.key.folder.split("/")
    for depth in range(4):
        assert list(store.scan("/".join(parts[:depth]))) == [manifest]
        assert store.get(manifest.id, near="/".join(parts[:depth])) == manifest
    assert store.read(manifest) == blobs
    assert temporaries(store.root) == []


def test_looking_creates_nothing(store, cache):
    key = make_key()
    assert store.at(key, fresh=True) is None
    assert store.nearest(Request(key)) is None
    assert [*store.scan(""), *store.failures(Request(key)), *cache.entries()] == []
    store.count("miss")
    assert cache.stats().misses == 0
    assert cache.verify(repair=True).ok
    assert cache.prune(all=True).removed == []
    assert not store.root.exists()


def test_the_first_writer_wins(store):
    first = add(store, payload=b"first")
    assert add(store, payload=b"second") == first == store.at(first.key)


def test_an_adopted_entry_needs_no_blobs_of_its_own(store):
    original = add(store)
    adopted = store.publish(original.adopted("r2", "acme/tuned"), {})
    assert adopted.id != original.id
    assert store.read(adopted) == store.read(original)


def test_blobs_that_are_not_the_manifests_are_refused(store):
    manifest, blobs = make_entry()
    with pytest.raises(CorruptArtifact, match="not the one that it names"):
        store.publish(manifest, {**blobs, "package": b"other"})
    with pytest.raises(CorruptArtifact, match="checksum"):
        store.publish(replace(manifest, label="forged"), blobs)
    assert not store.root.exists()


def test_names_that_fit_no_entry_or_several(store):
    ids = [add(store, revision=f"r{number}").id for number in range(17)]
    shared = next(each[0] for each in ids if sum(other[0] == each[0] for other in ids) > 1)
    with pytest.raises(UsageError, match="starts several ids"):
        store.get(shared)
    with pytest.raises(UsageError, match="empty"):
        store.get(" ")
    with pytest.raises(CacheMiss, match="there is no entry"):
        store.get("../../etc/passwd")
    with pytest.raises(UsageError, match="not a key's folder"):
        list(store.scan("../.."))


def test_a_hit_reads_one_manifest_however_many_revisions_there_are(store, opened):
    manifest = add(store)
    for number in range(30):
        store.publish(manifest.adopted(f"other{number}", "acme/tuned"), {})
    opened.clear()
    assert next(store.scan(manifest.key.folder)).blobs == manifest.blobs
    assert len(opened) == 1


def test_nearest_prefers_the_fewest_kinds_of_difference(store):
    add(store, class_name="Unrelated")
    request = Request(make_key())
    assert store.nearest(request) is None
    for fields in (
        {"dtype": "float16", "shape": (2,)},
        {"shape": (2,), "torch_version": "2.11.0"},
        {"padding_mode": "circular"},
        {"libc": "glibc 2.99"},
    ):
        closer = add(store, **fields)
        assert store.nearest(request) == closer


def test_nearest_reads_a_bounded_number_of_manifests(store, opened, monkeypatch):
    monkeypatch.setattr(manifests, "NEAREST_PER_GROUP", 3)
    for number in range(10):
        for fields in ({"revision": f"r{number}"}, {"shape": (number,)}, {"dtype": f"t{number}"}):
            add(store, libc="glibc 9", cpu_level="x86-64-v4", **fields)
    opened.clear()
    assert store.nearest(Request(make_key())).key.folder == make_key().folder
    assert len(opened) == 6


def test_a_read_only_store_serves_hits_and_writes_nothing(store, cache):
    manifest, blobs = make_entry()
    store.publish(manifest, blobs)
    age(store.root, 1)
    before, reader = snapshot(store.root), Store(store.root, read_only=True)
    with reader.build_lock(manifest.key):
        assert reader.read(reader.at(manifest.key)) == blobs
    reader.touch(manifest)
    reader.count("hit")
    reader.set_aside(manifest)
    reader.remember(Failure(manifest.key, "no", False))
    with pytest.raises(StoreError, match="read-only"):
        add(reader, revision="r2")
    assert cache.stats().hits == 0
    assert snapshot(store.root) == before


@pytest.mark.parametrize("operation", ["open", "read", "scandir"])
def test_a_stale_handle_is_retried(store, monkeypatch, operation):
    manifest, blobs = make_entry()
    store.publish(manifest, blobs)
    real, calls = getattr(os, operation), []

    def flaky(*args):
        calls.append(args)
        return real(*args) if len(calls) % 3 == 0 else failing(errno.ESTALE)()

    with monkeypatch.context() as patch:
        patch.setattr(os, operation, flaky)
        assert [store.read(each) for each in store.scan("")] == [blobs]
    assert len(calls) >= 3


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES, errno.ESTALE])
def test_local_trouble_is_not_damage(store, monkeypatch, code):
    manifest = add(store)
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", failing(code))
        patch.setattr(files, "_RETRY_PAUSES", (0, 0))
        with pytest.raises(StoreError, match=os.strerror(code)):
            store.read(manifest)
        store.set_aside(manifest)
    assert store.at(manifest.key) == manifest
    assert package_file(store, manifest).exists()


def test_it_works_without_hard_links_or_modes(store, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    monkeypatch.setattr(os, "fchmod", failing(errno.ENOTSUP))
    manifest, blobs = make_entry()
    with store.build_lock(manifest.key):
        store.publish(manifest, blobs)
    assert not store.tree.write(store.tree.manifest(manifest.key), b"late")
    assert store.read(store.at(manifest.key)) == blobs
    assert temporaries(store.root) == []


def test_a_file_in_the_caches_place_is_named(store):
    store.root.write_text("notes")
    with pytest.raises(StoreError, match=r"Not a directory.*WARMPIPE_CACHE_DIR"):
        add(store)


def test_a_newer_format_is_reported_and_left_alone(store, cache, caplog):
    manifest = add(store)
    store.tree.top.rename(store.root / "v2")
    age(store.root, 100)
    before = snapshot(store.root / "v2")
    assert cache.entries() == []
    assert "v2 has a newer format" in caplog.text
    assert add(store, payload=b"ours") != manifest
    assert len(cache.prune(all=True).removed) == 1
    assert snapshot(store.root / "v2") == before


def test_failures_are_remembered_until_forgotten_old_or_pruned(store, cache):
    failure = Failure(make_key(), "it has side effects", try_blocks=True)
    request = Request(make_key(revision="another"))
    for end in (
        lambda: store.forget(failure),
        lambda: age(store.tree.failures, 31),
        lambda: cache.prune(all=True),
        lambda: store.tree.failure(failure.key).write_text("{"),
    ):
        store.remember(failure)
        cache.prune()
        assert list(store.failures(request)) == [failure]
        assert list(store.failures(Request(make_key(shape=(2,))))) == []
        end()
        assert list(store.failures(request)) == []


def test_signatures_belong_to_one_manifest_and_go_with_it(store, cache):
    manifest = add(store)
    for data in (b"one", b"two", b"one"):
        store.add_signature(manifest, data)
    assert store.signatures(manifest) == [b"one", b"two"]
    assert store.signatures(make_entry(payload=b"rebuilt")[0]) == []
    cache.remove(manifest.id)
    assert list(store.tree.signatures.iterdir()) == []


def test_a_hit_imports_nothing_heavy(store):
    manifest = add(store)
    script = (
        "import sys; from warmpipe.store import Store; store = Store(sys.argv[1]);"
        "entry = store.get(sys.argv[2]); store.read(entry); store.touch(entry); store.count('hit');"
        "print(*{'torch', 'filelock', 'rich', 'click'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, store.root, manifest.id]
    assert subprocess.check_output(command, text=True).strip() == ""
