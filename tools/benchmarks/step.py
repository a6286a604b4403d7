"""Step times of the DDPM UNet, taken in turns in one process, so that drift hits all alike."""

import tempfile
import time

import torch
from report import quartiles
from subjects import ddpm

import warmpipe

ROUNDS = 100


@torch.no_grad()
def main(cache):
    (loaded, args), (plain, _), (attached, _) = ddpm(), ddpm(), ddpm()
    plain.to(memory_format=torch.channels_last)
    cached = warmpipe.attach(attached, cache_dir=cache, channels_last=True)
    ways = {
        "eager, as loaded": loaded,
        "eager": plain,
        "torch.compile": torch.compile(plain),
        "warmpipe": attached,
    }
    for call in ways.values():
        call(*args)
    times = {name: [] for name in ways}
    for number in range(ROUNDS):
        for name in list(ways)[:: 1 if number % 2 else -1]:
            started = time.perf_counter()
            ways[name](*args)
            times[name].append((time.perf_counter() - started) * 1000)
    assert cached.stats.eager_calls == 0
    print("| way | step, ms | its time over warmpipe's |\n| --- | --- | --- |")
    for name, own in times.items():
        ratios = [mine / ours for mine, ours in zip(own, times["warmpipe"], strict=True)]
        print(f"| {name} | {quartiles(own)} | {quartiles(ratios)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        main(cache)
