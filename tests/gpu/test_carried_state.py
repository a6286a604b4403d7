"""A call that carries much state, as a video's VAE does, is compared without copies of it."""

import pytest
import torch

import warmpipe
from support.gpu_memory import MEGABYTE, peak_of, settle
from support.twins import distance
from warmpipe.graph.comparison import pieces, reference
from warmpipe.graph.compiler import client
from warmpipe.system import capacity

pytestmark = [pytest.mark.gpu, pytest.mark.compiles]

LAYERS, SIDE = 8, 2048
STATE = LAYERS * SIDE * SIDE * 4


class Carrying(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mix = torch.nn.Linear(16, SIDE, bias=False)

    def forward(self, frame, cache):
        for index, earlier in enumerate(cache):
            cache[index] = self.mix(earlier[:, :16])
        return frame.tanh()


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(pieces, "MOST_COPIED_BYTES", 8 * MEGABYTE, raising=False)


def arguments():
    torch.manual_seed(1)
    return torch.randn(4, 4).cuda(), [torch.randn(SIDE, SIDE).cuda() for _ in range(LAYERS)]


def test_the_state_is_on_the_device_twice_and_on_the_host_once(tmp_path, monkeypatch):
    module, (frame, cache), (_, expected) = Carrying().eval().cuda(), arguments(), arguments()
    module(frame, expected)
    expected, on_host, keep = [each.cpu() for each in expected], [], reference._on_cpu

    def keep_and_note(tensors):
        on_host.extend(kept := keep(tensors))
        return kept

    monkeypatch.setattr(reference, "_on_cpu", keep_and_note)
    others = settle() - STATE
    with warmpipe.attach(module, cache_dir=tmp_path) as cached:
        peak, _ = peak_of(lambda: module(frame, cache))
    assert (cached.stats.compiles, cached.stats.compiled_calls) == (1, 1)
    assert max(distance(a.cpu(), b) for a, b in zip(cache, expected, strict=True)) < 2e-3
    assert peak - others < 2 * STATE + 100 * MEGABYTE
    assert STATE <= sum(each.nbytes for each in on_host) < 1.25 * STATE


def test_a_host_without_room_gives_an_eager_call(tmp_path, monkeypatch, warnings_logged):
    monkeypatch.setattr(capacity, "free_memory", lambda: STATE)
    module = Carrying().eval().cuda()
    with warmpipe.attach(module, cache_dir=tmp_path) as cached:
        module(*arguments())
    assert (cached.stats.compiles, cached.stats.eager_calls) == (0, 1)
    assert "on the host ran out of memory" in warnings_logged()[0]


def test_state_that_is_overwritten_during_the_build_is_no_disagreement(tmp_path, monkeypatch):
    module, (frame, cache) = Carrying().eval().cuda(), arguments()
    first, compile_program = cache[0], client.compile_program

    def overwrite_and_compile(*given):
        first.data.neg_().add_(1)
        return compile_program(*given)

    monkeypatch.setattr(client, "compile_program", overwrite_and_compile)
    with warmpipe.attach(module, cache_dir=tmp_path) as cached:
        module(frame, cache)
    assert (cached.stats.compiles, cached.stats.compiled_calls, cached.stats.checks) == (1, 1, 1)
    assert distance(cache[0], module.mix(first[:, :16])) < 2e-3


class WritingLater(torch.nn.Module):
    """Only a call that finds the last one's state writes to its input."""

    def forward(self, frame):
        if self.last is not None:
            frame += self.last
        self.last = frame[:1] + 1
        return frame[:4].tanh()


def test_a_large_input_is_not_written_to_by_a_call_that_is_only_tried(tmp_path):
    module, frame = WritingLater().eval(), torch.randn(SIDE, SIDE).cuda()
    module.last, before = None, frame.clone()
    with warmpipe.attach(module, cache_dir=tmp_path) as cached:
        module(frame)
    assert torch.equal(frame, before) and cached.stats.compiled_calls == 1
