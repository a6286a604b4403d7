"""Offload by blocks, layerwise casting and quantized weights, on a GPU."""

import tempfile

import diffusers
import pytest
import torch

from support import gpu, scripts
from support.modules import stack, stack_input
from support.quantized import branches, hidden

pytestmark = [pytest.mark.gpu, pytest.mark.compiles]

SCHEMES = ("int8", "float8", "Q4_0")


def offloaded(casting=False, **options):
    module = stack()
    if casting:
        diffusers.hooks.apply_layerwise_casting(module, torch.float8_e4m3fn, torch.float32)
    diffusers.hooks.apply_group_offloading(module, "cuda", num_blocks_per_group=1, **options)
    return module


def run_stack(module, gain=1):
    return module(stack_input().cuda() * gain)


@pytest.mark.parametrize("way", ["memory", "stream", "disk", "casting"])
def test_blocks_run_compiled_and_leave_the_device(way, shared_cache, tmp_path):
    options = {"stream": {"use_stream": True}, "disk": {"offload_to_disk_path": str(tmp_path)}}
    twins = gpu.twins(
        shared_cache, lambda: offloaded(way == "casting", **options.get(way, {})), run_stack
    )
    for gain in (1, 2, 3):  # With a stream, the first call finds out the order of the blocks.
        assert twins.agree(gain=gain).compiled_calls == 3
    assert {weight.device.type for weight in twins.target.blocks.parameters()} == {"cpu"}


class Managed(torch.nn.Module):
    """A model as a `ComponentsManager` needs it."""

    device = property(lambda self: self.up.weight.device)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up = torch.nn.Linear(16, 16).requires_grad_(False)
        self.eval()

    def forward(self, hidden):
        return self.up(hidden).tanh()


def test_a_components_manager_moves_a_served_model_on_and_off(shared_cache):
    twins = gpu.twins(shared_cache, Managed, lambda model, gain: model(stack_input() * gain).cpu())
    manager, other = diffusers.ComponentsManager(), Managed()
    manager.add("served", twins.target)
    manager.add("other", other)
    manager.enable_auto_cpu_offload("cuda", offload_strategy=lambda hooks, **_: hooks)
    twins.other_graphs(gain=1)
    assert twins.target.device.type == "cuda"
    with torch.no_grad():
        other(stack_input())
    assert twins.target.device.type == "cpu"
    twins.same_graph(gain=2)


def test_blocks_on_disk_are_built_in_the_background(tmp_path):
    def make():
        return offloaded(offload_to_disk_path=tempfile.mkdtemp(dir=tmp_path))

    twins = gpu.twins(tmp_path / "cache", make, run_stack, on_miss="background")
    twins.agree(eager=True)
    assert twins.cached.wait()
    assert twins.agree(gain=2).compiled_calls == 3


def test_offloaded_blocks_are_not_captured(shared_cache, warnings_logged):
    twins = gpu.twins(shared_cache, offloaded, run_stack, mode="reduce-overhead")
    assert twins.agree().uncaptured_calls == 3
    twins.same_graph(gain=2)
    (warning,) = warnings_logged()
    assert "its weights are offloaded" in warning


def test_quantized_weights_are_replayed_and_start_warm(tmp_path):
    def make():
        return branches(*SCHEMES).cuda()

    def run(module, tokens=24):
        return module(hidden(tokens=tokens).cuda())

    twins = gpu.twins(tmp_path, make, run, mode="reduce-overhead", revision="r")
    assert twins.agree().captures == 1
    twins.do(lambda module: module.layers[0].weight.scale.mul_(2))
    assert twins.agree().replayed_calls == 1
    script = f"""
        from support.quantized import branches, hidden
        torch.set_grad_enabled(False)
        module, plain = (branches(*{SCHEMES}).cuda() for _ in range(2))
        cached = warmpipe.attach(module, cache_dir=sys.argv[1], revision="r", on_miss="raise")
        report(cached, error=distance(module(hidden().cuda()), plain(hidden().cuda())))
    """
    served = scripts.run(script, tmp_path, CC="/bin/false", **scripts.NO_COMPILER)
    assert (served["compiled_calls"], served["error"] < 2e-3) == (1, True)


def test_a_quantizers_own_kernel_is_called_and_not_captured(shared_cache):
    twins = gpu.twins(
        shared_cache,
        lambda: branches("qint8").cuda(),
        lambda module: module(hidden().cuda()),
        mode="reduce-overhead",
    )
    assert twins.agree().uncaptured_calls == 1


def test_quantized_blocks_under_offload(shared_cache):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def make():
        quantize_(module := stack(), Int8WeightOnlyConfig())
        diffusers.hooks.apply_group_offloading(module, "cuda", num_blocks_per_group=1)
        return module

    twins = gpu.twins(shared_cache, make, run_stack)
    assert twins.agree().compiled_calls == 3
    twins.same_graph(gain=2)
    assert twins.target.blocks[0].up.weight.qdata.device.type == "cpu"
