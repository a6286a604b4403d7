"""Says how much of a GPU's memory is available, and whether it has run out."""

import re
from collections import Counter

import torch

CONTEXT_BYTES = 512 << 20
"""Roughly the GPU memory that a process takes before it makes its first tensor."""

# Only torch's GPU allocator has a class for it. The driver and the libraries have their own words.
_WORDS = re.compile(r"out of memory|can't allocate memory|_ALLOC(ATION)?_FAILED")

_failures_seen: Counter[torch.device] = Counter()


def is_lacking(error: BaseException) -> bool:
    """Whether the error says that memory ran out."""
    is_own_class = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_own_class or (isinstance(error, RuntimeError) and bool(_WORDS.search(str(error))))


def has_run_out(device: torch.device) -> bool:
    """Whether torch's allocator has failed since the last time that this was asked.

    A library does not pass on why it failed, and Inductor goes on after such an error.
    """
    if device.type != "cuda":
        return False
    before = _failures_seen[device]
    _failures_seen[device] = torch.cuda.memory_stats(device).get("num_ooms", 0)
    return _failures_seen[device] > before


def within_reach(device: torch.device) -> int:
    """The bytes that this process holds or could get."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed)


def needed_again(device: torch.device) -> int:
    """The bytes that this process has freed since its peak. Its next request may need them."""
    return torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)


def needed_by_a_call(device: torch.device) -> int:
    """The most bytes that any call so far has needed, on top of those in use now."""
    if device.type != "cuda":
        return 0
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)


def can_spare(device: torch.device, size: int) -> bool:
    """Whether that many bytes can be taken, with room left for the largest request so far."""
    if device.type != "cuda":
        return True
    return size <= torch.cuda.mem_get_info(device)[0] - needed_again(device)
