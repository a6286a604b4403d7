import os
import stat
import tempfile
from pathlib import Path

import filelock  # noqa: F401  # Other users may be unable to import it.
import pytest

import warmpipe.store.doctor  # noqa: F401
from support.entries import make_key
from support.fleet import find_or_build
from support.folders import add, package_file
from support.forks import Fork
from warmpipe.cache import Cache
from warmpipe.errors import StoreError
from warmpipe.keys.key import Request
from warmpipe.store import LockTimeout, Store

ALICE, BOB, TEAM = 2001, 2002, 3000

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acts as other users")


@pytest.fixture
def folder():
    """One that other users can reach, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chown(name, 0, TEAM)
        yield Path(name)


def as_user(user, function, groups=(TEAM,)):
    def run():
        os.setgroups(groups)
        os.setgid(user)
        os.setuid(user)
        os.umask(0o077)
        return function()

    return Fork(run).result()


def modes(root):
    return {stat.S_IMODE(path.stat().st_mode) for path in (root, *root.rglob("*"))}


def permissions(cache):
    return next(check for check in cache.doctor() if check.name == "permissions")


@needs_root
@pytest.mark.parametrize(("mode", "below"), [(0o2770, ""), (0o770, ""), (0o2775, "new/cache")])
def test_users_with_any_umask_share_a_groups_cache(folder, mode, below):
    folder.chmod(mode)
    store, cache = Store(folder / below), Cache(folder / below)

    def use():
        manifest = store.at(make_key())
        before = store.describe(manifest).last_used
        store.touch(manifest)
        store.count("hit")
        return store.describe(manifest).last_used > before, cache.stats().hits

    def lock():
        with pytest.raises(LockTimeout), store.build_lock(make_key(), timeout=0):
            pass

    assert as_user(ALICE, lambda: bool(add(store, days_unused=1)))
    assert as_user(BOB, use) == (True, 1)
    assert as_user(BOB, lambda: find_or_build(store, revision="r2"))[0]
    with store.build_lock(make_key()):
        as_user(ALICE, lock)
    assert as_user(ALICE, lambda: permissions(cache).detail) == f"writable by group {TEAM}"
    assert as_user(ALICE, lambda: len(cache.prune(all=True).removed)) == 2
    assert list(store.tree.blobs.iterdir()) == []


@needs_root
def test_a_cache_that_a_user_cannot_write_serves_hits(folder):
    folder.chmod(0o755)
    store = Store(folder)
    _, package = find_or_build(store)

    def use():
        store.touch(store.at(make_key()))
        with pytest.raises(StoreError, match=r"Permission denied.*WARMPIPE_CACHE_DIR"):
            find_or_build(store, shape=(2,))
        return find_or_build(store), permissions(Cache(folder)).status

    assert as_user(BOB, use) == ((False, package), "warning")


@needs_root
def test_a_file_that_a_user_cannot_read_condemns_nothing(folder):
    folder.chmod(0o2770)
    store, cache = Store(folder), Cache(folder)
    hidden, visible = add(store), add(store, shape=(2,))
    store.tree.manifest(hidden.key).chmod(0o600)

    def tidy():
        with pytest.raises(StoreError, match="Permission denied"):
            cache.prune(all=True)
        assert not cache.verify(repair=True).ok
        assert permissions(cache).status == "error"
        return [entry.id for entry in cache.entries()]

    assert as_user(BOB, tidy) == [visible.id]
    assert store.read(store.at(hidden.key))


@needs_root
def test_an_owner_outside_the_group_does_not_open_the_cache_to_their_own(folder):
    os.chown(folder, ALICE, TEAM)
    folder.chmod(0o770)
    manifest = as_user(ALICE, lambda: add(Store(folder)).id, groups=())
    assert modes(folder / "v1") & {0o660, 0o770, 0o2770} == set()
    assert Store(folder).get(manifest)


@needs_root
def test_what_root_adds_to_a_private_cache_is_its_owners(folder):
    os.chown(folder, ALICE, ALICE)
    store = Store(folder)
    _, package = find_or_build(store)
    assert as_user(ALICE, lambda: find_or_build(store)) == (False, package)
    assert as_user(ALICE, lambda: len(Cache(folder).prune(all=True).removed)) == 1


@pytest.mark.parametrize(
    ("existing", "umask", "expected"),
    [(0o700, 0, {0o700, 0o600}), (None, 0o077, {0o700, 0o600}), (None, 0, {0o755, 0o644})],
)
def test_a_private_cache_stays_private(store, existing, umask, expected):
    def build():
        os.umask(umask)
        if existing:
            store.root.mkdir(existing)
        find_or_build(store)

    Fork(build).result()
    assert modes(store.root) == expected


@pytest.mark.parametrize("part", ["", "v1", "v1/entries", "v1/blobs"])
def test_a_cache_that_anyone_can_write_is_refused(store, cache, monkeypatch, part):
    manifest = add(store)
    (store.root / part).chmod(0o777)
    for use in (
        store.check_access,
        lambda: store.at(manifest.key),
        lambda: list(store.scan("")),
        lambda: store.get(manifest.id),
        lambda: store.nearest(Request(manifest.key)),
        lambda: Store(store.root, read_only=True).read(manifest),
        lambda: add(store, revision="r2"),
        lambda: store.build_lock(manifest.key),
        cache.entries,
    ):
        with pytest.raises(StoreError, match=r"chmod -R o-w.*WARMPIPE_ALLOW_WORLD_WRITABLE=1"):
            use()
    assert permissions(cache).status == "error"
    monkeypatch.setenv("WARMPIPE_ALLOW_WORLD_WRITABLE", "1")
    assert store.read(manifest)["package"] == package_file(store, manifest).read_bytes()
