"""Counts the device's work in place of doing it, so that a model of full size can take a step.

It is on if `CUDA_STAND_IN_COUNTS` is set. The device's memory is then never written, and holds
zeros. A library's kernel counts as moving each of its tensors once. For a generated kernel, the
bytes are Inductor's own estimate.
"""

import ctypes
import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from cuda_stand_in import driver, streams

IS_ON = "CUDA_STAND_IN_COUNTS" in os.environ

launches: Counter[str] = Counter()
"""How often each kernel has run."""
moved: Counter[str] = Counter()
"""The bytes that each kernel has read and written."""
waits = ctypes.c_long.in_dll(driver.library, "stand_in_waits")
"""How often the host has waited for a device."""


def install() -> None:
    """Has Inductor write down each kernel's bytes, since it may compile in another process."""
    if not IS_ON:
        return
    from torch._inductor.codegen.triton import TritonScheduling

    define = TritonScheduling.define_kernel

    def define_and_note(self: Any, source: str, nodes: Any, kernel: Any) -> str:
        name = define(self, source, nodes, kernel)
        with torch._inductor.virtualized.V.set_kernel_handler(kernel):
            _note_of(name).write_text(str(kernel.estimate_kernel_num_bytes()))
        return name

    TritonScheduling.define_kernel = define_and_note


def generated_kernel(name: str, stream: int | None) -> None:
    streams.submit(stream, partial(_count, name, int(_note_of(name).read_text())))


def counted(name: str, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls the stand-in for a library's kernel, and counts it."""
    results = kernel(*args, **kwargs)
    leaves = tree_leaves((args, kwargs, results))
    tensors = {id(leaf): leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.is_cuda}.values()
    size = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
    if size:
        streams.submit(torch.cuda.current_stream().cuda_stream, partial(_count, name, size))
    return results


def _count(name: str, size: int) -> None:
    launches[name] += 1
    moved[name] += size


def _note_of(kernel: str) -> Path:
    return Path(os.environ["CUDA_STAND_IN_COUNTS"], kernel)
