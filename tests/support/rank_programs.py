"""Random modules that read their process groups, and jobs of one real process to run them in."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

# Each takes the module, and returns a number.
READS = {
    "size of the held world": lambda m: m.world.size(),
    "rank in the held world": lambda m: m.world.rank(),
    "world size": lambda m: dist.get_world_size(),
    "rank": lambda m: dist.get_rank(),
    "size of a group": lambda m: m.group.size(),
    "members": lambda m: sum(dist.get_process_group_ranks(m.group)),
    "back end": lambda m: 2 * (dist.get_backend() == "gloo"),
    "back end of a group": lambda m: 2 * (dist.get_backend(m.group) == "gloo"),
    "config": lambda m: len(dist.get_backend_config()),
    "name": lambda m: 2 * (m.world.name() == "gloo"),
    "description": lambda m: len(m.group.group_desc),
}


class AmongRanks(nn.Linear):
    def __init__(self, names, group):
        torch.manual_seed(0)
        super().__init__(4, 4)
        self.reads = [READS[name] for name in names]
        self.world, self.group = dist.group.WORLD, group

    def forward(self, sample):
        value = super().forward(sample)
        for read in self.reads:
            value = value.sin() + read(self)
        return value


def jobs(rng):
    """Yields jobs, each of which differs from the first in one way."""
    size = rng.choice([1, 1, 3])
    first = {"backend": "fake", "rank": 0, "size": size, "peer": size - 1, "label": "ring"}
    changes = [{"size": size + 2}, {"label": "ulysses"}]
    changes += [{"backend": "gloo"}] if size == 1 else [{"rank": 2, "peer": 0}, {"peer": 1}]
    return [first, *(first | change for change in changes), first]


@contextlib.contextmanager
def in_job(backend, rank, size, peer, label):
    """Sets up `torch.distributed`, and yields a group of this rank and its peer."""
    store = FakeStore() if backend == "fake" else dist.HashStore()
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"), mock.patch("sys.excepthook"):
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        try:
            yield dist.new_group(sorted({rank, peer}), group_desc=label)
        finally:
            dist.destroy_process_group()
