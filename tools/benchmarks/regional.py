"""Builds a transformer of Flux's 19 + 38 blocks, narrow, by its blocks and then whole."""

import statistics
import subprocess
import sys
import tempfile
import time

import torch

import warmpipe
from support.models import WIDTH, flux_transformer


@torch.no_grad()
def build(regional):
    transformer = flux_transformer(double=19, single=38)
    arguments = {
        "hidden_states": torch.randn(1, 64, 16),
        "encoder_hidden_states": torch.randn(1, 16, WIDTH),
        "pooled_projections": torch.randn(1, WIDTH),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.rand(64, 3),
        "txt_ids": torch.zeros(16, 3),
    }
    times = []
    with tempfile.TemporaryDirectory() as cache:
        cached = warmpipe.attach(transformer, cache_dir=cache, regional=regional)
        for _ in range(22):
            started = time.perf_counter()
            transformer(**arguments)
            times.append(time.perf_counter() - started)
    assert cached.stats.eager_calls == 0
    step = statistics.median(times[1:]) * 1000
    built = f"{cached.stats.compiles} compiled, first output after {times[0]:.1f} s"
    print(f"regional={regional}: {built}, step {step:.1f} ms")


if __name__ == "__main__":
    if sys.argv[1:]:
        build(sys.argv[1] == "blocks")
    else:
        for way in ("blocks", "whole"):
            subprocess.run([sys.executable, __file__, way], check=True)
