"""Graphs with collectives on a GPU. Real ranks talk through gloo, so NCCL sends nothing."""

import pytest
import torch
import torch.distributed as dist

from support import gpu, models, parallel, ranks, scripts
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


def require_served(found, case):
    for rank in found:
        assert rank[case]["reports"] == ["transformer: compiled whole"]
        assert (rank[case]["compiled_calls"], rank[case]["eager_calls"]) == (2, 0)
        assert rank[case]["error"] < 0.01


def test_ring_attention_is_built_ahead_of_time(tmp_path):
    parallel.pipeline("flux")[0].save_pretrained(tmp_path / "flux")
    shapes = f"prompt_embeds=1x8x{models.WIDTH}", f"pooled_prompt_embeds=1x{models.WIDTH}"
    job = [
        *("./flux", "--dtype", "fp16", "--parallel", "ring=2", "--size", 16, "--no-guidance"),
        *("--components", "transformer", "--shapes", shapes[0], "--shapes", shapes[1]),
        *("--arg", "num_inference_steps=2"),
    ]
    step = "transformer.set_attention_backend('_native_cudnn')"
    settings = {"WARMPIPE_CACHE_DIR": tmp_path / "cache"}
    assert step in scripts.cachectl("build", *job, status=2, cwd=tmp_path, **settings).stderr
    scripts.cachectl("build", *job, "--setup", step, cwd=tmp_path, **settings)
    settings |= {"WARMPIPE_ON_MISS": "raise", **scripts.NO_COMPILER}
    require_served(ranks.launch(2, parallel.serve, "flux:ring", **settings), "flux:ring")


@pytest.mark.wide
@pytest.mark.parametrize(("count", "case"), [(2, "wan:ring"), (2, "flux:tensor"), (4, "flux:both")])
def test_ranks_compile_once_and_then_start_warm(count, case, tmp_path):
    for compiles, settings in (1, {}), (0, scripts.NO_COMPILER):
        found = ranks.launch(count, parallel.serve, case, WARMPIPE_CACHE_DIR=tmp_path, **settings)
        require_served(found, case)
        assert sum(rank[case]["compiles"] for rank in found) == compiles


def test_a_rank_of_nccl_is_warned_before_it_keeps_the_others_waiting(tmp_path):
    script = """
        from support import gpu
        import torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=2)
        for on_miss in ("background", "compile"):
            print(on_miss, file=sys.stderr)
            gpu.twins(sys.argv[1], on_miss=on_miss).agree(eager=True)
        report()
    """
    log = scripts.run(script, tmp_path, **scripts.NO_COMPILER)["log"]
    in_background, blocking = log.split("\ncompile\n")
    assert "NCCL ends the job" in blocking and "NCCL ends the job" not in in_background
