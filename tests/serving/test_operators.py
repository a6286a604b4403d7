"""What operators see: counts of calls, the report, sampled comparisons and the log."""

import shutil

import pytest
import torch

import warmpipe
from support import scripts
from support.modules import inputs, net
from support.twins import distance
from warmpipe.graph.runtime import library
from warmpipe.lookup import Caches
from warmpipe.serving.options import AttachOptions
from warmpipe.serving.target import AttachedTarget
from warmpipe.store import Store

pytestmark = pytest.mark.compiles


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def cache(shared_cache, tmp_path):
    """A cache of its own, with the graph of `net()`."""
    entry = warmpipe.Cache(shared_cache).compile(net(), inputs())
    warmpipe.Cache(shared_cache).push(tmp_path / "cache", [entry.id])
    return warmpipe.Cache(tmp_path / "cache")


@pytest.fixture
def runs(monkeypatch):
    """Lists the runs of compiled libraries. Their results are multiplied by `runs.factor`."""
    load, found = library.load, type("Runs", (list,), {"factor": 1})()

    def loaded(*args):
        run = load(*args)
        return lambda tensors: found.append(1) or [each * found.factor for each in run(tensors)]

    monkeypatch.setattr(library, "load", loaded)
    return found


def counted(rows):
    return {(row.model, row.component, row.outcome, row.reason): row.times for row in rows}


def test_every_call_is_counted_and_reported(cache):
    cached = warmpipe.attach(module := net(), cache_dir=cache.dir, on_miss="eager")
    for _ in range(5):
        module(*inputs(size=12))
    module.train()(*inputs())
    for _ in range(2):
        module.eval()(*inputs())
    (report,) = cached.report()
    assert [(each.outcome, each.times) for each in report.calls] == [
        *(("eager", 5), ("compiled", 2), ("eager", 1))
    ]
    text = str(report)
    assert text.startswith(
        "Net: compiled whole, in its last call\n  of all 8 calls:\n    5 eager: "
    )
    assert "requested [1, 3, 12, 12]" in text
    assert "1 eager: the module is in training mode" in text

    warmpipe.attach(module, cache_dir=cache.dir, on_miss="raise")
    with pytest.raises(warmpipe.CacheMiss):
        module(*inputs(size=12))
    assert counted(cache.stats().calls) == {
        ("Net", "Net", "eager", "miss"): 5,
        ("Net", "Net", "compiled", ""): 2,
        ("Net", "Net", "eager", "unsupported state"): 1,
        ("Net", "Net", "raised", "miss"): 1,
    }
    metrics = scripts.cachectl("stats", "--prometheus", "--cache-dir", cache.dir).stdout
    labels = 'model="Net",component="Net",outcome="eager",reason="miss"'
    assert f"warmpipe_calls_total{{{labels}}} 5\n" in metrics


def test_a_share_of_calls_is_compared(cache, runs, monkeypatch):
    monkeypatch.setenv("WARMPIPE_VERIFY", "0.25")
    cached = warmpipe.attach(module := net(), cache_dir=cache.dir, on_miss="raise")
    monkeypatch.setattr("gc.collect", lambda: 0)  # Each comparison would take 0.2 s.
    state = torch.get_rng_state()
    for _ in range(100):
        module(*inputs())
    assert torch.equal(torch.get_rng_state(), state)
    assert 3 < cached.stats.checks < 52  # Five standard deviations.
    assert len(runs) == cached.stats.compiled_calls == 100
    assert counted(cache.stats().comparisons) == {("Net", "Net", "agreed", ""): cached.stats.checks}


def test_a_graph_that_disagrees_stops_serving(cache, runs, monkeypatch, warnings_logged):
    monkeypatch.setenv("WARMPIPE_VERIFY", "1")
    cached = warmpipe.attach(module := net(), cache_dir=cache.dir, on_miss="eager")
    sample, timestep = inputs()
    assert module(sample * torch.nan, timestep).isnan().all()
    module(sample, timestep)
    assert cached.stats.compiled_calls == len(runs) == 2
    runs.factor = 1.01
    for each in (sample, sample, sample.transpose(2, 3)):
        assert distance(module(each, timestep), net()(each, timestep)) == 0
    assert (len(runs), cached.stats.eager_calls, cached.stats.disagreements) == (3, 3, 1)
    assert "for Net is no longer used: output 0 of the graph disagrees" in warnings_logged()[0]
    totals = cache.stats()
    assert {row.outcome: row.times for row in totals.comparisons} == dict.fromkeys(
        ("inconclusive", "agreed", "disagreed"), 1
    )
    assert counted(totals.calls)["Net", "Net", "eager", "disagreement"] == 3


@pytest.mark.parametrize("value", ["1%", "0,01", "2", "-1", "nan"])
def test_a_share_that_is_no_fraction_is_refused(value, tmp_path, monkeypatch):
    monkeypatch.setenv("WARMPIPE_VERIFY", value)
    with pytest.raises(warmpipe.UsageError, match=r"WARMPIPE_VERIFY .* from 0 to 1"):
        warmpipe.attach(net(), cache_dir=tmp_path)


def test_a_graph_built_without_weights_is_compared_on_its_first_real_call(
    cache, runs, tmp_path, warnings_logged
):
    def model(seed):
        return net(seed).double()

    given = inputs(size=12)[0].double(), inputs()[1]
    options = AttachOptions(ahead_of_time=True, has_real_weights=False)
    AttachedTarget(made_up := model(0), Caches.open(Store(cache.dir)), options)
    made_up(*given)
    (built,) = cache.entries(filters=["dtype=float64"])
    # That was also a cold start beside a graph that does not fit.
    assert warnings_logged() == [
        "compiling a graph for Net, as the nearest cached one differs: weights dtype (cached "
        "float32, requested float64), sample dtype (cached float32, requested float64) and 1 more"
    ]
    shutil.copytree(cache.dir, other := tmp_path / "other")

    def start(folder, seed):
        with warmpipe.attach(module := model(seed), cache_dir=folder) as cached:
            for _ in range(2):
                assert distance(module(*given), model(seed)(*given)) < 1e-5
        return cached.stats.checks, cached.stats.compiled_calls

    runs.clear()
    assert [start(cache.dir, seed) for seed in (1, 1, 2)] == [(1, 2), (0, 2), (1, 2)]
    assert len(runs) == 6
    runs.factor = 1.01
    assert start(other, 1) == start(other, 1) == (0, 0)
    with pytest.raises(warmpipe.ArtifactMismatch, match="disagrees"):
        warmpipe.Cache(other).load(built.id, model(1))(*given)
