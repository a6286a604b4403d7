"""Launches ranks with torchrun. They meet through files, and gloo talks over loopback."""

import contextlib
import datetime
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from support import scripts


def command(count, folder):
    return [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint={folder}/agent", "--rdzv-conf=store_type=file"),
        "--local-addr=127.0.0.1",
    ]


def environment(folder, **variables):
    local = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    return scripts.environment(MEETING=folder, OMP_NUM_THREADS=1, **local, **variables)


def launch(count, function, *args, **variables):
    """Calls a function of a module in `support` on each rank. Returns what each rank returned."""
    with tempfile.TemporaryDirectory() as folder:
        target = "-m", __name__, function.__module__, function.__name__, *map(str, args)
        done = subprocess.run(
            [*command(count, folder), *target],
            env=environment(folder, **variables),
            capture_output=True,
            text=True,
            timeout=1500,
        )
        assert done.returncode == 0, done.stderr
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(count)]


def start_by_hand(count, folder, function, *args, **variables):
    """Like `launch`, but with no torchrun, which would end all ranks when one dies."""
    target = sys.executable, "-m", __name__, function.__module__, function.__name__, *map(str, args)
    environments = (
        environment(folder, RANK=r, WORLD_SIZE=count, **variables) for r in range(count)
    )
    return [
        subprocess.Popen(target, env=env, stderr=subprocess.PIPE, text=True) for env in environments
    ]


@contextlib.contextmanager
def counting_collectives():
    """Yields a list, which then holds how many collectives the default group made meanwhile."""
    count, made = dist.group.WORLD._get_sequence_number_for_group, []
    before = count()
    yield made
    made.append(count() - before)


if __name__ == "__main__":
    module, name, *arguments = sys.argv[1:]
    rank, size, meeting = (
        int(os.environ["RANK"]),
        int(os.environ["WORLD_SIZE"]),
        os.environ["MEETING"],
    )
    torch.set_grad_enabled(False)
    if not torch.cuda.is_available():
        torch.accelerator.device_count = lambda: 1  # diffusers divides by it, also on a CPU.
    patience = datetime.timedelta(seconds=900)
    # On a GPU, a plain "gloo" gives each mesh a group of its own, which NCCL would not.
    backend = "cpu:gloo,cuda:gloo" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, f"file://{meeting}/ranks", patience, size, rank)
    result = getattr(__import__(module, fromlist=[name]), name)(*arguments)
    Path(meeting, str(rank)).write_text(json.dumps(result))
    dist.destroy_process_group()
