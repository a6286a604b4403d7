"""`mode` on a CPU, and which graph each mode takes."""

import pytest
import torch

import warmpipe
from support.command import Cachectl
from support.modules import Net, net
from support.twins import Twins, distance
from warmpipe.store import Store

pytestmark = pytest.mark.compiles

SAMPLE = torch.randn(4, 32, 32, generator=torch.Generator().manual_seed(0))


class Multiplying(Net):
    def forward(self, sample):
        return (sample @ sample.mT * self.mix).relu()


def make():
    return net(cls=Multiplying)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A cache, and its two entries by mode."""
    cache = warmpipe.Cache(tmp_path_factory.mktemp("modes"))
    modes = ("max-autotune", "default")
    return cache, {mode: cache.compile(make(), (SAMPLE,), mode=mode) for mode in modes}


def only(built, mode, folder):
    store = Store(built[0].dir)
    manifest = store.get(built[1][mode].id)
    Store(folder).publish(manifest, store.read(manifest))
    return folder


def served_by(folder, **options):
    twins = Twins(make, lambda module: module(SAMPLE), on_miss="raise", **options)
    rise = twins.agree()
    warmpipe.save_pipe(twins.target, folder)
    (entry,) = warmpipe.Cache(folder).entries()
    return entry.mode, rise


def test_tuning_is_in_the_key_and_cuda_graphs_are_not(built):
    cache, entries = built
    assert {mode: entry.mode for mode, entry in entries.items()} == {mode: mode for mode in entries}
    same = {"reduce-overhead": "default", "max-autotune-no-cudagraphs": "max-autotune"}
    for mode, other in same.items():
        assert cache.compile(make(), (SAMPLE,), mode=mode).id == entries[other].id
    released = Store(cache.dir).get(entries["default"].id).key.recipe.without_onednn()
    assert (released.fingerprint, released.options) == (
        2,
        {"compiler": "aotinductor", "weights": "inputs"},
    )


@pytest.mark.parametrize(
    ("mode", "uncaptured"),
    [
        ("default", 0),
        ("reduce-overhead", 1),
        ("max-autotune", 1),
        ("max-autotune-no-cudagraphs", 0),
    ],
)
def test_every_mode_prefers_the_tuned_graph(built, mode, uncaptured, tmp_path, warnings_logged):
    found, rise = served_by(tmp_path, cache_dir=built[0].dir, mode=mode)
    assert (found, rise.uncaptured_calls, rise.captures) == ("max-autotune", uncaptured, 0)
    assert warnings_logged() == []


def test_a_remotes_tuned_graph_is_preferred(built, tmp_path):
    built[0].push(tmp_path / "remote")
    remote = {"remotes": [tmp_path / "remote"], "trust_unsigned": True}
    assert served_by(tmp_path / "used", cache_dir=tmp_path / "own", **remote)[0] == "max-autotune"


def test_an_untuned_graph_is_refused_by_name(built, tmp_path):
    folder, refusal = (
        only(built, "default", tmp_path),
        "mode +cached default, requested max-autotune",
    )
    with pytest.raises(warmpipe.ArtifactMismatch, match=refusal) as caught:
        warmpipe.attach(make(), cache_dir=folder, mode="max-autotune", on_miss="raise").warm(SAMPLE)
    assert caught.value.differences == [("mode", "default", "max-autotune")]
    with pytest.raises(warmpipe.ArtifactMismatch, match=refusal):
        warmpipe.load_pipe(make(), folder, mode="max-autotune-no-cudagraphs")


def test_a_tuned_graph_is_loaded_without_naming_the_mode(built, tmp_path):
    cache, entries = built
    module, expected = make(), make()(SAMPLE)
    assert distance(cache.load(entries["max-autotune"].id, module)(SAMPLE), expected) < 1e-5
    loaded = warmpipe.load_pipe(module, only(built, "max-autotune", tmp_path))
    assert distance(module(SAMPLE), expected) < 1e-5
    assert loaded.stats.compiled_calls == 1


def test_list_and_show_name_the_mode(built):
    cachectl, tuned = Cachectl(built[0].dir), built[1]["max-autotune"]
    assert [entry["id"] for entry in cachectl.json("list", "-f", "mode=max-autotune")] == [tuned.id]
    assert "tuned" in cachectl("list").stdout
    shown = dict(line.rsplit(maxsplit=1) for line in cachectl("show", tuned.id).stdout.splitlines())
    assert (shown["mode"], shown["option max_autotune"]) == ("max-autotune", "on")


def test_an_unknown_mode_is_refused(tmp_path):
    for start in (
        lambda: warmpipe.attach(make(), mode="fast"),
        lambda: warmpipe.load_pipe(make(), tmp_path, mode="fast"),
        lambda: warmpipe.Cache(tmp_path).compile(make(), (SAMPLE,), mode="fast"),
    ):
        with pytest.raises(warmpipe.UsageError, match="Choose from default, reduce-overhead"):
            start()
