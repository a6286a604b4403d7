"""Whether a long-lived server stays flat. `tools/bench server [ROUNDS]` runs this."""

import gc
import logging
import statistics
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from timing import timed

import warmpipe
from support import models
from support.logs import flush_logs


def state(cache):
    flush_logs()
    gc.collect()
    files = sum(1 for _ in cache.rglob("*"))
    return psutil.Process().memory_info().rss / 1e6, files


def row(name, action, rounds, cache):
    """The state after the first tenth of the rounds and at the end, and the times in between."""
    for number in range(rounds // 10):
        action(number)
    before, collections = state(cache), gc.get_stats()[2]["collections"]
    times = sorted(1000 * action(number) for number in range(rounds // 10, rounds))
    collections = gc.get_stats()[2]["collections"] - collections
    after = state(cache)
    cells = (
        name,
        f"{before[0]:.0f} MB, then {after[0]:.0f}",
        f"{before[1]}, then {after[1]}",
        f"{statistics.median(times):.1f} ms",
        f"{times[len(times) * 99 // 100]:.1f} ms",
        str(collections),
    )
    print("|", " | ".join(cells), "|", flush=True)


def main(rounds, folder):
    unet, cache = models.unet(), folder / "cache"
    sample, *others = models.unet_inputs()

    def change_weights(_):
        unet.conv_in.weight.add_(0.001)

        def serve():
            with warmpipe.attach(unet, cache_dir=cache) as cached:
                unet(sample, *others)
                assert cached.stats.compiled_calls == 1

        return timed(serve)[0]

    def miss(number):
        # It raises, so that the time is that of the miss, without that of eager code.
        odd = torch.empty(1, sample.shape[1], 10 + number // 100, 10 + number % 100)

        def call():
            try:
                unet(odd, *others)
            except warmpipe.CacheMiss:
                return True

        seconds, has_missed = timed(call)
        assert has_missed
        return seconds

    print("| each round | memory | files | median | 99th percentile | full collections |")
    print("| --- " * 6 + "|")
    row("new weights, `attach`, a call and `detach`", change_weights, rounds, cache)
    warmpipe.Cache(cache).push(folder / "remote")
    remote = {"remotes": [folder / "remote"], "trust_unsigned": True}
    for name, options in (("a missed shape", {}), ("the same, with a folder as a remote", remote)):
        with warmpipe.attach(unet, cache_dir=cache, on_miss="raise", **options):
            unet(sample, *others)
            row(name, miss, rounds, cache)


if __name__ == "__main__":
    logging.getLogger("warmpipe").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        main(int(sys.argv[1]) if sys.argv[1:] else 10_000, Path(name))
