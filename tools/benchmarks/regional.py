"""Builds a narrow transformer of Flux's 19 + 38 blocks in several ways, and times its steps."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from msgspec.structs import replace
from report import quartiles
from timing import in_turns, ratios, timed

import warmpipe
from support.models import WIDTH, flux_transformer
from warmpipe.graph.compiler import client

PEER, UNSHARED = "compile_repeated_blocks", "whole, equal blocks not shared"
WAYS = ("regional", "whole", UNSHARED)


def new_step():
    """A new transformer, and a function that calls it once."""
    transformer = flux_transformer(double=19, single=38)
    arguments = {
        "hidden_states": torch.randn(1, 64, 16),
        "encoder_hidden_states": torch.randn(1, 16, WIDTH),
        "pooled_projections": torch.randn(1, WIDTH),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.rand(64, 3),
        "txt_ids": torch.zeros(16, 3),
    }
    return transformer, lambda: transformer(**arguments)


def attached(way, caches, on_miss):
    transformer, step = new_step()
    cached = warmpipe.attach(
        transformer, cache_dir=Path(caches, way), regional=way == "regional", on_miss=on_miss
    )
    return step, cached


@torch.no_grad()
def build(way, caches):
    if way == UNSHARED:
        compile_program = client.compile_program
        client.compile_program = lambda job, *rest: compile_program(
            replace(job, share_blocks=False), *rest
        )
    step, cached = attached(way, caches, "compile")
    seconds, _ = timed(step)
    assert cached.stats.eager_calls == 0
    print(f"{way}: {cached.stats.compiles} compiled, first output after {seconds:.1f} s")


@torch.no_grad()
def main(caches):
    for way in WAYS:
        subprocess.run([sys.executable, __file__, way, caches], check=True)
    served = {way: attached(way, caches, "raise") for way in WAYS}
    theirs, their_step = new_step()
    theirs.compile_repeated_blocks(fullgraph=True)
    times = in_turns({way: step for way, (step, _) in served.items()} | {PEER: their_step})
    assert all(cached.stats.eager_calls == 0 for _, cached in served.values())
    for way, own in times.items():
        print(f"{way}: step {quartiles(own)} ms, {quartiles(ratios(own, times[PEER]))} of {PEER}")


if __name__ == "__main__":
    if sys.argv[1:]:
        build(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(folder)
