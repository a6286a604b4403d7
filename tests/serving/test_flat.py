"""A long-lived server does not grow, and a miss is cheap. `tools/bench server` has the times."""

import gc
import tracemalloc

import pytest
import torch

import warmpipe
from support import models
from support.graphs import copy_of_nets_graph
from support.modules import inputs, net

pytestmark = pytest.mark.compiles


def test_each_change_of_weights_keeps_no_copy_of_the_graph(shared_cache, tmp_path):
    size = copy_of_nets_graph(shared_cache, tmp_path).size_bytes
    module = net()

    @torch.no_grad()
    def serve(times):
        for _ in range(times):
            next(module.parameters()).add_(0.01)
            with warmpipe.attach(module, cache_dir=tmp_path, on_miss="raise") as cached:
                module(*inputs())
                assert cached.stats.compiled_calls == 1
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = serve(3), serve(20)
    finally:
        tracemalloc.stop()
    assert after - before < 3 * size
    warmpipe.save_pipe(module, tmp_path / "saved")
    assert len(warmpipe.Cache(tmp_path / "saved").entries()) == 1


def test_a_missed_shape_after_a_hit_collects_no_garbage(sd, shared_cache, no_collector):
    unet, (sample, *others) = sd.target.unet, models.unet_inputs()
    sd.cached.detach()
    with (
        torch.no_grad(),
        warmpipe.attach(sd.target, cache_dir=shared_cache, on_miss="eager") as cached,
    ):
        models.picture(sd.target)
        assert cached.stats.compiled_calls and not cached.stats.eager_calls
        before = gc.get_stats()[2]["collections"]
        for side in (18, 22, 26):
            unet(torch.randn(*sample.shape[:2], side, side), *others)
        assert cached.stats.eager_calls == 3
    assert gc.get_stats()[2]["collections"] == before
