"""CUDA graphs stay right whatever is done around them, and `stats` says when there are none."""

import gc
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch

from support import gpu, models, scripts
from support.gpu import way
from support.modules import Net
from support.twins import Twins, distance
from warmpipe.graph.runtime import cuda_graphs

pytestmark = [pytest.mark.gpu, pytest.mark.compiles]

MODE = "reduce-overhead"


@pytest.fixture
def twins(shared_cache):
    twins = gpu.twins(shared_cache, mode=MODE)
    assert way(twins.agree()) == "captures"
    return twins


def test_it_needs_no_entry_of_its_own(shared_cache):
    gpu.twins(shared_cache).agree()
    twins = gpu.twins(shared_cache, mode=MODE, on_miss="raise")
    assert twins.agree().loads == 1
    assert way(twins.agree(timestep=9)) == "replayed_calls"


def test_a_changed_scale_or_value_is_replayed(twins):
    assert way(twins.agree(scale=0.5)) == "replayed_calls"
    twins.do(lambda module: module.conv.weight.mul_(-2))
    assert way(twins.agree(scale=0.5)) == "replayed_calls"


def test_a_moved_weight_is_captured_again(twins):
    kept = twins.target.conv.weight.data
    twins.do(lambda module: module.conv.weight.set_(module.conv.weight * -2))
    assert way(twins.agree()) == "captures"
    assert way(twins.agree(scale=2.0)) == "replayed_calls"
    assert kept.data_ptr() != twins.target.conv.weight.data_ptr()


def test_weights_that_are_cast_and_cast_back(twins):
    for _ in range(3):
        twins.do(lambda module: module.half().float().conv.weight.neg_())
        twins.same_graph()


def test_outputs_that_are_kept_stay_as_they_were(twins):
    scales = [0.5, 1.5, 2.5]
    kept = [gpu.run(twins.target, scale) for scale in scales]
    assert max(map(distance, kept, (gpu.run(twins.plain, scale) for scale in scales))) < 2e-3
    assert twins.cached.stats.replayed_calls == 3


def test_captured_under_inference_mode_and_replayed_outside_it(shared_cache):
    twins = gpu.twins(shared_cache, mode=MODE)
    with torch.inference_mode():
        twins.agree()
    assert way(twins.agree(scale=0.5)) == "replayed_calls"


def test_threads_on_their_own_streams(twins):
    def serve(scale):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            return [gpu.run(twins.target, scale + n).cpu() for n in range(10)]

    with ThreadPoolExecutor(4) as pool:
        served = dict(zip((0.1, 0.3, 0.5, 0.7), pool.map(serve, (0.1, 0.3, 0.5, 0.7)), strict=True))
    for scale, outputs in served.items():
        for n, output in enumerate(outputs):
            assert distance(output, gpu.run(twins.plain, scale + n).cpu()) < 2e-3
    assert twins.cached.stats.replayed_calls == 40


def test_a_replay_on_another_stream_is_ordered_after_the_last(twins):
    arguments, other = gpu.inputs(), torch.cuda.Stream()

    def on_both():
        twins.target(*arguments, scale=1.0)
        with torch.cuda.stream(other):
            twins.target(*arguments, scale=1.0)

    on_both()
    with gpu.never_waiting():
        on_both()
        assert not other.query()


def test_captures_are_bounded_and_share_their_memory(twins, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_CAPTURES", 4)
    weight = twins.target.conv.weight
    places = [weight.data.clone() for _ in range(8)]
    reserved, ways = torch.cuda.memory_reserved(), []
    for place in [*places, places[-1], places[-1]]:
        weight.data = place
        ways.append(way(twins.agree(moved=False)))
    assert ways == [*["captures"] * 3, *["uncaptured_calls"] * 5, "captures", "replayed_calls"]
    assert torch.cuda.memory_reserved() == reserved
    gc.collect()
    before = sum(type(item) is torch.cuda.CUDAGraph for item in gc.get_objects())
    twins.cached.detach()
    gc.collect()
    assert before - sum(type(item) is torch.cuda.CUDAGraph for item in gc.get_objects()) == 4


def test_a_dynamic_graph_has_a_capture_for_each_size(tmp_path):
    twins = gpu.twins(tmp_path, mode=MODE, dynamic=True)
    ways = [way(twins.agree(batch=2, size=size)) for size in (8, 12, 8, 12)]
    assert ways == ["captures"] * 2 + ["replayed_calls"] * 2
    assert twins.cached.stats.compiles == 1


def test_each_block_of_a_regional_graph_reads_its_own_weights(shared_cache):
    def run(pipe, seed):
        arguments = models.embedded_prompt()
        arguments |= {name: value.cuda() for name, value in arguments.items() if "embeds" in name}
        return models.picture(pipe, seed, **arguments)

    options = {"regional": True, "components": ["transformer"], "mode": MODE}
    twins = gpu.twins(shared_cache, lambda: models.flux(0, 3).to("cuda"), run, **options)
    assert twins.agree(seed=0).captures == 3
    assert way(twins.agree(seed=1)) == "replayed_calls"


@pytest.mark.wide
def test_a_lora_that_is_swapped_in_place_and_scaled(shared_cache):
    def make():
        pipe = models.stable_diffusion().to("cuda")
        pipe.load_lora_weights(models.lora(0), adapter_name="style")
        return pipe

    twins = Twins(
        make, models.picture, tolerance=1e-3, cache_dir=shared_cache, components=["unet"], mode=MODE
    )
    twins.agree(cross_attention_kwargs={"scale": 0.9})
    twins.do(
        lambda pipe: pipe.load_lora_weights(models.lora(1), adapter_name="style", hotswap=True)
    )
    twins.same_graph(cross_attention_kwargs={"scale": 0.9})
    twins.same_graph(cross_attention_kwargs={"scale": 0.3})
    assert (twins.cached.stats.captures, twins.cached.stats.replayed_calls) == (1, 5)


class Counting(Net):
    def forward(self, sample, timestep, scale):
        return sample * scale + (sample > 0).sum().item()


class WithTableOnCpu(Net):
    def forward(self, sample, timestep, scale):
        return sample * scale + self.table.cumsum(0).to(sample.device)


@pytest.mark.parametrize("cls", [Counting, WithTableOnCpu])
def test_a_graph_that_needs_the_host_runs_without_a_capture(cls, shared_cache, warnings_logged):
    def make():
        module = gpu.net(cls=cls)
        module.table = torch.ones(8)
        return module

    twins = gpu.twins(shared_cache, make, mode=MODE)
    assert way(twins.agree()) == way(twins.agree(scale=3.0)) == "uncaptured_calls"
    (warning,) = (text for text in warnings_logged() if "without a CUDA graph" in text)
    assert "runs on the CPU, or has sizes that depend on data" in warning


def test_a_capture_that_fails_leaves_the_device_usable(twins, shared_cache):
    def waiting(inputs):
        return [inputs[0] * inputs[0].sum().item()]

    graphs, sample = cuda_graphs.CudaGraphs(waiting, torch.device("cuda", 0)), gpu.inputs()[0]
    for _ in range(2):
        outputs, how = graphs.run([sample], [])
        assert how == "uncaptured_calls"
        assert torch.equal(outputs[0], waiting([sample])[0])
    assert "captur" in graphs.failure
    assert torch.randn(64, device="cuda").std() > 0
    torch.cuda.empty_cache()
    assert [way(twins.agree(scale=n)) for n in (0.5, 2.0)] == ["captures", "replayed_calls"]
    later = gpu.twins(shared_cache, mode=MODE)
    assert [way(later.agree()), way(later.agree(scale=0.5))] == ["captures", "replayed_calls"]


def test_inside_the_callers_own_capture_the_call_is_eager(twins):
    arguments, graph = gpu.inputs(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = twins.target(*arguments, scale=0.5)
    twins.agree(scale=2.0)
    graph.replay()
    assert distance(output, gpu.run(twins.plain, 0.5)) < 2e-3
    assert twins.cached.stats.eager_calls == 1


def test_the_drivers_own_allocator_gets_no_capture(twins, shared_cache):
    script = """
        from support import gpu
        twins = gpu.twins(sys.argv[1], mode="reduce-overhead", on_miss="raise")
        for scale in (1.0, 2.0):
            twins.agree(scale=scale)
        report(twins.cached)
    """
    ran = scripts.run(script, shared_cache, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert (ran["captures"], ran["uncaptured_calls"]) == (0, 2)
    assert "without a CUDA graph: PYTORCH_CUDA_ALLOC_CONF names" in ran["log"]


def test_verify_compares_the_replay_that_it_serves(shared_cache, monkeypatch, warnings_logged):
    monkeypatch.setenv("WARMPIPE_VERIFY", "1")
    twins = gpu.twins(shared_cache, mode=MODE)
    rises = [twins.agree(scale=scale) for scale in (1.0, 2.0)]
    assert [(way(rise), rise.checks) for rise in rises] == [("captures", 1), ("replayed_calls", 1)]
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)  # Its output is stale.
    assert twins.agree(eager=True, scale=3.0).disagreements == 1
    assert "is no longer used" in warnings_logged()[0]


class WithUploadedTable(Net):
    def forward(self, sample, timestep, scale):
        table = self.table.to(sample.device)
        table *= 2  # This must not reach the copy that is kept.
        return sample * scale + table


def test_a_table_on_the_cpu_is_uploaded_once_and_again_when_it_changes(shared_cache):
    def make():
        module = gpu.net(cls=WithUploadedTable)
        module.table = torch.arange(8.0)
        return module

    twins, arguments = gpu.twins(shared_cache, make, mode=MODE), gpu.inputs()
    assert [way(twins.agree(scale=n)) for n in (1.0, 3.0)] == ["captures", "replayed_calls"]
    with gpu.never_waiting():
        twins.target(*arguments, scale=3.0)
    twins.do(lambda module: module.table.numpy().fill(-5))
    twins.same_graph(scale=3.0)
    assert way(twins.agree(scale=9.0)) == "replayed_calls"


def test_qwen_image_is_captured(shared_cache):
    def make():
        sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 8}
        config = {"num_layers": 1, "in_channels": 16, "axes_dims_rope": (8, 4, 4), **sizes}
        return models.seeded(diffusers.QwenImageTransformer2DModel, 0, **config).cuda()

    def run(transformer, seed):
        generator = torch.Generator().manual_seed(seed)
        shapes = (1, 16, 16), (1, 6, 8), (1,)
        latents, text, step = (torch.rand(each, generator=generator).cuda() for each in shapes)
        mask = torch.ones(1, 6, dtype=torch.int64).cuda()
        return transformer(latents, text, mask, step, [[(1, 4, 4)]]).sample

    twins = gpu.twins(shared_cache, make, run, mode=MODE)
    assert [way(twins.agree(seed=seed)) for seed in (0, 1)] == ["captures", "replayed_calls"]
