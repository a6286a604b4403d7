"""Building for a GPU: what it needs, what it leaves behind, and what is in the entry."""

import contextlib
import fcntl
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from accelerate import cpu_offload_with_hook
from torch.nn.attention import SDPBackend, sdpa_kernel

import warmpipe
from support import gpu, scripts
from support.graphs import library_of
from support.modules import Net
from support.repeats import blocks_spared, chain, chain_inputs
from support.twins import distance
from warmpipe.graph.compiler import client
from warmpipe.graph.compiler.protocol import PACKAGE_FILE
from warmpipe.system import forks, prebuilt

pytestmark = [pytest.mark.gpu, pytest.mark.compiles]


@contextlib.contextmanager
def children_at_their_end():
    """Lists what each compiler child that has built a graph had, just before it was ended."""
    ends, stop = [], client._Child.stop

    def note_and_stop(child):
        if (child.folder / PACKAGE_FILE).exists():
            helpers = psutil.Process(child.process.pid).children(recursive=True)
            end = SimpleNamespace(helpers=[" ".join(helper.cmdline()) for helper in helpers])
            end.headers = "".join(path.read_text() for path in child.folder.glob("common*.h"))
            end.ptx = {file.stem: file.read_text() for file in child.folder.rglob("triton_*.ptx")}
            end.timed = list(child.folder.rglob("*.best_config"))
            ends.append(end)
        stop(child)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client._Child, "stop", note_and_stop)
        yield ends


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    cache = warmpipe.Cache(tmp_path_factory.mktemp("built"))
    with children_at_their_end() as ends:
        entry = cache.compile(gpu.net(), gpu.inputs())
    return cache, entry, ends[0]


def test_no_toolkit_is_needed_and_the_library_names_the_driver(built, tmp_path):
    cache, entry, _ = built
    assert {check.name: check.status for check in cache.doctor()}["gpu builds"] == "ok"
    (tmp_path / "graph.so").write_bytes(library_of(cache, entry))
    linked = subprocess.check_output(["readelf", "-d", tmp_path / "graph.so"], text=True)
    assert "[libcuda.so.1]" in linked


def test_an_entry_holds_no_local_paths(built):
    stored = b"".join(path.read_bytes() for path in built[0].dir.glob("v1/blobs/*/*"))
    assert b"triton_poi_fused" in stored
    for path in (sys.prefix, sys.base_prefix, f"{Path.home()}/", "warmpipe-scratch"):
        assert path.encode() not in stored


def test_the_child_prepares_no_cpu_headers(built):
    prepared = built[2].headers
    assert "aoti_include/cuda.h" in prepared
    assert "cpu.h" not in prepared
    assert "cpp_prefix.h" not in prepared


def test_kernels_are_compiled_side_by_side(built):
    assert any("compile_worker" in helper for helper in built[2].helpers)


@pytest.mark.parametrize(("cores", "gigabytes", "workers"), [(3, 100, 3), (64, 2, 4), (64, 0, 1)])
def test_the_workers_fit_the_container(cores, gigabytes, workers, tmp_path):
    script = f"""
        from pathlib import Path
        from warmpipe.graph.compiler import cuda
        cuda.capacity.cores, cuda.capacity.free_memory = lambda: {cores}, lambda: {gigabytes << 30}
        cuda.AsyncCompile.use_process_pool = lambda: report(workers=cuda.config.compile_threads)
        cuda.prepare(Path(sys.argv[1]))
    """
    assert scripts.run(script, tmp_path / "cuda")["workers"] == workers


class Rotary(torch.nn.Module):
    """Like Flux's blocks: a table in float64, long sums in bfloat16, and casts between them."""

    def forward(self, hidden, places):
        steps = torch.arange(hidden.shape[-1], device=hidden.device, dtype=torch.float64)
        table = torch.outer(places.double(), steps).cos().float()
        mix = hidden[0, : hidden.shape[-1]]
        for shift in range(3):
            hidden = (hidden.float() * table + shift).to(hidden.dtype) @ mix
        gate = hidden
        for factor in (0.75, 0.5, 0.25, 0.75, 0.5, 0.25):
            gate = gate * factor + hidden
        return gate @ mix


@pytest.fixture(scope="module")
def rotary(tmp_path_factory):
    """The PTX of each kernel of that module."""
    torch.manual_seed(0)
    hidden = (torch.randn(4, 32, 16) / 4).to("cuda", torch.bfloat16)
    cache = warmpipe.Cache(tmp_path_factory.mktemp("rotary"))
    with children_at_their_end() as ends:
        cache.compile(Rotary().eval(), (hidden, torch.arange(32).cuda()))
    return ends[0].ptx


def test_no_multiply_and_add_are_fused_across_a_rounding(rotary):
    assert any("bf16" in text for text in rotary.values())
    assert [name for name, text in rotary.items() if "fma.rn.bf16" in text] == []


def test_a_table_of_cosines_is_computed_once(rotary):
    assert len([name for name, text in rotary.items() if "fma.rn.f64" in text]) == 1


def test_the_library_leaves_alignment_to_the_runner(built):
    assert b"not aligned at run time" not in library_of(*built[:2])


def test_a_plain_graph_names_no_multiprocessors(built):
    (manifest,) = built[0].dir.glob("v1/entries/**/*.json")
    named = json.loads(manifest.read_text())["key"]["machine"]["gpu_capability"]
    assert named == "{}.{}".format(*torch.cuda.get_device_capability())


def test_jobs_take_turns_at_timing_kernels(tmp_path):
    lock, cache = client._keeper.timing_lock, warmpipe.Cache(tmp_path)
    waiter = re.compile(rf"-> POSIX .*:{os.fstat(lock).st_ino} ")
    with ThreadPoolExecutor() as pool:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # As another job would.
        try:
            building = pool.submit(cache.compile, gpu.net(), gpu.inputs())
            while not waiter.search(Path("/proc/locks").read_text()):
                assert not wait([building], 0.1).done, "it did not wait for its turn"
        finally:
            fcntl.lockf(lock, fcntl.LOCK_UN)
    assert building.result().device == "cuda"


def test_no_kernel_is_timed_beside_requests(built, tmp_path):
    twins = gpu.twins(tmp_path, on_miss="background")
    with children_at_their_end() as ends:
        twins.agree(eager=True)
        assert twins.cached.wait()
    twins.same_graph(scale=0.5)
    assert (ends[0].timed, built[2].timed != []) == ([], True)


def test_a_host_with_an_older_cpu_serves_the_graph(built, monkeypatch, tmp_path):
    cache, entry, _ = built
    (tmp_path / "graph.so").write_bytes(library_of(cache, entry))
    assert "%ymm" not in subprocess.check_output(
        ["objdump", "-d", tmp_path / "graph.so"], text=True
    )
    monkeypatch.setenv("WARMPIPE_CPU_LEVEL", "x86-64-v2")
    assert gpu.twins(cache.dir, run=lambda net: net(*gpu.inputs()), on_miss="raise").agree().loads


def test_equal_blocks_are_not_shared_so_that_kernels_can_span_them(tmp_path):
    twins = gpu.twins(
        tmp_path, lambda: chain([1.0] * 3).cuda(), lambda net: net(*chain_inputs(device="cuda"))
    )
    with blocks_spared() as spared:
        twins.agree()
    assert spared == [0]


class Positions(torch.nn.Module):
    """Its table has no row for a longer input. Nothing but an index says so."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(8, 4)

    def forward(self, hidden, timestep):
        # As a float, the timestep is one past the table's end.
        row = timestep.long() - 1 if timestep.is_floating_point() else timestep
        places = torch.arange(hidden.shape[1], device=hidden.device)
        return hidden + self.table(places) * self.table(row)


def test_no_trial_input_ends_the_context(tmp_path):
    def run(module, length):
        return module(torch.ones(2, length, 4).cuda(), torch.tensor(8.0).cuda())

    twins = gpu.twins(tmp_path, lambda: Positions().eval().cuda(), run, dynamic=True)
    assert twins.agree(length=6).compiles == 1
    rise = twins.agree(length=8)
    assert (rise.compiles, rise.checks) == (0, 1)


def test_a_background_build_lets_offloaded_weights_go(tmp_path):
    def make():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.SiLU()).eval()

    sample = torch.randn(1, 1024).cuda()
    expected = make().cuda()(sample)
    module, hook = cpu_offload_with_hook(make(), "cuda")
    cached = warmpipe.attach(module, cache_dir=tmp_path, on_miss="background")
    module(sample)
    loaded = torch.cuda.memory_allocated()
    hook.offload()
    assert not cached.wait(0)
    assert loaded - torch.cuda.memory_allocated() >= module[0].weight.nbytes
    assert cached.wait()
    assert distance(module(sample), expected) < 2e-3
    assert (cached.stats.compiles, cached.stats.compiled_calls) == (1, 1)


def test_a_background_trace_lets_weights_go_that_are_moved_by_hand(tmp_path, caplog):
    caplog.set_level("INFO", "warmpipe")
    module = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Tanh()).eval().cuda()
    with torch.inference_mode():
        sample = torch.randn(1, 1024).cuda()
        expected = module(sample)
    cached = warmpipe.attach(module, cache_dir=tmp_path, on_miss="background")
    loaded = torch.cuda.memory_allocated()
    with forks.postponed(), torch.inference_mode():
        module(sample)
    module.cpu()
    while loaded - torch.cuda.memory_allocated() < module[0].weight.nbytes // 2:
        assert not cached.wait(0.02), "the build held the weights to its end"
    assert cached.wait()
    assert [r.threadName for r in caplog.records if "tracing" in r.message] == ["warmpipe-build"]
    with torch.no_grad():
        assert distance(module.cuda()(sample), expected) < 2e-3
    assert (cached.stats.compiles, cached.stats.compiled_calls) == (1, 1)


@pytest.mark.wide
def test_two_graphs_are_built_at_once_from_kept_headers(built, tmp_path):
    class Pair(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = gpu.net(), gpu.convolutions()

        def forward(self, sample, timestep):
            return self.first(sample, timestep) + self.second(sample)

    kept = {path: path.stat().st_ino for path in prebuilt.folder().iterdir()}
    twins = gpu.twins(
        tmp_path,
        lambda: Pair().eval(),
        lambda pair: pair(*gpu.inputs()),
        components=["first", "second"],
        jobs=2,
    )
    twins.cached.warm(*gpu.inputs())
    assert (twins.cached.stats.compiles, twins.cached.stats.eager_calls) == (2, 0)
    twins.same_graph()
    assert {path: path.stat().st_ino for path in prebuilt.folder().iterdir()} == kept != {}


@pytest.mark.parametrize(
    ("backend", "precision"), [("cudnn.conv", "ieee"), ("cuda.matmul", "tf32")]
)
def test_float32_precision_set_in_the_newer_way(backend, precision, tmp_path):
    script = f"""
        from support import gpu
        torch.backends.{backend}.fp32_precision = "{precision}"
        def make():
            return torch.nn.Sequential(gpu.convolutions(), torch.nn.Linear(8, 8).cuda()).eval()
        twins = gpu.twins(sys.argv[1], make, lambda net: net(gpu.inputs()[0]))
        twins.agree()
        report(twins.cached, precision=torch.backends.{backend}.fp32_precision)
    """
    ran = scripts.run(script, tmp_path)
    assert (ran["compiles"], ran["precision"]) == (1, precision)


class Attending(Net):
    def forward(self, query):
        return torch.nn.functional.scaled_dot_product_attention(query, query * self.mix, query)


def test_the_priority_of_attention_kernels_is_in_the_key_and_is_followed(tmp_path):
    cache, module = warmpipe.Cache(tmp_path), gpu.net(dtype=torch.half, cls=Attending)
    query = torch.randn(1, 2, 16, 64).to("cuda", torch.half)
    kernels = {"flash": SDPBackend.FLASH_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}
    for first, second in (("flash", "efficient"), ("efficient", "flash")):
        with sdpa_kernel([kernels[first], kernels[second]], set_priority=True):
            library = library_of(cache, cache.compile(module, (query,)))
        assert f"dot_product_{first}_attention".encode() in library
        assert f"dot_product_{second}_attention".encode() not in library
