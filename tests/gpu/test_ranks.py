"""A graph with collectives on a GPU. One process acts as each rank, so NCCL plays no part."""

import pytest
import torch
import torch.distributed as dist

from support import gpu
from support.modules import Net
from support.twins import distance
from warmpipe.graph.ranks import stand_ins
from warmpipe.graph.ranks.pretending import as_rank

pytestmark = [pytest.mark.gpu, pytest.mark.compiles]


class Shared(Net):
    def forward(self, sample, timestep, scale):
        dist.all_reduce(hidden := sample.chunk(2, 2)[dist.get_rank()] * scale)
        return hidden.tanh()


def test_cuda_graphs_step_aside_and_each_call_communicates_once(shared_cache, warnings_logged):
    for rank, on_miss in enumerate(["compile", "raise"]):
        with as_rank(rank, 2), torch.no_grad():
            make = lambda: gpu.net(cls=Shared)  # noqa: E731
            twins = gpu.twins(shared_cache, make, mode="reduce-overhead", on_miss=on_miss)
            gpu.run(twins.target, 0.5)
            with stand_ins.alone() as ours:
                actual = gpu.run(twins.target, 1.5)
            with stand_ins.alone() as plain:
                assert distance(actual, gpu.run(twins.plain, 1.5)) < 2e-3
            assert (ours, len(ours), twins.cached.stats.uncaptured_calls) == (plain, 1, 2)
    assert "without a CUDA graph: it works with other ranks" in warnings_logged()[-1]
