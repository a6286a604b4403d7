"""Graphs that an earlier or a later release has built."""

import json

import pytest
import torch
from msgspec.structs import replace

import warmpipe
from support import scripts
from support.graphs import copy_of_nets_graph
from support.modules import inputs, net
from support.twins import Twins
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.recipe import RecipeKey
from warmpipe.store import Store

pytestmark = pytest.mark.compiles

RELEASED_OPTIONS = {"compiler": "aotinductor", "weights": "inputs"}


@pytest.fixture
def rewritten(shared_cache, tmp_path):
    def rewritten(version=None, **fields):
        """The graph with a released recipe, which lacks oneDNN."""
        manifest = copy_of_nets_graph(shared_cache, tmp_path / "source")
        blobs, key = Store(tmp_path / "source").read(manifest), manifest.key
        blobs["interface"] = json.dumps(json.loads(blobs["interface"]) | fields).encode()
        key = replace(key, recipe=RecipeKey(version or 2, RELEASED_OPTIONS))
        other = Manifest.create(key, blobs, model="net", build_seconds=1)
        return warmpipe.Cache(tmp_path / "cache"), Store(tmp_path / "cache").publish(other, blobs)

    return rewritten


def test_an_earlier_releases_graph_stays_and_does_not_serve(rewritten, tmp_path):
    cache, old = rewritten(version=1)
    why = r"(?s)An earlier release.*may give wrong results.*`cachectl build"
    module = net()
    warmpipe.attach(module, cache_dir=cache.dir, on_miss="raise")
    with pytest.raises(warmpipe.ArtifactMismatch, match=why):
        module(*inputs())
    with pytest.raises(warmpipe.ArtifactMismatch, match=why):
        warmpipe.load_pipe(net(), cache.dir)
    with pytest.raises(warmpipe.ArtifactMismatch, match=why):
        cache.load(old.id, net())
    cache.pin(old.id)
    scripts.cachectl("push", tmp_path / "remote", "--cache-dir", cache.dir)
    assert [entry.id for entry in warmpipe.Cache(tmp_path / "remote").entries()] == [old.id]
    assert cache.verify().ok
    cache.unpin(old.id)
    assert [entry.id for entry in cache.prune(all=True).removed] == [old.id]


def test_a_later_releases_interface_is_passed_over_and_left_alone(rewritten, warnings_logged):
    cache, newer = rewritten(ranks=2)
    Twins(net, lambda m: m(*inputs()), cache_dir=cache.dir, on_miss="eager").agree(eager=True)
    assert "a newer release" in warnings_logged()[0]
    assert [entry.id for entry in cache.entries()] == [newer.id]
    assert not [*cache.dir.glob("v1/damaged/*")]


def served_by(folder, **options):
    twins = Twins(net, lambda m: m(*inputs()), on_miss="raise", **options)
    twins.agree()
    warmpipe.save_pipe(twins.target, folder)
    (entry,) = warmpipe.Cache(folder).entries()
    return entry.id


def test_a_slower_graph_goes_on_serving(rewritten, tmp_path):
    cache, slower = rewritten()
    assert served_by(tmp_path / "a", cache_dir=cache.dir) == slower.id
    remote = {"remotes": [cache.dir], "trust_unsigned": True}
    assert served_by(tmp_path / "b", cache_dir=tmp_path / "empty", **remote) == slower.id
    assert cache.compile(net(), inputs()).id == slower.id
    module, expected = net(), net()(*inputs())
    torch.testing.assert_close(cache.load(slower.id, module)(*inputs()), expected)
    with warmpipe.load_pipe(module, cache.dir) as loaded:
        torch.testing.assert_close(module(*inputs()), expected)
    assert loaded.stats.compiled_calls == 1


def test_a_faster_graph_is_preferred(rewritten, shared_cache, tmp_path):
    cache, slower = rewritten()
    faster = copy_of_nets_graph(shared_cache, cache.dir)
    assert served_by(tmp_path / "saved", cache_dir=cache.dir) == faster.id != slower.id
