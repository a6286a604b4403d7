"""What a trace makes of each way to read a rank or a group. One process acts as each rank."""

import functools
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from support.keys import Watcher
from support.modules import inputs, with_body
from support.rank_programs import in_job
from support.twins import Twins
from support.versions import IS_OLDEST_TORCH
from warmpipe import ArtifactMismatch
from warmpipe.graph.errors import ModelFault
from warmpipe.graph.ranks import collectives, stand_ins
from warmpipe.graph.ranks.pretending import as_rank
from warmpipe.graph.torch_compat import torch_versions
from warmpipe.graph.tracing import attempts
from warmpipe.keys.matching import broken_conditions


def described(body):
    module = with_body(body)
    module.mesh = init_device_mesh(
        "cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("a", "b")
    )
    module.group = module.mesh.get_group("a")
    return Watcher(module, *inputs(batch=4)).call()


def ranks_served(body, builder=1):
    """The ranks of four that the builder's graph serves. On each, it must give eager's result."""
    with as_rank(builder, 4):
        built = described(body)
        exported = attempts.trace(built, dynamic=False)
        held = built.fingerprint.readings.groups | {"the world": dist.group.WORLD}
        names = [next(n for n in held if held[n] is group) for group in exported.groups]
    program = torch_versions.unguarded_module(torch.export.load(io.BytesIO(exported.program)))
    served = []
    for rank in range(4):
        with as_rank(rank, 4), torch.no_grad():
            call = described(body)
            assert call.request.key == built.request.key
            if not [*broken_conditions(exported.call.conditions, call.request.variables)]:
                with stand_ins.alone() as eager_calls:
                    expected = call.module(*inputs(batch=4))
                groups = [*map(call.fingerprint.readings.group, names)]
                with stand_ins.alone() as calls, collectives.using(groups):
                    actual = program(*call.arguments.tensors.values(), *call.weights)[0]
                torch.testing.assert_close(actual, expected)
                assert calls == eager_calls
                served.append(rank)
    return served


def written_share(self, x, t):
    (y := x * 2).chunk(4)[dist.get_rank()].zero_()
    return y


def reduced(self, x, t):
    self.group.allreduce([y := x * 2]).wait()
    return y


def gathered_argument(self, x, t):
    dist.group.WORLD.allgather([parts := [torch.empty_like(x) for _ in range(4)]], [x]).wait()
    return torch.cat(parts)


def spread(self, x, t):
    whole = DTensor.from_local(x, self.mesh, [Replicate(), Replicate()]) * 2
    return whole.redistribute(placements=[Shard(0), Shard(2)]).to_local() + 1


ALL = [0, 1, 2, 3]
ROUTES = {
    "chunk": (lambda self, x, t: x.chunk(4)[dist.get_rank()] * 2, ALL),
    "ring": (lambda self, x, t: x.split(2, 2)[(dist.get_rank() + 3) % 4] * 2, ALL),
    "slice": (lambda self, x, t: x[..., (r := dist.get_rank()) * 2 : (r + 1) * 2] * 2, ALL),
    "slice cut short": (lambda self, x, t: x[(r := dist.get_rank()) : r + 2] * 2, [0, 1, 2]),
    "narrow": (lambda self, x, t: x.narrow(2, self.mesh.get_local_rank("b") * 4, 4) * 2, ALL),
    "scale": (lambda self, x, t: x * (self.group.rank() + 1), ALL),
    "branch": (lambda self, x, t: x * 2 if dist.get_rank() == 0 else x * 3, [1, 2, 3]),
    "in a list": (lambda self, x, t: x * [5, 6][dist.get_rank(self.group)], [0, 1]),
    "uneven chunks": (lambda self, x, t: x.tensor_split(4, 1)[dist.get_rank()] * 2, [1]),
    "coordinate": (lambda self, x, t: x * (self.mesh.get_coordinate()[1] + 2), [1]),
    "DTensor's own share": (spread, [1]),
    "returned view": (lambda self, x, t: x.chunk(4)[dist.get_rank()], [1]),
    "written view": (written_share, [1]),
    "group's method": (reduced, ALL),
    "argument to a method": (gathered_argument, ALL),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_graph_serves_just_the_ranks_that_it_is_right_for(route):
    body, expected = ROUTES[route]
    if IS_OLDEST_TORCH and body in (spread, reduced):
        with pytest.raises(ModelFault, match=r"DTensorSpec|this torch hides"):
            ranks_served(body)
    else:
        assert ranks_served(body) == expected


def test_a_pretended_rank_gets_nothing_of_the_one_before():
    for rank in range(4):
        with as_rank(rank, 4):
            x, timestep = inputs(batch=4)
            share = (x * 2 + 1).chunk(2)[rank // 2].chunk(2, 2)[rank % 2]
            assert torch.equal(described(spread).module(x, timestep), share)


def test_a_pretended_rank_gets_an_answer_to_a_reduction_that_no_graph_repeats():
    with as_rank(0, 2):
        share, weighted_sum = torch.full([2], torch.nan), dist._make_nccl_premul_sum(0.5)
        dist.reduce_scatter_tensor(share, torch.ones(4), weighted_sum)
    assert share.isfinite().all()


def test_a_trial_does_not_let_a_collective_write_to_an_argument():
    with as_rank(0, 2):
        call = described(lambda self, x, t: dist.broadcast(x, 1) or x * 2)
        with pytest.raises(ModelFault, match="it changes the argument x"):
            attempts.trace(call, dynamic=False)
    assert torch.equal(call.arguments.tensors["x"], inputs(batch=4)[0])


@functools.cache
def agreed_size():
    dist.broadcast(size := torch.tensor([3]), 1)
    return int(size)


def test_no_made_up_answer_is_memoized():
    with as_rank(0, 2), pytest.raises(ModelFault, match="memoizes what other ranks answer"):
        attempts.trace(described(lambda self, x, t: x * agreed_size()), dynamic=False)
    assert agreed_size.cache_info().currsize == 0


def own_share(self, x, t):
    share = x.chunk(dist.get_world_size())[dist.get_rank()]
    return share * 2 if dist.get_rank() < 3 else share


@pytest.mark.compiles
def test_other_ranks_load_the_graph_or_are_told_why_not(tmp_path):
    def serve(rank, world_size, on_miss="raise"):
        with as_rank(rank, world_size):
            make, run = (lambda: with_body(own_share)), (lambda module: module(*inputs(batch=4)))
            return Twins(make, run, cache_dir=tmp_path, on_miss=on_miss).agree()

    assert (serve(0, 4, "compile").compiles, serve(2, 4).loads) == (1, 1)
    with pytest.raises(ArtifactMismatch, match=r"rank +cached rank < 3, requested 3"):
        serve(3, 4)
    with pytest.raises(ArtifactMismatch, match=r"world size +cached world size == 4, requested 2"):
        serve(0, 2)


class Mean(nn.Linear):
    def forward(self, x):
        return super().forward(x) / self.group.size()


class Asking(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if dist.get_backend() == "gloo" else 1)


def served(cls, cache_dir, **how):
    def make():
        torch.manual_seed(0)
        module = cls(4, 4).eval()
        module.group = dist.group.WORLD
        return module

    return Twins(make, lambda module: module(torch.ones(2, 4)), cache_dir=cache_dir).agree(**how)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("cls", "jobs"), [(Mean, [("fake", 2), ("fake", 4)]), (Asking, [("fake", 1), ("gloo", 1)])]
)
def test_the_size_and_the_back_end_of_the_default_group_count(cls, jobs, tmp_path):
    for backend, size in jobs:
        with in_job(backend, 0, size, 0, "alone"):
            assert served(cls, tmp_path).compiles == 1


def test_a_pretended_rank_leaves_a_question_about_the_back_end_to_python(tmp_path, warnings_logged):
    with as_rank(0, 2):
        served(Asking, tmp_path, eager=True)
    assert "back end, which only the real job has" in warnings_logged()[0]
