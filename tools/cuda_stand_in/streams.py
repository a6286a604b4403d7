"""Does work at once, or records it while its stream is being captured.

Recorded work holds addresses and no tensors, as a CUDA graph does. So a replay reads whatever
lies there by then.
"""

import ctypes
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch

from cuda_stand_in import driver

Work = Callable[[], object]

_ASSERT = 710  # CUDA's code for a failed assertion in a kernel.
# torch's CPU kernels and the interpreter raise these where a kernel on a device would abort.
_ABORTS = re.compile(r"index.* out of (range|bounds)|assertion failed|not in this device", re.I)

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
        execute(work)


def execute(work: Work) -> object:
    """A bad index ends the context. Unlike a device, this says so at once."""
    try:
        if not driver.lasting_error.value:
            return work()
    except (AssertionError, IndexError, RuntimeError) as error:
        if not _ABORTS.search(str(error)):
            raise
        driver.lasting_error.value = _ASSERT
    return torch.cuda.synchronize()  # Raises that error.


def host_waits_for(device: torch.device) -> None:
    """Raises during a capture, as CUDA does."""
    torch.cuda.current_stream(device).synchronize()


def _replay(graph: int, stream: int | None) -> None:
    with torch.inference_mode(), torch._C.DisableTorchFunction():
        for work in _graphs[graph]:
            submit(stream, work)
