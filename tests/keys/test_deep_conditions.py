"""A condition that is nested too deep is damage, wherever it is found."""

import json

import pytest

from support.command import Cachectl
from support.entries import make_entry, make_key
from support.folders import add
from warmpipe import Cache, CorruptArtifact
from warmpipe.keys.conditions import MAX_DEPTH
from warmpipe.keys.encoding import canonical
from warmpipe.keys.key import Request
from warmpipe.keys.manifest import Failure, Manifest
from warmpipe.keys.matching import differences
from warmpipe.store import Store

REASON = f"nested more than {MAX_DEPTH} deep"


def nested(depth, wrap=lambda inner: ["and", True, inner]):
    """A true condition."""
    condition = True
    for _ in range(depth):
        condition = wrap(condition)
    return condition


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def planted(store):
    """The id of an entry that is sound but for its depth."""
    add(store, shape=(1,))
    manifest, blobs = make_entry(conditions=[nested(900)])
    for role, ref in manifest.blobs.items():
        store.tree.write(store.tree.blob(ref.digest), blobs[role])
    store.tree.write(store.tree.manifest(manifest.key), manifest.encode())
    return manifest.id


def test_an_entry_at_the_limit_serves_and_is_shown(store):
    manifest = add(store, conditions=[nested(MAX_DEPTH)])
    assert differences(store.at(manifest.key).key, Request(make_key())) == []
    assert Cachectl(store.root)("show", manifest.id).stdout.count("True and") == MAX_DEPTH


@pytest.mark.parametrize(
    "wrap", [lambda inner: ["not", inner], lambda inner: [inner], lambda inner: {"a": inner}]
)
def test_one_past_the_limit_is_neither_written_nor_read(store, wrap):
    manifest, blobs = make_entry(conditions=[True, nested(MAX_DEPTH + 1, wrap)])
    with pytest.raises(CorruptArtifact, match=REASON):
        store.publish(manifest, blobs)
    assert not store.root.exists()
    with pytest.raises(CorruptArtifact, match=REASON):
        Manifest.decode(manifest.encode())


def test_commands_say_that_it_is_damaged(store, planted, tmp_path):
    cachectl = Cachectl(store.root)
    assert REASON in cachectl("show", planted, status=1).stderr
    assert REASON in cachectl("diff", planted, planted, status=1).stderr
    assert REASON in cachectl("list").stderr
    assert REASON in cachectl("verify", status=1).stdout
    node = tmp_path / "node"
    assert REASON in Cachectl(node)("pull", store.root, "--trust-unsigned", status=1).stderr
    assert len(Cache(node).entries()) == 1
    assert cachectl.json("rm", planted)["leftovers"] == 1


def test_a_look_up_passes_over_it(store, planted):
    damage = []
    assert list(store.scan(make_key().folder, on_damage=damage.append)) == []
    assert len(damage) == 1
    assert store.nearest(Request(make_key())).id != planted


@pytest.mark.parametrize(
    ("depth", "covers"), [(MAX_DEPTH, True), (MAX_DEPTH + 1, False), (900, False)]
)
def test_a_failure_past_the_limit_covers_no_call(store, depth, covers):
    request, key = Request(make_key()), make_key(conditions=[nested(depth)])
    store.remember(Failure(key, "it fails", False))
    (written,) = store.tree.failures.rglob("*.json")
    assert json.loads(written.read_bytes())["key"]["call"]["conditions"] == [
        covers and nested(depth)
    ]
    written.write_bytes(canonical({"key": key, "reason": "it fails", "try_blocks": False}))
    assert any(not differences(each.key, request) for each in store.failures(request)) == covers
