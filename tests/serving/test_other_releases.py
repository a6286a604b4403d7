"""Graphs that an earlier or a later release has built."""

import json
import subprocess

import pytest
import torch
from msgspec.structs import replace

import warmpipe
from support import models, scripts
from support.graphs import copy_of_nets_graph
from support.keys import Watcher
from support.modules import inputs, net, stack, stack_input
from support.twins import Twins
from warmpipe.graph.device.machine import build_target
from warmpipe.keys import parts_entry, retired
from warmpipe.keys.key import ModelKey
from warmpipe.keys.manifest import Found, Manifest
from warmpipe.keys.recipe import RecipeKey
from warmpipe.serving.misses.graphs import LoadedGraphs
from warmpipe.serving.options import AttachOptions
from warmpipe.serving.stats import Reporter
from warmpipe.store import Store

pytestmark = pytest.mark.compiles

RELEASE = "aeeb06b"
RELEASED_OPTIONS = {"compiler": "aotinductor", "weights": "inputs"}


@pytest.fixture
def rewritten(shared_cache, tmp_path):
    def rewritten(version=None, *, without_mark=False, **fields):
        """The graph with a released recipe, which lacks oneDNN."""
        manifest = copy_of_nets_graph(shared_cache, tmp_path / "source")
        blobs, key = Store(tmp_path / "source").read(manifest), manifest.key
        blobs["interface"] = json.dumps(json.loads(blobs["interface"]) | fields).encode()
        key = replace(key, recipe=RecipeKey(version or 2, RELEASED_OPTIONS))
        if without_mark:
            key.call.conditions.remove(retired.MARK)
        other = Manifest.create(key, blobs, model="net", build_seconds=1)
        return warmpipe.Cache(tmp_path / "cache"), Store(tmp_path / "cache").publish(other, blobs)

    return rewritten


@pytest.mark.parametrize("release", [{"version": 1}, {"without_mark": True}])
def test_an_earlier_releases_graph_stays_and_does_not_serve(release, rewritten, tmp_path):
    cache, old = rewritten(**release)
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
    remote = {"remotes": [tmp_path / "remote"], "trust_unsigned": True, "on_miss": "eager"}
    Twins(net, lambda m: m(*inputs()), cache_dir=tmp_path / "empty", **remote).agree(eager=True)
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


def test_two_builds_of_one_key_keep_their_own_blobs(shared_cache, tmp_path):
    store = Store(tmp_path / "cache")
    first = copy_of_nets_graph(shared_cache, store.root)
    blobs = store.read(first)
    others = {**blobs, "interface": blobs["interface"] + b" "}
    second = Manifest.create(first.key.with_revision("r2"), others, model="net", build_seconds=1)
    graphs, signature = LoadedGraphs(store, Reporter(), AttachOptions()), (b"", torch.device("cpu"))
    for found in Found(first, blobs), Found(second, others):
        assert graphs.load(signature, 0, found).entry == found


def test_an_earlier_disagreement_is_tried_again_by_a_process_that_builds(tmp_path):
    def state(on_miss):
        module = stack()
        cached = warmpipe.attach(module, cache_dir=tmp_path, on_miss=on_miss, remotes=[])
        with torch.no_grad():
            module(stack_input())
        return str(cached.report()[0]), cached.stats.compiles

    call = Watcher(stack(), stack_input()).call()
    model = ModelKey("r1", "Stack", None)
    key = replace(call.request.key, model=model, machine=build_target(call.request.key))
    blobs = parts_entry.blobs_for("it disagrees", call.fingerprint.structure)
    key = parts_entry.covering(key, [], any_size=False)
    Store(tmp_path).publish(Manifest.create(key, blobs, model="stack", build_seconds=0), blobs)
    assert "it disagrees" in state("eager")[0]
    assert state("compile") == ("Stack: compiled whole", 1)


def test_only_a_graph_that_is_not_stock_needs_the_mark():
    def needs_mark(module, *arguments, conditions=()):
        call = Watcher(module, *arguments).call()
        key = replace(call.request.key, call=replace(call.request.key.call, conditions=conditions))
        return retired.needs_mark(key, call.fingerprint.structure)

    unet, given = models.unet(), models.unet_inputs()
    assert not needs_mark(unet, *given, conditions=[["==", "world size", 0]])
    assert needs_mark(unet, *given, conditions=[["==", "world size", 2]])
    assert needs_mark(unet, *given, conditions=[["==", "code of boost.layers:run", 1]])
    assert needs_mark(unet, *given, *[None] * 3, {"a": (keys := torch.ones(1)), "b": (keys,)})
    unet.conv_in.forward = lambda sample: sample
    assert needs_mark(unet, *given)


@pytest.mark.wide
def test_graphs_that_the_released_code_has_built(tmp_path):
    """It needs the repository's history."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=scripts.TESTS.parent)
    subprocess.run(["tar", "x"], input=archive, cwd=tmp_path, check=True)
    code = """
        from support import models, modules
        pipe, net = models.stable_diffusion(), modules.net()
        cached = warmpipe.attach(pipe, cache_dir=sys.argv[1], on_miss=sys.argv[2])
        picture = models.picture(pipe)
        own = warmpipe.attach(net, cache_dir=sys.argv[1], on_miss=sys.argv[3])
        net(*modules.inputs())
        error = distance(picture, models.picture(models.stable_diffusion()))
        report(cached, error=error, own=own.stats.compiled_calls, home=warmpipe.__file__)
    """
    cache, path = tmp_path / "cache", f"{tmp_path / 'src'}:{scripts.TESTS}"
    built = scripts.run(code, cache, "compile", "compile", PYTHONPATH=path)
    assert built["home"].startswith(str(tmp_path)) and (built["compiles"], built["own"]) == (2, 1)
    key, remote = tmp_path / "team", tmp_path / "remote"
    scripts.cachectl("keygen", key, PYTHONPATH=path)
    scripts.cachectl("push", remote, "--cache-dir", cache, "--sign-key", key, PYTHONPATH=path)
    signed = {"WARMPIPE_REMOTES": remote, "WARMPIPE_TRUST_KEYS": f"{key}.pub"}
    scripts.cachectl("verify", "--remote", remote, **signed)
    for folder, settings in (cache, {}), (tmp_path / "empty", signed):
        served = scripts.run(code, folder, "raise", "eager", **settings, **scripts.NO_COMPILER)
        assert (served["loads"], served["eager_calls"], served["own"]) == (2, 0, 0)
        assert served["error"] < 1e-4
        assert "An earlier release" in served["log"], folder
    assert scripts.run(code, cache, "raise", "compile")["own"] == 1
    assert len(warmpipe.Cache(cache).entries()) == 4
