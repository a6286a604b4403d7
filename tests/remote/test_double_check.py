"""Nothing is deleted on a bad reply, on a missing record, or beside a push or a pin."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from support.entries import make_entry
from support.loopback import Reply
from support.sites import FLAT, only
from warmpipe import Cache, CacheMiss, RemoteError
from warmpipe.remote import remote_paths
from warmpipe.remote.backends import claims
from warmpipe.remote.sync.commands import opener, pull, push

ALWAYS = float("inf")
WIDE = pytest.mark.wide


@pytest.fixture
def admin(tmp_path):
    return Cache(tmp_path / "admin")


@pytest.fixture
def pinned(site, builder, key):
    manifest = builder.publish(*make_entry())
    Cache(builder.root).pin(manifest.id)
    push(builder, site.address, sign_key=key)
    return manifest


@pytest.fixture
def old(monkeypatch):
    """Makes every file old enough for a prune to clear, if nothing needs it."""
    monkeypatch.setattr("warmpipe.remote.upkeep.removal.GRACE_SECONDS", -5)


def route(site, verb):
    if site.address.startswith("hf://"):
        return "bucket_" * ("buckets" in site.address) + {"get": "resolve", "list": "tree"}[verb]
    return verb


@only("hub", *FLAT[1:], pytest.param("bucket", marks=[WIDE, *FLAT[0].marks]))
@pytest.mark.parametrize("times", [1, pytest.param(ALWAYS, marks=WIDE)])
@pytest.mark.parametrize("target", ["manifest", "pins", "entries"])
def test_an_empty_reply_costs_a_prune_nothing(target, times, site, pinned, admin, old):
    before = site.files
    if target == "manifest":
        site.server.spoil(route(site, "get"), lambda _: b"", matching=pinned.id, times=times)
    else:
        nothing = b"[]" if site.address.startswith("hf://") and times == 1 else b""
        site.server.spoil(route(site, "list"), lambda _: nothing, matching=target, times=times)
    with suppress(*[RemoteError] * (times > 1)):
        assert admin.prune(all=True, remote=site.address).removed == []
    assert site.files == before


@only("s3", pytest.param("hub", marks=WIDE))
@pytest.mark.parametrize("part", ["manifest", "blob"])
@pytest.mark.parametrize(
    ("spoil", "times"),
    [(lambda body: body[::-1], 1), (lambda body: body[:9], ALWAYS)],
    ids=["wrong once", "always short"],
)
def test_a_bad_reply_costs_a_repair_nothing(spoil, times, part, site, builder, admin, key):
    manifest = builder.publish(*make_entry())
    push(builder, site.address, sign_key=key)
    before, name = site.files, manifest.blobs["structure"].digest if part == "blob" else manifest.id
    site.server.spoil(route(site, "get"), spoil, matching=name, times=times)
    if times == 1:
        assert admin.verify(remote=site.address, repair=True).problems == []
    else:
        with pytest.raises(RemoteError, match="sent other ones"):
            admin.verify(remote=site.address, repair=True)
    assert site.files == before


@only("folder", "s3")
def test_a_pinned_entry_stays_even_if_it_is_damaged(site, pinned, builder, admin, old, node, key):
    site.change({remote_paths.manifest(pinned.key): b"rot"})
    before = site.files
    report = admin.verify(remote=site.address, repair=True)
    assert not report.ok and "pinned" in report.problems[0].reason
    admin.prune(all=True, remote=site.address)
    assert site.files == before
    assert Cache(builder.root).verify(remote=site.address, repair=True).ok
    assert len(pull(node, site.address, trust_keys=f"{key}.pub").transferred) == 1


def beside(site, trigger, matching, first, second):
    """Runs `second` in the middle of `first`, until it has ended or has stepped back to wait."""
    has_begun, is_waiting = threading.Event(), threading.Event()

    def act(answer):
        has_begun.set()
        assert is_waiting.wait(60)
        return answer()

    site.server.intercept(trigger, act, matching=matching)
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(claims, "sleep", lambda seconds: (is_waiting.set(), time.sleep(seconds)))
        earlier = pool.submit(first)
        assert has_begun.wait(60)
        later = pool.submit(second)
        later.add_done_callback(lambda _: is_waiting.set())
    return earlier.result(), later


@only(*FLAT[1:])
@pytest.mark.parametrize("moment", ["signatures", pytest.param("blobs", marks=WIDE)])
def test_a_push_during_a_prune_ends_whole_and_signed(moment, site, builder, node, admin, key):
    builder.publish(*make_entry())
    push(builder, site.address, sign_key=key)
    _, pushing = beside(
        *(site, "delete", moment),
        lambda: admin.prune(all=True, remote=site.address),
        lambda: push(builder, site.address, sign_key=key),
    )
    assert len(pushing.result().transferred) == 1
    assert len(pull(node, site.address, trust_keys=f"{key}.pub").transferred) == 1


@only("s3")
def test_a_prune_during_a_push_waits_for_it(site, builder, node, admin, key, old):
    manifest = builder.publish(*make_entry())
    _, pruning = beside(
        *(site, "put", manifest.id),
        lambda: push(builder, site.address, sign_key=key),
        lambda: admin.prune(remote=site.address),
    )
    assert pruning.result().leftovers == 0
    assert len(pull(node, site.address, trust_keys=f"{key}.pub").transferred) == 1


@only("s3")
def test_a_pin_that_comes_too_late_says_so(site, builder, admin):
    manifest = builder.publish(*make_entry())
    push(builder, site.address)
    _, pinning = beside(
        *(site, "delete", manifest.id),
        lambda: admin.prune(all=True, remote=site.address),
        lambda: admin.pin(manifest.id, remote=site.address),
    )
    assert isinstance(pinning.exception(), CacheMiss)


@only("folder")
def test_a_push_to_a_folder_keeps_its_prunes_out(site, builder):
    builder.publish(*make_entry())
    push(builder, site.address)
    with opener(site.address)().claimed("push"), pytest.raises(Exception, match="gave up"):
        Cache(site.root, lock_timeout=0).prune(all=True)


@only("s3")
def test_long_work_renews_its_claim_and_a_killed_one_expires(site, monkeypatch):
    monkeypatch.setattr(claims, "_RENEWALS_PER_LIFE", 3000)
    remote, hasty = opener(site.address)(), opener(site.address)()
    hasty._access = hasty._access._replace(patience=0)
    with remote.claimed("removal"):
        while not any(name.endswith(".2") for name in site.all_files()):
            time.sleep(0.05)
        with pytest.raises(RemoteError, match=r"busy .*\(removal\)"), hasty.claimed("push"):
            pass
    site.change({f"v1/locks/claims/removal.{'0' * 32}.0": b""})
    monkeypatch.setattr(claims.Claim, "check", lambda self: None)
    monkeypatch.setattr(claims, "LIFE_SECONDS", 0.5)
    monkeypatch.setattr(claims, "_RENEWALS_PER_LIFE", 0.01)
    with remote.claimed("push"):
        pass


@only("folder", "s3")
def test_an_entry_with_no_record_of_use_is_not_pruned_by_age(
    site, builder, node, admin, warnings_logged
):
    used, unknown = (builder.publish(*make_entry(dtype=name)) for name in ("float32", "float16"))
    push(builder, site.address)
    for path in site.root.rglob("*") if site.server is None else ():
        os.utime(path, (time.time() - 3600,) * 2)
    pull(node, site.address, filters=["dtype=float32"], trust_unsigned=True)
    removed = admin.prune(older_than="0s", remote=site.address).removed
    assert [each.id for each in removed] == [used.id]
    assert "no note of use for 1 of" in warnings_logged()[-1]
    removed = admin.prune(filters=["created>0s"], remote=site.address).removed
    assert [each.id for each in removed] == [unknown.id]


@only(*FLAT[1:])
def test_a_404_from_a_proxy_is_not_absence(site, pinned):
    site.server.intercept("get", lambda _: Reply(404, b"<html>Not here</html>"))
    with pytest.raises(RemoteError, match="404"):
        opener(site.address)().read(remote_paths.manifest(pinned.key), 1 << 20)
