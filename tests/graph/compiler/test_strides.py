"""Which back end torch picks for a convolution never makes a graph's result wrong."""

import pytest
import torch

from support.threads import while_another_thread_traces
from support.twins import Twins
from warmpipe.graph.device import switches

pytestmark = pytest.mark.compiles


@pytest.fixture
def twins(shared_cache):
    """Without oneDNN, a 3-d convolution ignores that its weights are channels-last."""

    def make():
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Conv3d(8, 8, 3), torch.nn.GroupNorm(2, 8))
        return layers.eval().to(memory_format=torch.channels_last_3d)

    sample = torch.randn(2, 8, 5, 6, 7, generator=torch.Generator().manual_seed(0))
    twins = Twins(make, lambda module: module(sample), cache_dir=shared_cache)
    twins.agree()
    return twins


def test_with_onednn_off(twins, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    twins.other_graphs(moved=False)


def test_with_onednn_turned_off_after_the_graph_was_chosen(twins, monkeypatch):
    monkeypatch.setattr(switches, "read", lambda device: {})
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    twins.same_graph(moved=False)


def test_while_another_thread_traces(twins):
    while_another_thread_traces(lambda: twins.same_graph(moved=False))
