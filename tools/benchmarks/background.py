"""The slowest call of the DDPM UNet while its graph is built in the background."""

import gc
import statistics
import sys
import tempfile
import time

import torch
from subjects import ddpm
from timing import timed

import warmpipe


@torch.no_grad()
def main(pause):
    module, args = ddpm()
    gc.collect()
    eager = statistics.median(timed(lambda: module(*args))[0] for _ in range(15))
    calls = []
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        cached = warmpipe.attach(module, cache_dir=cache, on_miss="background")
        while not cached.stats.compiled_calls:
            calls.append(timed(lambda: module(*args))[0] / eager)
            time.sleep(pause)
        built = time.perf_counter() - started
        cached.wait()
    print(
        f"eager call {eager * 1000:.0f} ms, then {len(calls)} calls {pause} s apart. Over eager: "
        f"first {calls[0]:.2f}, median {statistics.median(calls):.2f}, slowest {max(calls):.2f}. "
        f"The graph served after {built:.0f} s."
    )


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 0.25)
