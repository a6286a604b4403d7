"""Does work at once, or records it while its stream is being captured.

Recorded work holds addresses and no tensors, as a CUDA graph does. So a replay reads whatever
lies there by then.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch

from cuda_stand_in import driver

Work = Callable[[], object]

_graphs: defaultdict[int, list[Work]] = defaultdict(list)


def install() -> None:
    driver.set_hook("replay", _replay)
    driver.set_hook("copy", lambda *given: submit(given[-1], partial(ctypes.memmove, *given[:-1])))
    torch.cuda._sleep = lambda cycles: driver.library.stand_in_sleep(
        ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    )


def current(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(-1 if device.index is None else device.index)


def capture_of(stream: int | None) -> int | None:
    return driver.library.stand_in_capture(ctypes.c_void_p(stream))


def submit(stream: int | None, work: Work) -> None:
    if graph := capture_of(stream):
        _graphs[graph].append(work)
    else:
        work()


def host_waits_for(device: torch.device) -> None:
    """Raises during a capture, as CUDA does."""
    torch.cuda.current_stream(device).synchronize()


def _replay(graph: int, stream: int | None) -> None:
    with torch.inference_mode(), torch._C.DisableTorchFunction():
        for work in _graphs[graph]:
            submit(stream, work)
