"""Leaves a process only so much of a GPU's memory, as a smaller card would."""

import contextlib
import ctypes
import gc

import torch

MEGABYTE = 1 << 20
MARGIN = 1.15


def settle():
    """Frees all that is not in use. Returns what torch still holds."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def peak_of(run):
    """The most that torch holds while `run` runs, and its result."""
    settle()
    torch.cuda.reset_peak_memory_stats()
    result = run()
    return torch.cuda.max_memory_reserved(), result


@contextlib.contextmanager
def limited_to(most):
    """Takes the rest from the driver, so that torch, and every other process, runs out."""
    driver, rest = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    size = settle() + torch.cuda.mem_get_info()[0] - int(most)
    assert driver.cuMemAlloc_v2(ctypes.byref(rest), ctypes.c_size_t(size)) == 0
    try:
        yield
    finally:
        driver.cuMemFree_v2(rest)


@contextlib.contextmanager
def taken(size):
    """Holds that many bytes of torch's."""
    held = torch.empty(size, dtype=torch.uint8, device="cuda")
    yield
    del held
