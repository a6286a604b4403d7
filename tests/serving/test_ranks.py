"""Two ranks of `torch.distributed` that share a cold cache."""

import pytest

from support import scripts

RANK = """
    import datetime
    import torch.distributed as dist
    from support.modules import inputs, with_body
    torch.set_grad_enabled(False)
    rank, meeting = int(sys.argv[1]), f"file://{sys.argv[2]}"
    patience = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", meeting, patience, world_size=2, rank=rank)

    def own_share(self, sample, timestep):
        return self.conv(sample.chunk(dist.get_world_size())[dist.get_rank()])

    def summed(self, sample, timestep):
        dist.all_reduce(hidden := self.conv(sample))
        return hidden.tanh()

    found = {}
    for body, scale in (own_share, 1), (summed, rank + 1):
        ours, plain = with_body(body), with_body(body)
        cached = warmpipe.attach(ours)
        sample, timestep = inputs(batch=2)
        calls = [(sample * scale / step, timestep) for step in (1, 2)]
        error = max(distance(ours(*each), plain(*each)) for each in calls)
        found[body.__name__] = error < 1e-5, cached.stats.compiled_calls, cached.stats.eager_calls
    dist.barrier()
    report(**found)
"""


@pytest.mark.compiles
def test_no_rank_gets_anothers_result_or_waits_for_ever(tmp_path):
    settings = {"WARMPIPE_CACHE_DIR": tmp_path / "cache", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [scripts.start(RANK, rank, tmp_path / "meeting", **settings) for rank in range(2)]
    try:
        for found in map(scripts.finish, ranks):
            assert (found["own_share"], found["summed"]) == ([True, 2, 0], [True, 0, 2])
            assert "it communicates with other ranks (c10d::allreduce_)" in found["log"]
    finally:
        for rank in ranks:
            rank.kill()
