"""What each rank does in `tests/serving/test_ranks.py`."""

import dataclasses
import os
import signal
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

import warmpipe
from support.modules import Block, Stack, stack, stack_input
from support.ranks import counting_collectives
from support.twins import distance
from support.versions import IS_OLDEST_TORCH

SERVED = "parts" if IS_OLDEST_TORCH else "whole"
"""How a module is served that reduces over the ranks."""


@torch.library.custom_op("ranks_test::total", mutates_args=())
def total(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(x := x.clone())
    return x


total.register_fake(torch.empty_like)


class Talkative(nn.Module):
    """Makes each kind of collective, some with no use for the result, on its share of the rows."""

    def __init__(self, group):
        super().__init__()
        torch.manual_seed(0)
        self.block, self.group = Block(), group
        self.eval()

    def forward(self, hidden):
        size = dist.get_world_size()
        own = self.block(hidden.chunk(size)[dist.get_rank()])
        dist.all_reduce(own * 2)
        dist.all_reduce(most := own.clone(), dist.ReduceOp.MAX, self.group, async_op=True).wait()
        dist.all_gather(pieces := [torch.empty_like(own) for _ in range(size)], own + most)
        dist.all_gather_into_tensor(whole := torch.empty_like(hidden), own)
        dist.all_to_all_single(swapped := torch.empty_like(whole), torch.cat(pieces))
        dist.broadcast(first := own.sin(), src=0)
        dist.barrier()
        summed = functional.all_reduce(swapped + whole, "sum", self.group)
        return total(summed.tanh()) + first.mean(0)


def served(ours, plain, cached, calls=2):
    """Calls both with inputs of this rank's own. The ranks must agree on the collectives."""
    errors, extra = [], 0
    for step in range(calls):
        hidden = stack_input(4) * (dist.get_rank() + 1) / (step + 1)
        with counting_collectives() as ours_made:
            actual = ours(hidden)
        with counting_collectives() as plain_made:
            errors.append(distance(actual, plain(hidden)))
        extra += ours_made[0] - plain_made[0]
    (report,) = cached.report()
    facts = {"is_right": max(errors) < 1e-5, "extra_collectives": extra, "state": report.state}
    return dataclasses.asdict(cached.stats) | facts | {"report": str(report)}


def talk(group, **options):
    ours, plain = Talkative(group), Talkative(group)
    return served(ours, plain, warmpipe.attach(ours, **options))


def cold_and_mixed():
    """A cold start on one cache. Then rank 0 stays warm, and rank 1 has an empty cache."""
    found = {"cold": talk(dist.new_group())}
    group = dist.new_group()  # It has another name than the one that the graph was built with.

    def mixed(**options):
        empty = {"cache_dir": tempfile.mkdtemp(dir=os.environ["MEETING"]), **options}
        return empty if dist.get_rank() else {"on_miss": "raise"}

    found["eager"] = talk(group, **mixed(on_miss="eager"))
    found["compile"] = talk(group, **mixed(on_miss="compile"))
    ours, plain = Talkative(group), Talkative(group)
    cached = warmpipe.attach(ours, **mixed(on_miss="background"))
    deadline, is_done = time.monotonic() + 600, torch.zeros(())
    while not is_done and time.monotonic() < deadline:  # Both go on serving during the build.
        found["background"] = served(ours, plain, cached)
        assert found["background"]["is_right"]
        is_done = torch.tensor(float(found["background"]["state"] == SERVED))
        dist.all_reduce(is_done, dist.ReduceOp.MIN)
        time.sleep(0.2)

    os.environ["CXX"] = "/bin/false"
    found["failed build"] = talk(group, **mixed())
    found["warm"] = warmed(group, **mixed(on_miss="eager"))
    return found


class Schedule:
    """A pipeline that makes the same call three times."""

    components = ()

    def __init__(self, group):
        self.transformer = Talkative(group)

    def __call__(self):
        return [self.transformer(stack_input(4)) for _ in range(3)]


def warmed(group, **options):
    ours, plain = Schedule(group), Schedule(group)
    cached = warmpipe.attach(ours, jobs=2, **options)
    with counting_collectives() as ours_made:
        cached.warm()
    with counting_collectives() as plain_made:
        plain()
    return {"extra_collectives": ours_made[0] - plain_made[0]}


class Passing(Stack):
    def forward(self, hidden):
        hidden = self.blocks[0](hidden)
        dist.recv(hidden, 0) if dist.get_rank() else dist.send(hidden, 1)
        return self.blocks[1](hidden)


def tensor_parallel(mesh):
    from torch.distributed.tensor import parallel

    plan = {"blocks.*.up": parallel.ColwiseParallel(), "blocks.*.down": parallel.RowwiseParallel()}
    return parallel.parallelize_module(stack(), mesh, plan)


def fully_sharded(mesh):
    from torch.distributed.fsdp import fully_shard

    module = stack()
    for each in (*module.blocks, module):
        fully_shard(each, mesh=mesh)
    return module


def sharded_models():
    mesh, found = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)), {}
    for name, make, on_miss in [
        ("tensor parallel", tensor_parallel, "compile"),
        ("fsdp", fully_sharded, "background"),
        ("send", lambda _: stack(cls=Passing), "compile"),
    ]:
        ours, plain = make(mesh), make(mesh)
        cached = warmpipe.attach(ours, on_miss=on_miss)
        served(ours, plain, cached, calls=1)
        cached.wait()
        found[name] = served(ours, plain, cached)
    return found


def lose_a_rank(when):
    """Rank 1 is killed. Rank 0 must get an error from its call, and must not repeat that call."""
    module = Talkative(dist.new_group())
    cached = warmpipe.attach(module)
    if when == "serving":
        module(stack_input(4))
    marker = Path(os.environ["MEETING"], "locked")
    if dist.get_rank():
        if when == "building":
            from warmpipe.graph import build

            def die(*_, **__):
                marker.touch()
                time.sleep(3)  # Rank 0 is waiting for the lock by then.
                os.kill(os.getpid(), signal.SIGKILL)

            build.GraphBuild = die
            module(stack_input(4))
        os.kill(os.getpid(), signal.SIGKILL)
    while when == "building" and not marker.exists():
        time.sleep(0.05)
    try:
        module(stack_input(4))
    except RuntimeError as error:
        return {"error": str(error), **dataclasses.asdict(cached.stats)}
