"""Step times of the DDPM UNet, taken in turns in one process, so that drift hits all alike."""

import tempfile
from functools import partial

import torch
from report import quartiles
from subjects import ddpm
from timing import in_turns, ratios

import warmpipe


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
    times = in_turns({name: partial(call, *args) for name, call in ways.items()})
    assert cached.stats.eager_calls == 0
    print("| way | step, ms | its time over warmpipe's |\n| --- | --- | --- |")
    for name, own in times.items():
        print(f"| {name} | {quartiles(own)} | {quartiles(ratios(own, times['warmpipe']))} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        main(cache)
