"""Lets one process act as any rank of a job, to build that rank's graphs ahead of time."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from unittest.mock import patch

import torch.distributed as dist

from warmpipe.errors import UsageError
from warmpipe.graph.ranks import groups, stand_ins


@contextlib.contextmanager
def as_rank(rank: int, world_size: int) -> Iterator[None]:
    """Sets up `torch.distributed` with no other process. Collectives get made-up answers."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # It adds the back end.

    if groups.world() is not None:
        raise UsageError("torch.distributed is set up already. Leave that to the parallel option.")
    excepthook = sys.excepthook  # torch makes it put the rank before each line.
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        with stand_ins.alone(is_strict=False):
            yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook
        _retire_meshes()


@contextlib.contextmanager
def keeping_own_objects() -> Iterator[None]:
    """Makes a broadcast of Python objects leave a pretended rank's own. Use it only to load.

    No made-up answer could be decoded. A model may broadcast a seed while it is spread over ranks.
    """
    if not stand_ins.is_job_made_up():
        yield
        return
    with patch.object(dist, "broadcast_object_list", lambda *args, **kwargs: None):
        yield


def _retire_meshes() -> None:
    """Makes this rank's meshes unequal to the next one's. torch's caches would mix them up."""
    for mesh in gc.get_objects():
        if type(mesh) is dist.device_mesh.DeviceMesh:
            vars(mesh)["_thread_id"] = object()
