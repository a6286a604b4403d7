"""Sends the calls that a compiled library makes past torch's dispatcher back through it."""

import ctypes
import math
from typing import Any

import torch

from cuda_stand_in import attention, driver

_shims = ctypes.PyDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")
_to_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_from_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def install() -> None:
    driver.set_hook("library", _call)


def _call(name: bytes, handles: Any, numbers: Any, results: Any) -> None:
    kind = name.decode()
    if kind in ("mm", "bmm"):
        out, *factors = map(_tensor, handles[:3])
        getattr(torch, kind)(*factors, out=out)
    elif kind == "addmm":
        out, *terms = map(_tensor, handles[:4])
        torch.addmm(*terms, beta=numbers[0], alpha=numbers[1], out=out)
    elif kind == "cat":
        count, axis = map(int, numbers[:2])
        results[0][0] = _handle(torch.cat([*map(_tensor, handles[:count])], axis))
    elif kind == "mul":
        results[0][0] = _handle(torch.mul(*map(_tensor, handles[:2])))
    else:
        *inputs, bias = map(_tensor, handles[:4])
        statistics, causal, scale = numbers[:3]
        outputs = attention.operator(kind)(
            *inputs,
            *(() if kind == "flash" else (bias, bool(statistics))),
            is_causal=bool(causal),
            scale=None if math.isnan(scale) else scale,
        )
        for index, output in enumerate(outputs):
            if results[index]:
                results[index][0] = _handle(torch.empty(0) if output is None else output)


def _tensor(handle: int | None) -> torch.Tensor | None:
    if handle is None:
        return None
    own = ctypes.c_void_p()
    _shims.aoti_torch_new_tensor_handle(ctypes.c_void_p(handle), ctypes.byref(own))
    # The function for one tensor would not free the handle.
    return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs([_to_capsule(own, None, None)])[
        0
    ]


def _handle(tensor: torch.Tensor) -> int:
    return _from_capsule(torch._C._aoti.unsafe_alloc_void_ptr_from_tensor(tensor), None)
