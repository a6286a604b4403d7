"""Python's side of `driver.c`."""

import ctypes
import traceback
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_double, c_int, c_size_t, c_uint, c_void_p
from typing import Any

library = ctypes.PyDLL("libcuda.so.1")
library.stand_in_capture.restype = c_void_p
library.stand_in_memory.restype = c_void_p

clock = ctypes.c_long.in_dll(library, "stand_in_clock")
"""What events measure, in made-up milliseconds."""

lasting_error = ctypes.c_int.in_dll(library, "stand_in_lasting_error")
"""Once it is set, the process can't use a device again."""

_HOOKS = {
    "load": (c_void_p, c_char_p),
    "launch": (c_int, c_uint, c_uint, c_uint, POINTER(c_void_p), c_void_p),
    "copy": (c_void_p, c_void_p, c_size_t, c_void_p),
    "replay": (c_void_p, c_void_p),
    "library": (c_char_p, POINTER(c_void_p), POINTER(c_double), POINTER(POINTER(c_void_p))),
}
_slots = (c_void_p * len(_HOOKS)).in_dll(library, "stand_in_hooks")
_callbacks = []


def set_hook(name: str, function: Callable[..., int | None]) -> None:
    """An exception is printed, and becomes an error of the CUDA call."""

    def guarded(*arguments: Any) -> int:
        try:
            return function(*arguments) or 0
        except BaseException:
            traceback.print_exc()
            return -1

    _callbacks.append(ctypes.CFUNCTYPE(c_int, *_HOOKS[name])(guarded))
    _slots[list(_HOOKS).index(name)] = ctypes.cast(_callbacks[-1], c_void_p)


def memory(device: int) -> tuple[int, ctypes.Array[ctypes.c_char]]:
    """The first address of a device's memory, and all that has been allocated of it."""
    size = c_size_t()
    start = library.stand_in_memory(device, ctypes.byref(size))
    return start, (ctypes.c_char * size.value).from_address(start)
