"""Launches Triton kernels: finds the IR that a cubin was compiled from, and interprets that."""

import ctypes
import itertools
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cuda_stand_in import counting, cubins, driver, streams, ttir
from cuda_stand_in.interpreter import Memory, Program, dtype_of

_MILLISECONDS = 10

_loaded: list[ttir.Operation] = []


def install() -> None:
    driver.set_hook("load", _load)
    driver.set_hook("launch", _launch)


def _load(image: int | None, path: bytes | None) -> int:
    cubin = Path(path.decode()).read_bytes() if path else cubins.at(image)
    _loaded.append(ttir.parse(cubins.ir_file(cubin).read_text()))
    return len(_loaded) - 1


def _launch(number: int, x: int, y: int, z: int, addresses: Any, stream: int | None) -> None:
    kernel, values = _loaded[number], []
    driver.clock.value += _MILLISECONDS
    if counting.IS_ON:
        counting.generated_kernel(re.search(r"@(\w+)", kernel.text)[1], stream)
        return
    for index, parameter in enumerate(ttir.parameters(kernel)):
        dtype = dtype_of(parameter.element)
        values.append(np.frombuffer(ctypes.string_at(addresses[index], dtype.itemsize), dtype)[0])
        if values[-1] % parameter.divisor and parameter.divisor > 1:
            raise RuntimeError(f"argument {index} is not a multiple of {parameter.divisor}")
    streams.submit(stream, partial(_run, kernel, (x, y, z), values, torch.cuda.current_device()))


def _run(kernel: ttir.Operation, grid: tuple[int, ...], values: list[Any], device: int) -> None:
    memory = Memory(*driver.memory(device))
    with np.errstate(all="ignore"):
        for place in itertools.product(*map(range, grid)):
            Program(memory, place, grid).run(kernel.regions[0], values)
