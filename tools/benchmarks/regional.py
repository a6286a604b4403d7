"""Builds a transformer of Flux's 19 + 38 blocks, narrow, by its blocks and whole. Times steps."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from report import quartiles
from timing import in_turns, ratios, timed

import warmpipe
from support.models import WIDTH, flux_transformer

WAYS = ("regional", "whole")


def attached(way, caches, on_miss):
    """A step of a new transformer, and its attachment."""
    transformer = flux_transformer(double=19, single=38)
    arguments = {
        "hidden_states": torch.randn(1, 64, 16),
        "encoder_hidden_states": torch.randn(1, 16, WIDTH),
        "pooled_projections": torch.randn(1, WIDTH),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.rand(64, 3),
        "txt_ids": torch.zeros(16, 3),
    }
    cached = warmpipe.attach(
        transformer, cache_dir=Path(caches, way), regional=way == "regional", on_miss=on_miss
    )
    return lambda: transformer(**arguments), cached


@torch.no_grad()
def build(way, caches):
    step, cached = attached(way, caches, "compile")
    seconds, _ = timed(step)
    assert cached.stats.eager_calls == 0
    print(f"{way}: {cached.stats.compiles} compiled, first output after {seconds:.1f} s")


@torch.no_grad()
def main(caches):
    for way in WAYS:
        subprocess.run([sys.executable, __file__, way, caches], check=True)
    served = {way: attached(way, caches, "raise") for way in WAYS}
    times = in_turns({way: step for way, (step, _) in served.items()})
    for way, (_, cached) in served.items():
        assert cached.stats.eager_calls == 0
        over = quartiles(ratios(times[way], times["whole"]))
        print(f"{way}: step {quartiles(times[way])} ms, {over} of the whole graph's")


if __name__ == "__main__":
    if sys.argv[1:]:
        build(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(folder)
