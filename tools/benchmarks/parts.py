"""A step in parts beside one with `compile_repeated_blocks`, in turns in one process."""

import sys
import tempfile
from functools import partial

import setups
import torch
from report import quartiles
from timing import in_turns, ratios

import warmpipe
from support.twins import distance

ROUNDS = 20
SETUPS = {
    "group offload": [setups.offload],
    "first-block cache": [setups.cache_steps],
    "casting and offload": [setups.cast, setups.offload],
}


@torch.no_grad()
def measure(name, cache):
    eager, theirs, ours = models = [setups.transformer(2, 2) for _ in range(3)]
    for model in models:
        for change in SETUPS[name]:
            change(model)
    torch.compiler.reset()
    torch.compiler.config.recompile_limit = 256  # Past it, torch would run blocks eagerly.
    theirs.compile_repeated_blocks()
    cached = warmpipe.attach(ours, cache_dir=cache)
    for _ in range(3):
        expected, *others = map(setups.step, models)
        assert all(distance(output, expected) < 1e-3 for output in others)
    times = in_turns({model: partial(setups.step, model) for model in models}, ROUNDS)
    assert (cached.stats.eager_calls, cached.report()[0].state) == (0, "parts")
    shares = ratios(times[ours], times[theirs])
    cells = map(quartiles, (times[eager], times[theirs], times[ours], shares))
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    print("| set-up | eager, ms | `compile_repeated_blocks`, ms | warmpipe, ms | its share |")
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for each in sys.argv[1:] or SETUPS:
            measure(each, folder)
