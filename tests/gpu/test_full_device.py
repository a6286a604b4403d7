"""A model that fits eagerly fits attached. Nothing else may use the device meanwhile."""

import contextlib
import os
import time

import pytest
import torch
from accelerate import cpu_offload_with_hook
from torch import nn

import warmpipe
from support import gpu, scripts
from support.gpu_memory import MARGIN, MEGABYTE, limited_to, peak_of, settle, taken
from support.twins import distance
from warmpipe.graph.comparison import agreement
from warmpipe.graph.compiler import client
from warmpipe.graph.device import gpu_memory
from warmpipe.graph.device.machine import machine_key
from warmpipe.graph.runtime import library

pytestmark = [pytest.mark.gpu, pytest.mark.compiles]

DEVICE = torch.device("cuda", 0)
ROWS, WIDTH = 8192, 24576
WORK = ROWS * WIDTH * 4
"""What a call needs beyond the weights: 768 MB, more than the compiler's CUDA context."""
WORKSPACES = 70 * MEGABYTE
"""What cuBLAS keeps for good once a new thread or stream has used it."""


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(8, WIDTH, bias=False), nn.Linear(WIDTH, 8, bias=False)

    def forward(self, sample):
        return self.down(self.up(sample)).sin()


class Reducing(Wide):
    def forward(self, sample):
        return self.up(sample).amax(-1)


def remembered(cache_dir):
    return [*cache_dir.glob("v1/entries/**/*.json"), *cache_dir.glob("v1/failures/**/*.json")]


@pytest.fixture(autouse=True)
def fresh_allocator():
    settle()
    torch.cuda.reset_peak_memory_stats()


class Filled:
    """A model beside `others` gigabytes of other weights, and what it takes and gives eagerly."""

    def __init__(self, others, cls=Wide):
        settle()
        self.others = torch.empty(others << 30, dtype=torch.uint8, device="cuda")
        self.module, self.sample = cls().eval().cuda(), torch.randn(ROWS, 8).cuda()
        self.peak, self.expected = peak_of(lambda: self.module(self.sample))
        self.at_rest = settle()

    @contextlib.contextmanager
    def attached(self, cache_dir, **options):
        """With the eager peak and the margin, and no more. It must leave no memory behind."""
        with limited_to(self.peak * MARGIN):
            with warmpipe.attach(self.module, cache_dir=cache_dir, **options) as cached:
                yield cached
            assert settle() - self.at_rest < WORKSPACES

    def agree(self, times=1):
        for _ in range(times):
            assert distance(self.module(self.sample), self.expected) < 2e-3


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A cold start, in which the compiler has no room until torch's cache is given back."""
    folder, model = tmp_path_factory.mktemp("built"), Filled(others=1)
    with model.attached(folder) as cached:
        model.agree(2)
        assert gpu_memory.within_reach(DEVICE) > model.peak * MARGIN - WORKSPACES  # No context.
        return folder, cached.stats


def test_a_cold_start(built):
    assert (built[1].compiles, built[1].compiled_calls, built[1].eager_calls) == (1, 2, 0)


@pytest.mark.wide
def test_tuning_that_does_not_fit(tmp_path, warnings_logged):
    """To time the matrix products, the compiler needs their results beside its context."""
    model = Filled(others=1)
    with model.attached(tmp_path, mode="max-autotune") as cached:
        model.agree(2)
        assert (cached.stats.compiles, cached.stats.eager_calls) == (0, 2)
    assert "compiling it ran out of memory" in warnings_logged()[0]
    assert remembered(tmp_path) == []


def test_a_capture_takes_the_place_of_the_cache(built):
    model = Filled(others=7)
    with model.attached(built[0], mode="reduce-overhead", on_miss="raise") as cached:
        peak, _ = peak_of(lambda: model.agree(3))
        assert (cached.stats.captures, cached.stats.replayed_calls) == (1, 2)
        assert peak < model.peak + WORKSPACES


def test_a_capture_that_would_crowd_out_other_code_is_let_go(built, warnings_logged):
    model = Filled(others=1)
    with model.attached(built[0], mode="reduce-overhead", on_miss="raise") as cached:
        model.agree()
        torch.empty(WORK, dtype=torch.uint8, device="cuda")  # As a VAE would take it.
        freed = torch.cuda.memory_stats()["num_device_free"]
        model.agree(2)
        assert torch.cuda.memory_stats()["num_device_free"] == freed  # It was not tried again.
        assert (cached.stats.uncaptured_calls, cached.stats.eager_calls) == (3, 0)
    assert "without a CUDA graph: a capture would keep" in warnings_logged()[0]


def test_a_model_that_is_too_large_to_capture_costs_others_their_captures_once(
    built, shared_cache, monkeypatch
):
    small, model = gpu.twins(shared_cache, mode="reduce-overhead"), Filled(others=1)
    small.agree()
    with warmpipe.attach(model.module, cache_dir=built[0], mode="reduce-overhead") as cached:
        with limited_to(model.peak * MARGIN + WORKSPACES):
            model.agree()
            assert gpu.way(small.agree(scale=2.0)) == "captures"
            monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 601)
            model.agree()
            assert gpu.way(small.agree(scale=3.0)) == "replayed_calls"
        model.agree()  # Now there is room.
        assert (cached.stats.uncaptured_calls, cached.stats.captures) == (2, 1)


def test_a_limit_that_is_set_in_torch_counts(built):
    model, total = Filled(others=1), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(model.peak * MARGIN / total)
    try:
        with warmpipe.attach(model.module, cache_dir=built[0], mode="reduce-overhead") as cached:
            model.agree()
            assert cached.stats.uncaptured_calls == 1
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        (lambda: torch.empty(4 * WORK, dtype=torch.uint8, device="cuda"), "out of memory"),
        (lambda: torch.ones(1, device="cuda").item(), "during capture"),
    ],
)
def test_a_capture_that_fails_leaves_no_pool(trouble, reason, built, monkeypatch, warnings_logged):
    run = library.Library.__call__

    def greedy(self, inputs):
        results = run(self, inputs)
        if torch.cuda.is_current_stream_capturing():
            trouble()
        return results

    monkeypatch.setattr(library.Library, "__call__", greedy)
    model = Filled(others=7)
    with model.attached(built[0], mode="reduce-overhead", on_miss="raise") as cached:
        model.agree(2)
        assert settle() - model.at_rest < WORKSPACES
        assert cached.stats.uncaptured_calls == 2
    assert reason in warnings_logged()[0]


def test_captures_give_way_to_a_graph_that_needs_their_memory(built):
    model = Filled(others=7)
    with model.attached(built[0], mode="reduce-overhead", on_miss="raise") as cached:
        model.agree()
        with (
            warmpipe.attach(other := Wide().eval().cuda(), cache_dir=built[0]) as plain,
            limited_to(settle() + WORK // 2),
        ):
            assert distance(other(model.sample), model.expected) < 2e-3
            model.agree(2)
        assert (plain.stats.compiled_calls, cached.stats.uncaptured_calls) == (1, 2)


@pytest.mark.parametrize("on_miss", ["compile", "raise"])
def test_a_graph_that_needs_more_than_eager_code(on_miss, built, monkeypatch, warnings_logged):
    run, runs = library.Library.__call__, []

    def greedy(self, inputs):
        runs.append(torch.empty(WORK, dtype=torch.uint8, device="cuda"))
        try:
            return run(self, inputs)
        finally:
            runs[-1] = None

    model = Filled(others=1)
    with model.attached(built[0], on_miss=on_miss) as cached:
        with monkeypatch.context() as patch:
            patch.setattr(library.Library, "__call__", greedy)
            if on_miss == "raise":
                with pytest.raises(warmpipe.CompileError, match="out of memory"):
                    model.agree()
            else:
                model.agree()
                freed = torch.cuda.memory_stats()["num_device_free"]
                model.agree(2)
                assert torch.cuda.memory_stats()["num_device_free"] == freed
                assert (len(runs), cached.stats.eager_calls) == (1, 3)
                assert "out of memory" in warnings_logged()[0]
                monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 61)
        model.agree()
        assert cached.stats.compiled_calls == 1


def test_a_compiler_that_waits_for_its_job_takes_nothing():
    client._keeper.stop()
    free = torch.cuda.mem_get_info()[0]
    client.prepare(machine_key(DEVICE), str(DEVICE))
    (child,) = client._keeper.children
    while not (child.folder / "common0.h").exists():  # It is written once CUDA is set up.
        assert child.process.poll() is None
        time.sleep(0.1)
    assert free - torch.cuda.mem_get_info()[0] < WORKSPACES
    client._keeper.stop()


def test_no_room_for_the_compiler(tmp_path, caplog, warnings_logged):
    twins = gpu.twins(tmp_path, dynamic=True)
    with limited_to(peak_of(lambda: gpu.run(twins.plain))[0] + 100 * MEGABYTE):
        for scale in (1.0, 2.0, 3.0):
            twins.agree(eager=True, scale=scale)
    assert len([r for r in caplog.records if r.message.startswith("tracing")]) == 1
    (warning,) = warnings_logged()
    assert "out of memory" in warning
    assert remembered(tmp_path) == []
    twins.cached.warm(*gpu.inputs(), scale=1.0)
    assert twins.agree(batch=2, size=12).compiles == 0


@pytest.mark.wide
def test_a_background_build_keeps_out_of_the_way(tmp_path, caplog):
    """There is room for the compiler, but not for a second run of the model."""
    caplog.set_level("INFO", "warmpipe")
    model = Filled(others=4)
    with model.attached(tmp_path, on_miss="background") as cached:
        torch.cuda.reset_peak_memory_stats()
        while not cached.stats.compiled_calls and cached.stats.eager_calls < 3:
            model.agree()
            with taken(WORK):  # As a request does.
                assert cached.wait()
        assert (cached.stats.compiles, cached.stats.compiled_calls) == (1, 1)
        assert cached.stats.checks == 1


@pytest.mark.parametrize(
    ("others", "cls"),
    [(1, Wide), pytest.param(4, Reducing, marks=pytest.mark.wide)],
    ids=["its context", "a kernel's arguments"],
)
def test_a_background_build_leaves_a_request_its_memory(others, cls, tmp_path, warnings_logged):
    """What the compiler needs would fit only between the requests."""
    model = Filled(others, cls)
    with model.attached(tmp_path, on_miss="background") as cached:
        for _ in range(4):
            model.agree()
            settle()  # As offloading does.
            assert cached.wait()
        assert (cached.stats.compiles, cached.stats.eager_calls) == (0, 4)
    (warning,) = warnings_logged()
    assert "out of memory" in warning
    assert "cachectl build" in warning


def test_a_background_build_keeps_and_uploads_no_copy_of_an_offloaded_model(tmp_path):
    def make():
        module = Wide().eval()
        module.register_buffer("table", torch.zeros(1 << 30, dtype=torch.uint8))
        return module

    sample = torch.randn(4, 8).cuda()
    with taken(4 << 30):
        peak, expected = peak_of(lambda: make().cuda()(sample))
        module, hook = cpu_offload_with_hook(make(), "cuda")
        with limited_to(peak * MARGIN):
            cached = warmpipe.attach(module, cache_dir=tmp_path, on_miss="background")
            module(sample)
            hook.offload()
            with taken(1 << 30):  # The pipeline's next model.
                assert cached.wait()
            assert distance(module(sample), expected) < 2e-3
    assert (cached.stats.compiles, cached.stats.compiled_calls, cached.stats.checks) == (1, 1, 1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_comparison_works_in_pieces(layout):
    expected = torch.randn(1, 3, 2048, 4096, dtype=torch.float16).cuda()
    actual = (expected * 1.001).contiguous(memory_format=layout)

    def compare():
        agreement.require_comparable([expected], [])
        return agreement.problem([actual], [expected], [agreement.Distance(0.01, 0.01)])

    torch.cuda.reset_peak_memory_stats()
    assert compare() is None
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 64 * MEGABYTE
    actual[0, -1, -1, -1] = 30
    assert "worst element" in compare().cause


def test_a_gpu_that_takes_one_process_at_a_time(tmp_path):
    if "CUDA_STAND_IN" not in os.environ:
        pytest.skip("it would change the device's compute mode")
    script = """
        from support import gpu
        gpu.twins(sys.argv[1]).agree(eager=True)
        report()
    """
    own = {"CUDA_STAND_IN_LEDGER": tmp_path / "ledger", "CUDA_STAND_IN_EXCLUSIVE": 1}
    assert "exclusive-process mode" in scripts.run(script, tmp_path / "cache", **own)["log"]
