"""Times a call, or several in turns in one process, so that the machine's drift hits all alike."""

import time

import torch


def timed(action):
    started = time.perf_counter()
    result = action()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def in_turns(calls, rounds=100):
    """The milliseconds that each of the named calls took in each round, after an untimed one."""
    for call in calls.values():
        call()
    times = {name: [] for name in calls}
    for number in range(rounds):
        for name in list(calls)[:: 1 if number % 2 else -1]:
            times[name].append(timed(calls[name])[0] * 1000)
    return times


def ratios(times, others):
    return [own / other for own, other in zip(times, others, strict=True)]
