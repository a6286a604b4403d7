"""The global switches that change what a graph computes. Only those off their default count."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_backends: Any = torch.backends
_SDP_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def read(device_type: str) -> dict[str, str]:
    switches = {}
    if torch.is_autocast_enabled(device_type):
        switches["autocast"] = dtype_name(torch.get_autocast_dtype(device_type))
    if torch.get_default_dtype() != torch.float32:
        switches["default dtype"] = dtype_name(torch.get_default_dtype())
    if (default_device := torch.get_default_device().type) != "cpu":
        switches["default device"] = default_device
    if torch.are_deterministic_algorithms_enabled():
        switches["deterministic"] = "on"
    for kernel in _SDP_KERNELS:
        if not getattr(_backends.cuda, f"{kernel}_sdp_enabled")():
            switches[f"{kernel} attention"] = "off"
    for name, backend in _precision_backends(device_type).items():
        if backend.fp32_precision not in ("none", "ieee"):
            switches[name] = backend.fp32_precision
    if (attention := _diffusers_attention()) != "native":
        switches["attention backend"] = attention
    return switches


@contextlib.contextmanager
def autocast(switches: Mapping[str, str], device_type: str) -> Iterator[None]:
    """Sets autocast, the one switch that belongs to a thread."""
    dtype = getattr(torch, switches["autocast"]) if "autocast" in switches else None
    with torch.autocast(device_type, dtype, enabled=dtype is not None, cache_enabled=False):
        yield


def apply_to_process(switches: Mapping[str, str], device_type: str) -> None:
    """Sets those that the compiler reads. The rest had their effect while tracing."""
    torch.set_default_dtype(getattr(torch, switches.get("default dtype", "float32")))
    torch.use_deterministic_algorithms("deterministic" in switches)
    for kernel in _SDP_KERNELS:
        getattr(_backends.cuda, f"enable_{kernel}_sdp")(f"{kernel} attention" not in switches)
    for name, backend in _precision_backends(device_type).items():
        backend.fp32_precision = switches.get(name, "none")


def _precision_backends(device_type: str) -> dict[str, Any]:
    if device_type == "cuda":
        return {"matmul precision": _backends.cuda.matmul, "conv precision": _backends.cudnn.conv}
    return {"matmul precision": _backends.mkldnn.matmul, "conv precision": _backends.mkldnn.conv}


def _diffusers_attention() -> str:
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    registry = getattr(dispatch, "_AttentionBackendRegistry", None)
    return str(registry._active_backend.value) if registry else "native"
