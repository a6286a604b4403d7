"""Reads and sets torch's global switches, such as autocast. Keys list those off their default."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from warmpipe.graph.torch_compat import internals, torch_versions

_backends: Any = torch.backends
_SDP_KERNELS = {
    kernel: getattr(_backends.cuda, f"{kernel}_sdp_enabled")
    for kernel in ("flash", "mem_efficient", "math", "cudnn")
}
_PRECISIONS = ("matmul precision", "conv precision")
_CONVOLUTION_LIBRARIES = {"cpu": "mkldnn", "cuda": "cudnn"}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def read(device_type: str) -> dict[str, str]:
    switches = {}
    if torch.is_autocast_enabled(device_type):
        switches["autocast"] = dtype_name(torch.get_autocast_dtype(device_type))
    if torch.get_default_dtype() != torch.float32:
        switches["default dtype"] = dtype_name(torch.get_default_dtype())
    if (default_device := internals.default_device_type()) != "cpu":
        switches["default device"] = default_device
    if torch.are_deterministic_algorithms_enabled():
        switches["deterministic"] = "on"
    for kernel, is_enabled in _SDP_KERNELS.items():
        if not is_enabled():
            switches[f"{kernel} attention"] = "off"
    if device_type == "cuda" and (order := _attention_priority()):
        switches["attention priority"] = order
    library = _CONVOLUTION_LIBRARIES.get(device_type)
    if library and not getattr(_backends, library).enabled:
        switches[library] = "off"
    for name, value in zip(
        _PRECISIONS, torch_versions.float32_precisions(device_type), strict=True
    ):
        if value not in ("none", "ieee"):
            switches[name] = value
    return switches


def read_by_libraries() -> tuple[bool, ...]:
    """The switches that only cuBLAS and cuDNN read. A CUDA graph is valid for one set of them."""
    matmul = _backends.cuda.matmul
    return (
        _backends.cudnn.deterministic,
        matmul.allow_fp16_accumulation,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
    )


def set_for_process(switches: Mapping[str, str], device_type: str) -> None:
    """Sets the switches that all threads share. One that is not listed gets its default."""
    torch.set_default_dtype(getattr(torch, switches.get("default dtype", "float32")))
    torch.use_deterministic_algorithms("deterministic" in switches)
    for library in _CONVOLUTION_LIBRARIES.values():
        getattr(_backends, library).enabled = library not in switches
    precisions = (switches.get(name, "none") for name in _PRECISIONS)
    torch_versions.set_float32_precisions(device_type, *precisions)
    for kernel in _SDP_KERNELS:
        getattr(_backends.cuda, f"enable_{kernel}_sdp")(f"{kernel} attention" not in switches)


@contextlib.contextmanager
def applied_to_process(switches: Mapping[str, str], device_type: str) -> Iterator[None]:
    """Sets torch's switches in a process that only builds. The shared ones stay as they are set."""
    set_for_process(switches, device_type)
    with applied_to_thread(switches, device_type), contextlib.ExitStack() as stack:
        if order := switches.get("attention priority"):
            internals.settle_attention_priority()
            kernels = [getattr(SDPBackend, name) for name in order.split()]
            stack.enter_context(sdpa_kernel(kernels, set_priority=True))
        yield


@contextlib.contextmanager
def applied_to_thread(switches: Mapping[str, str], device_type: str) -> Iterator[None]:
    """Sets the switches that each thread has for itself."""
    dtype = getattr(torch, switches["autocast"]) if "autocast" in switches else None
    autocast = torch.autocast(device_type, dtype, enabled=dtype is not None, cache_enabled=False)
    with autocast, torch.no_grad():
        yield


def _attention_priority() -> str | None:
    """The kernels in the order that they are tried, where `sdpa_kernel` leaves a choice."""
    kernels = internals.chosen_attention_kernels()
    return " ".join(kernel.name for kernel in kernels) if len(kernels) > 1 else None
