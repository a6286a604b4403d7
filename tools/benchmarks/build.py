"""Builds in new processes, on a machine that has built before. Each line is a pair of them."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from report import spread
from timing import timed

ROUNDS = 7


@torch.no_grad()
def first_output(way, number):
    """Prints the seconds from a loaded model to its output."""
    from support import models

    module, args = models.unet(), models.unet_inputs()
    if way in ("torch.compile", "warmpipe"):
        module = torch.nn.Sequential(torch.nn.Conv2d(3, 8 + number, 3), torch.nn.SiLU()).eval()
        args = (torch.randn(1, 3, 32, 32),)
    started = time.perf_counter()
    if way == "torch.compile":
        torch.compile(module)(*args)
    else:
        import warmpipe

        cached = warmpipe.attach(module, dynamic=way == "dynamic")
        module(*args)
        assert (cached.stats.compiles, cached.stats.compiled_calls) == (1, 1)
    print(time.perf_counter() - started)


def run(disk, *arguments):
    """A process with this machine's temporary files, and an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        places = {"TMPDIR": disk, "TORCHINDUCTOR_CACHE_DIR": disk / "inductor"}
        environment = os.environ | places | {"WARMPIPE_CACHE_DIR": cache}
        command = [sys.executable, *map(str, arguments)]
        seconds, done = timed(
            lambda: subprocess.run(
                command, env=environment, capture_output=True, text=True, check=False
            )
        )
    assert done.returncode == 0, done.stderr
    return done.stdout, seconds


def compare(title, ways, rounds, measure):
    times = [[measure(way, number) for way in ways] for number in range(1, rounds + 1)]
    each = (f"{way} {spread([pair[n] for pair in times])} s" for n, way in enumerate(ways))
    print(f"{title}: {', '.join(each)}; ratio {spread([b / a for a, b in times])}", flush=True)


def main(disk):
    def graph(way, number):
        return float(run(disk, __file__, way, number)[0].split()[-1])

    def plan(jobs, _):
        job = "--factory", "support.models:stable_diffusion", "--batch", 1, "--batch", 2
        return run(disk, "-m", "warmpipe", "build", *job, "--device", "cpu", jobs)[1]

    compare("a fresh machine's first small graph", ("torch.compile", "warmpipe"), 1, graph)
    compare("another", ("torch.compile", "warmpipe"), ROUNDS, lambda way, n: graph(way, n + 1))
    compare("a small UNet", ("exact", "dynamic"), 1, graph)
    compare("a plan of four graphs", ("--jobs=1", "--jobs=2"), 1, plan)


if __name__ == "__main__":
    if sys.argv[1:]:
        first_output(sys.argv[1], int(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
