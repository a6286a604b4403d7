"""The compiled library: what it holds, where it runs, and how it is loaded."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import warmpipe
from support import scripts
from support.graphs import library_of
from support.modules import Net, inputs, net
from support.twins import Twins, distance
from warmpipe.graph.device.machine import machine_key
from warmpipe.graph.torch_compat import internals
from warmpipe.store import Store

pytestmark = pytest.mark.compiles


def blobs_of(cache, entry):
    store = Store(cache.dir)
    return store.read(store.get(entry.id))


def test_an_entry_holds_no_weights_inputs_or_local_paths(shared_cache):
    cache, module = warmpipe.Cache(shared_cache), net()
    entry = cache.compile(module, inputs())
    stored = b"".join(blobs_of(cache, entry).values()) + Store(cache.dir).get(entry.id).encode()
    for tensor in (module.conv.bias, module.offset, inputs()[0].flatten()[:4]):
        assert tensor.numpy().tobytes() not in stored
    for path in (sys.prefix, sys.base_prefix, str(Path.home()) + "/", "warmpipe-scratch", __file__):
        assert path.encode() not in stored


class Reducing(Net):
    def forward(self, sample):
        return (sample * self.mix).square().sum() + sample.var(0)


def test_a_graph_built_with_one_thread_runs_on_many(tmp_path):
    sample = torch.randn(64, 4096, generator=torch.Generator().manual_seed(0))
    save_file({"sample": sample}, tmp_path / "sample")
    script = """
        import os
        from safetensors.torch import load_file
        from graph.test_native import Reducing, net
        module, sample = net(cls=Reducing), load_file(sys.argv[1] + "/sample")["sample"]
        cached = warmpipe.attach(module, cache_dir=sys.argv[1] + "/cache", on_miss=sys.argv[2])
        before = len(os.listdir("/proc/self/task"))
        actual = module(sample)
        started = len(os.listdir("/proc/self/task")) - before
        cached.detach()
        report(cached, started=started, error=distance(actual, module(sample)))
    """
    assert scripts.run(script, tmp_path, "compile", OMP_NUM_THREADS=1)["compiles"] == 1
    served = scripts.run(script, tmp_path, "raise", OMP_NUM_THREADS=40, MKL_DYNAMIC="false")
    assert (served["compiled_calls"], served["eager_calls"]) == (1, 0)
    assert served["started"] >= 39
    assert served["error"] < 1e-5


def test_a_graph_for_a_lower_cpu_level_uses_nothing_above_it(tmp_path, monkeypatch):
    level = machine_key(torch.device("cpu")).cpu_level
    if level not in ("x86-64-v3", "x86-64-v4"):
        pytest.skip("this CPU has no lower level")
    lower, too_wide = {"x86-64-v4": ("x86-64-v3", "%zmm"), "x86-64-v3": ("x86-64-v2", "%ymm")}[
        level
    ]
    cache = warmpipe.Cache(tmp_path / "cache")
    native = cache.compile(net(), inputs(size=32))
    with monkeypatch.context() as patch:
        patch.setenv("WARMPIPE_CPU_LEVEL", lower)
        with pytest.raises(warmpipe.ArtifactMismatch, match=f"cpu level +cached {level}"):
            cache.load(native.id, net())
        portable = cache.compile(net(), inputs(size=32))

    def instructions(entry):
        (tmp_path / "graph.so").write_bytes(library_of(cache, entry))
        return subprocess.check_output(["objdump", "-d", tmp_path / "graph.so"], text=True)

    assert too_wide in instructions(native)
    assert too_wide not in instructions(portable)
    cache.remove(native.id)
    Twins(
        net, lambda module: module(*inputs(size=32)), cache_dir=cache.dir, on_miss="raise"
    ).agree()


def test_an_unknown_private_loader_falls_back_to_the_public_one(shared_cache, monkeypatch):
    cache = warmpipe.Cache(shared_cache)
    entry = cache.compile(net(), inputs())
    monkeypatch.delattr(torch._C._aoti, "AOTIModelContainerRunnerCpu")
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    assert internals.load_library(Path("graph.so"), torch.device("cpu"), 1) is None
    module = net()
    graph = cache.load(entry.id, module)
    assert distance(graph(*inputs()), module(*inputs())) < 1e-5
    module.mix.data = module.mix.data.double()
    with pytest.raises(warmpipe.ArtifactMismatch, match="mix dtype"):
        graph(*inputs())


def stack_flags(library, folder):
    (folder / "graph.so").write_bytes(library)
    headers = subprocess.check_output(["readelf", "-lW", folder / "graph.so"], text=True)
    return next(line.split()[-2] for line in headers.splitlines() if "GNU_STACK" in line)


def test_a_library_asks_for_no_executable_stack(shared_cache, tmp_path):
    cache = warmpipe.Cache(shared_cache)
    library = library_of(cache, cache.compile(net(), inputs()))
    assert stack_flags(library, tmp_path) == "RW"


def test_autocast(shared_cache):
    def run(module, enabled):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            return module(*inputs())

    twins = Twins(net, run, tolerance=1e-2, cache_dir=shared_cache)
    twins.agree(enabled=False)
    twins.other_graphs(enabled=True, moved=False)
    assert distance(run(twins.target, True), run(twins.target, False)) > 3e-4
