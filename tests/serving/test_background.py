"""A background build is traced in another thread, on the call as it was made."""

import gc
import json
import logging
import sys
import threading
import weakref

import pytest
import torch

import warmpipe
from support.keys import Watcher
from support.modules import inputs, net, stack, stack_input, with_body
from support.twins import Twins
from warmpipe.graph.build import GraphBuild
from warmpipe.graph.tracing import attempts
from warmpipe.system import forks

pytestmark = pytest.mark.compiles


def run(module):
    sample, timestep = inputs()
    return module(sample.to(module.mix.dtype), timestep)


@pytest.fixture
def tracers(caplog):
    """Returns the names of the threads that have traced so far."""
    caplog.set_level(logging.INFO, "warmpipe")
    return lambda: [r.threadName for r in caplog.records if r.getMessage().startswith("tracing")]


holding_traces_back = forks.postponed


def test_what_happens_after_the_call_does_not_reach_its_graph(tmp_path, tracers):
    twins = Twins(net, run, cache_dir=tmp_path, on_miss="background")
    interval, (sample, timestep) = sys.getswitchinterval(), inputs()
    with holding_traces_back():
        twins.target(sample, timestep)
        sample.fill_(torch.nan)
        twins.target.double().conv.padding = (0, 0)
        twins.target.gain = 3.0
    assert twins.cached.wait()
    assert (tracers(), twins.cached.stats.compiles) == (["warmpipe-build"], 1)
    assert sys.getswitchinterval() == interval
    assert Twins(net, run, cache_dir=tmp_path, on_miss="raise").agree().loads == 1


def full_collections():
    return gc.get_stats()[2]["collections"]


@pytest.mark.parametrize("trouble", [None, "a cycle", "a collection meanwhile"])
def test_a_build_leaves_no_weights_behind_and_spares_the_full_collection(
    trouble, tmp_path, monkeypatch, no_collector
):
    module, thresholds, trace = net(), gc.get_threshold(), attempts.export
    if trouble == "a cycle":
        module.family = [module]
    elif trouble:
        monkeypatch.setattr(attempts, "export", lambda *a, **k: (trace(*a, **k), gc.collect())[0])
    cached = warmpipe.attach(module, cache_dir=tmp_path, on_miss="background")
    run(module)
    assert cached.wait()
    before = full_collections()
    run(module)
    assert (cached.stats.compiled_calls, gc.get_threshold()) == (1, thresholds)
    if sys.version_info < (3, 14):  # There, a collection may be one step of many.
        assert full_collections() - before == bool(trouble)
    memory = weakref.ref(module.conv.weight.untyped_storage())
    module.double()
    assert memory() is None
    dropped = weakref.ref(module)
    del module
    assert dropped() is None or trouble == "a cycle"


def test_a_call_under_a_passing_global_switch_is_traced_by_the_next(tmp_path, tracers):
    def run_without_onednn(module):
        with torch.backends.mkldnn.flags(enabled=False):
            return run(module)

    twins = Twins(net, run_without_onednn, cache_dir=tmp_path, on_miss="background")
    for _ in range(2):
        with holding_traces_back():
            twins.agree(eager=True, moved=False)
        assert twins.cached.wait()
    assert tracers() == [threading.current_thread().name]
    twins.agree(moved=False)


def test_a_module_that_cannot_be_exported_is_then_served_in_parts(tmp_path, warnings_logged):
    twins = Twins(
        lambda: stack(moody=True),
        lambda m: m(stack_input()),
        cache_dir=tmp_path,
        on_miss="background",
    )
    for _ in range(3):
        with torch.no_grad():
            twins.target(stack_input())
        assert twins.cached.wait()
    twins.agree()
    assert warnings_logged() == []


def test_detaching_ends_a_trace(tmp_path, tracers, warnings_logged):
    module = net()
    cached = warmpipe.attach(module, cache_dir=tmp_path, on_miss="background")
    with holding_traces_back():
        run(module)
        cached.detach()
    assert cached.wait()
    assert (tracers(), warnings_logged()) == ([], [])


def test_a_side_effect_of_the_call_is_not_undone_by_a_trace(tmp_path, tracers, warnings_logged):
    def body(self, sample, timestep):
        type(self).count += 1
        return self.conv(sample)

    module = with_body(body)
    type(module).count = 0
    cached = warmpipe.attach(module, cache_dir=tmp_path, on_miss="background")
    for _ in range(3):
        run(module)
        assert cached.wait()
    assert (module.count, cached.stats.compiled_calls) == (3, 0)
    assert "warmpipe-build" not in tracers()
    assert "side effect" in warnings_logged()[0]


def test_other_sizes_are_checked_on_the_weights_as_they_were_traced():
    module = net()
    build = GraphBuild(Watcher(module, *inputs(batch=2)).call(), dynamic=True)
    traced = build.key()
    module.half().to(memory_format=torch.channels_last)  # As a pipeline does after its VAE's call.
    key, blobs, *_ = build.finish()
    assert key == traced
    assert len(json.loads(blobs["interface"])["checked"]) > 3
