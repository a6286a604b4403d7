"""Running a graph on a GPU, in every mode."""

import pytest
import torch

import warmpipe
from support import gpu, modules, scripts
from support.threads import while_another_thread_traces
from support.twins import distance
from warmpipe.graph.device import machine, switches

pytestmark = [pytest.mark.gpu, pytest.mark.compiles]


def convolve(module):
    return module(gpu.inputs(size=6)[0])


def test_with_cudnn_off(shared_cache, monkeypatch):
    twins = gpu.twins(shared_cache, gpu.convolutions, convolve)
    twins.agree()
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    twins.other_graphs(moved=False)


def test_with_cudnn_turned_off_after_the_graph_was_chosen(shared_cache, monkeypatch):
    """As another thread may do. Convolutions then return other strides than the graph assumes."""
    twins = gpu.twins(shared_cache, gpu.convolutions, convolve)
    twins.agree()
    chosen_with = switches.read("cuda")
    monkeypatch.setattr(switches, "read", lambda device: chosen_with)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    twins.same_graph(moved=False)


def test_while_another_thread_traces(shared_cache):
    twins = gpu.twins(shared_cache, gpu.convolutions, convolve)
    twins.agree()
    while_another_thread_traces(lambda: twins.same_graph(moved=False))


def test_a_timestep_from_the_middle_of_a_schedule(shared_cache, capfd):
    schedule = torch.tensor([9.0, 0.0, 7.0]).cuda()  # Floats, as Euler has: they are not cast.
    twins = gpu.twins(shared_cache, run=lambda net, n: net(gpu.inputs()[0], schedule[n], scale=1.0))
    twins.agree(n=0)
    twins.same_graph(n=1)
    assert "aligned" not in capfd.readouterr().err


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_weight_at_an_odd_address(mode, shared_cache, capfd):
    def shift(module):
        module.conv.bias.data = torch.arange(5.0).cuda()[1:]

    twins = gpu.twins(shared_cache, mode=mode)
    twins.agree()
    twins.do(shift)
    twins.same_graph()
    twins.do(lambda module: module.conv.bias.neg_())
    twins.same_graph()
    assert "aligned" not in capfd.readouterr().err


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_on_another_gpu_than_the_current_one(mode, shared_cache):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    gpu.twins(shared_cache).agree()

    def run(module, scale):
        return module(*gpu.inputs("cuda:1"), scale=scale)

    twins = gpu.twins(shared_cache, lambda: gpu.net("cuda:1"), run, mode=mode, on_miss="raise")
    assert twins.agree(scale=1.0).loads == 1
    twins.same_graph(scale=0.5)
    assert twins.output.device.index == 1
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("timesteps", ["on the gpu", "on the cpu", "numbers"])
def test_a_warm_step_never_waits(mode, timesteps, shared_cache):
    schedule = torch.tensor([900, 500, 100, 1])
    schedule = {"on the gpu": schedule.cuda(), "on the cpu": schedule}.get(timesteps, [9, 5, 3, 1])
    sample, plain, module = gpu.inputs()[0], gpu.net(cls=Moving), gpu.net(cls=Moving)
    cached = warmpipe.attach(module, cache_dir=shared_cache, mode=mode)

    def steps(net):
        return [net(sample, step, scale=1 / (n + 1)) for n, step in enumerate(schedule)]

    steps(module)
    steps(module)  # By now the allocators have their memory.
    with gpu.never_waiting():
        outputs = steps(module)
    assert max(map(distance, outputs, steps(plain))) < 2e-3
    assert (cached.stats.compiled_calls, cached.stats.eager_calls) == (12, 0)
    assert cached.stats.replayed_calls == (11 if mode == "reduce-overhead" else 0)


class Moving(modules.Net):
    """Takes its timestep from any device, as diffusers' UNets do."""

    def forward(self, sample, timestep, scale):
        if torch.is_tensor(timestep):
            timestep = timestep[None].to(sample.device)
        return super().forward(sample, timestep, scale)


def test_a_model_that_tells_a_cpu_timestep_from_another(shared_cache):
    class Telling(modules.Net):
        def forward(self, sample, timestep):
            return sample * timestep.to(sample.device) + (timestep.device.type == "cpu")

    def run(module):
        return module(gpu.inputs()[0], torch.tensor(2))

    gpu.twins(shared_cache, lambda: gpu.net(cls=Telling), run).agree()


def test_a_torch_for_rocm_runs_eagerly(tmp_path, monkeypatch, warnings_logged):
    twins = gpu.twins(tmp_path)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    machine._machine_key.cache_clear()
    twins.agree(eager=True)
    assert "this torch is for AMD's (ROCm)" in warnings_logged()[0]


def test_a_cpu_model_leaves_cuda_alone_so_that_workers_can_fork(shared_cache, tmp_path):
    for device in ("cpu", "cuda"):
        module = gpu.net(device)
        with warmpipe.attach(module, cache_dir=shared_cache):
            module(*gpu.inputs(device), scale=1.0)
        warmpipe.save_pipe(module, tmp_path)
    script = """
        from support.modules import inputs, net
        cache, module = warmpipe.Cache(sys.argv[1]), net()
        (entry,) = cache.entries(filters=["device=cpu"])
        cache.load(entry.id, module)(*inputs(), scale=1.0)
        cached = warmpipe.load_pipe(module, sys.argv[1])
        module(*inputs(), scale=1.0)
        report(cached, started=torch.cuda.is_initialized())
    """
    ran = scripts.run(script, tmp_path, **scripts.NO_COMPILER)
    assert (ran["compiled_calls"], ran["started"]) == (1, False)
