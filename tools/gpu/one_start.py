"""`one_start.py MODEL WAY cold|warm MODE CACHE`: the first output, the step and the peak memory."""

import gc
import statistics
import sys
from collections.abc import Callable

import torch
from contenders import step
from steps import have_machine_alone, report
from subjects import GPU_SUBJECTS
from timing import timed

STEP_SECONDS = 2
FEWEST_ROUNDS = 3
# A pipeline gives the device several steps at once, so that the host can work ahead.
STEPS_IN_A_ROW = 5
KERNELS_SHOWN = 40


def step_seconds(call: Callable[[], object]) -> float:
    def some_steps() -> None:
        for _ in range(STEPS_IN_A_ROW):
            call()

    timed(some_steps)  # torch.compile captures at its second call.
    rounds: list[float] = []
    while len(rounds) < FEWEST_ROUNDS or sum(rounds) < STEP_SECONDS:
        rounds.append(timed(some_steps)[0])
    return statistics.median(rounds) / STEPS_IN_A_ROW


def log_kernels(call: Callable[[], object]) -> None:
    """Prints where the device spends a step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timed(call)
    kernels = sorted(profile.key_averages(), key=lambda each: -each.self_device_time_total)
    for kernel in kernels[:KERNELS_SHOWN]:
        print(f"{kernel.self_device_time_total:8.0f} us {kernel.count:5} x {kernel.key[:110]}")


@torch.no_grad()
def main(model: str, way: str, start: str, mode: str, cache: str) -> None:
    if start == "warm":
        have_machine_alone()
    torch.manual_seed(0)
    module, args = GPU_SUBJECTS[model]()
    served = module.to(memory_format=torch.channels_last)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    cached = None

    def first_output() -> torch.Tensor:
        nonlocal served, cached
        if way == "torch.compile":
            served = torch.compile(module, mode=mode)
        elif way == "warmpipe":
            import warmpipe  # Its import is part of a start.

            on_miss = "compile" if start == "cold" else "raise"
            cached = warmpipe.attach(module, cache_dir=cache, mode=mode, on_miss=on_miss)
        return step(served, *args)

    torch.cuda.synchronize()
    first, output = timed(first_output)
    report(first=first)
    outputs = [output.cpu()]
    del output
    if start == "cold":
        have_machine_alone()
    report(step=step_seconds(lambda: served(*args)), memory=torch.cuda.max_memory_reserved())
    outputs.append(step(served, *args).cpu())

    from checks import IS_TINY, TOLERANCES, require_whole

    from support.twins import distance

    if not IS_TINY:
        log_kernels(lambda: served(*args))
    if cached:
        require_whole(cached, compiles=start == "cold", replayed=True)
        cached.detach()
    expected = step(module, *args).cpu()
    error = max(distance(output, expected) for output in outputs)
    report(error=error)
    assert error < TOLERANCES[expected.dtype]


if __name__ == "__main__":
    main(*sys.argv[1:])
