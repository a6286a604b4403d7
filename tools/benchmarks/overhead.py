"""What a warm start of the DDPM UNet costs on top of one step, in fresh processes."""

import gc
import json
import subprocess
import sys
import tempfile
import time

import torch
from report import spread
from subjects import ddpm

PROCESSES = 9


@torch.no_grad()
def start(cache):
    module, args = ddpm()
    gc.collect()
    times = [time.perf_counter()]
    from warmpipe import attach
    from warmpipe.graph.runtime.runner import Runner

    run = Runner.__call__
    Runner.__call__ = lambda *given, **named: (
        times.append(time.perf_counter()) or run(*given, **named)
    )
    times.append(time.perf_counter())
    attach(module, cache_dir=cache)
    for _ in range(2):
        module(*args)
        times.append(time.perf_counter())
    begun, imported, ready, first, again, second = times
    parts = {
        "importing warmpipe": imported - begun,
        "from attach until the graph runs": ready - imported,
        "the first step": first - ready,
        "the second step": second - again,
    }
    print(json.dumps(parts))


def main():
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-W", "ignore", __file__, cache]
        _, *warm = (json.loads(subprocess.check_output(command)) for _ in range(PROCESSES + 1))
    for part in warm[0]:
        print(f"{part}: {spread([each[part] * 1000 for each in warm])} ms")


if __name__ == "__main__":
    start(sys.argv[1]) if sys.argv[1:] else main()
