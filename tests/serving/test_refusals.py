"""What doesn't fit is refused by name, and never reaches native code."""

import pytest
import torch
from msgspec.structs import replace

import warmpipe
from support.graphs import copy_of_nets_graph
from support.modules import inputs, net
from support.twins import Twins, distance
from warmpipe.graph.runtime import library
from warmpipe.keys.manifest import Manifest
from warmpipe.store import Store

pytestmark = pytest.mark.compiles

SAMPLE, TIMESTEP = inputs()


@pytest.fixture
def cache(shared_cache, tmp_path):
    """Holds the one graph of `net()`."""
    copy_of_nets_graph(shared_cache, tmp_path)
    return warmpipe.Cache(tmp_path)


@pytest.mark.parametrize(
    ("args", "difference"),
    [
        ((SAMPLE.double(), TIMESTEP), ("sample dtype", "float32", "float64")),
        ((SAMPLE, TIMESTEP.half()), ("timestep dtype", "float32 or int64", "float16")),
        (inputs(batch=2), ("sample shape", [1, 3, 8, 8], [2, 3, 8, 8])),
        (inputs(size=16), ("sample shape", [1, 3, 8, 8], [1, 3, 16, 16])),
        ((SAMPLE[0], TIMESTEP), ("sample shape", [1, 3, 8, 8], [3, 8, 8])),
        ((SAMPLE,), ("timestep", "float32 or int64 []", "absent")),
        ((SAMPLE, None), ("timestep", "float32 or int64 []", "None")),
        ((SAMPLE, TIMESTEP, 2), ("scale", "absent", "2")),
    ],
)
def test_wrong_inputs(cache, args, difference):
    module = net()
    graph = cache.load(cache.entries()[0].id[:8], module)
    warmpipe.attach(module, cache_dir=cache.dir, on_miss="raise")
    for call in (graph, module):
        with pytest.raises(warmpipe.ArtifactMismatch) as refusal:
            call(*args)
        assert refusal.value.differences == [difference]
    assert distance(graph(*inputs()), net()(*inputs())) < 1e-5


def test_the_text_of_a_refusal_at_start_up(cache):
    cached = warmpipe.attach(net().half(), cache_dir=cache.dir, on_miss="raise")
    with pytest.raises(warmpipe.ArtifactMismatch) as refusal:
        cached.warm(*inputs(size=12))
    assert str(refusal.value) == (
        f"refusing cached graph {cache.entries()[0].id[:8]} for Net:\n"
        "  weights dtype    cached float32, requested float16\n"
        "  sample shape     cached [1, 3, 8, 8], requested [1, 3, 12, 12]\n"
        'Build it with attach(on_miss="compile") or `cachectl build`.'
    )
    assert (cached.stats.refusals, cached.stats.eager_calls) == (1, 0)


@pytest.mark.parametrize(
    "sample",
    [
        SAMPLE.to(memory_format=torch.channels_last),
        SAMPLE.transpose(2, 3),
        SAMPLE[:, :1].expand(1, 3, 8, 8),
        inputs(batch=3, size=16)[0][2:, :, ::2, 8:],
        inputs(batch=3)[0][1:2],
    ],
)
def test_other_strides_are_made_to_fit(cache, sample):
    graph = cache.load(cache.entries()[0].id, net())
    assert distance(graph(sample, TIMESTEP), net()(sample, TIMESTEP)) < 1e-5


def test_a_fractional_timestep_is_not_truncated(cache):
    twins = Twins(net, lambda module, t: module(SAMPLE, torch.tensor(t)), cache_dir=cache.dir)
    twins.agree(t=5)
    twins.same_graph(t=5.9)


def test_a_loaded_graph_follows_its_module(cache):
    module = net(seed=1)
    graph = cache.load(cache.entries()[0].id, module)
    module.offset = module.offset + 1
    module.mix.mul_(3)
    assert distance(graph(*inputs()), module(*inputs())) < 1e-5
    module.gain = 3.0
    with pytest.raises(warmpipe.ArtifactMismatch, match=r"gain +cached 2\.0, requested 3\.0"):
        graph(*inputs())
    module.gain = 2.0
    module.register_forward_hook(lambda *_: None)
    with pytest.raises(warmpipe.ArtifactMismatch, match="forward hook"):
        graph(*inputs())


def republish(cache, *, blobs=None, **machine):
    store = Store(cache.dir)
    old = store.get(cache.entries()[0].id)
    contents = store.read(old) | (blobs or {})
    cache.remove(old.id)
    key = replace(old.key, machine=replace(old.key.machine, **machine))
    return store.publish(Manifest.create(key, contents, model="m", build_seconds=1), contents)


@pytest.mark.parametrize(
    ("machine", "field"),
    [({"torch_version": "2.1.0"}, "torch version"), ({"libc": "glibc 9.0"}, "libc")],
)
def test_another_machines_graph(cache, machine, field, warnings_logged):
    manifest = republish(cache, **machine)
    with pytest.raises(warmpipe.ArtifactMismatch, match=field):
        cache.load(manifest.id, net())
    with pytest.raises(warmpipe.ArtifactMismatch, match=field):
        warmpipe.load_pipe(net(), cache.dir)
    twins = Twins(net, lambda module: module(*inputs()), cache_dir=cache.dir, on_miss="eager")
    for _ in range(3):
        assert twins.agree(eager=True, moved=False).compiled_calls == 0
    (warning,) = warnings_logged()
    assert field in warning
    assert twins.cached.stats.refusals == 1


@pytest.mark.parametrize("damage", ["flipped blob", "cut manifest", "useless package"])
def test_a_damaged_entry_is_a_miss_with_a_reason_and_is_rebuilt_once(
    cache, damage, warnings_logged
):
    if damage == "useless package":
        republish(cache, blobs={"package": b"no archive"})
    else:
        pattern = "v1/blobs/*/*" if "blob" in damage else "v1/entries/*/*/*/*.json"
        file = max(cache.dir.glob(pattern), key=lambda path: path.stat().st_size)
        data = file.read_bytes()
        file.unlink()
        file.write_bytes(data[:-1] + (b"!" if "blob" in damage else b""))
    run = {"make": net, "run": lambda module: module(*inputs()), "cache_dir": cache.dir}
    assert Twins(**run).agree().compiles == 1
    assert ["damaged" in text for text in warnings_logged()] == [True]
    assert Twins(**run, on_miss="raise").agree().loads == 1


def test_an_unusable_temporary_folder_is_named_and_condemns_no_entry(
    cache, monkeypatch, warnings_logged
):
    monkeypatch.setenv("WARMPIPE_TMPDIR", "/dev/null/tmp")
    monkeypatch.setattr(library, "_loaded", {})
    Twins(net, lambda module: module(*inputs()), cache_dir=cache.dir).agree(eager=True)
    (warning,) = warnings_logged()
    assert "/dev/null/tmp can't be used" in warning
    assert "WARMPIPE_TMPDIR" in warning
    assert len(cache.entries()) == 1
