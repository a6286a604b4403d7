"""The layers of bitsandbytes, which finish setting themselves up during their first call."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch


def _is_exactly(value: object, name: str) -> bool:
    """Whether the value has exactly that class of bitsandbytes. A subclass may do anything."""
    return type(value) is getattr(sys.modules.get("bitsandbytes.nn"), name, None)


def is_llm_int8(layer: Any) -> bool:
    return _is_exactly(layer, "Linear8bitLt") and not layer.state.has_fp16_weights


def settle(layer: Any) -> None:
    """Does the set-up of the layer's first call now, so that all calls have one fingerprint."""
    if is_llm_int8(layer) and getattr(layer.weight, "CB", None) is not None:
        layer.init_8bit_state()
    state = getattr(layer.weight, "quant_state", None) if _is_exactly(layer, "Linear4bit") else None
    if state is None or layer.training or layer.compute_dtype is None:
        return
    if layer.bias is not None and layer.bias.dtype != layer.compute_dtype:
        layer.bias.data = layer.bias.data.to(layer.compute_dtype)
    # On some CPUs the first call repacks the weight. Skip that if it may be offloaded from a GPU.
    if (
        getattr(layer, "support_avx512bf16_for_cpu", False)
        and not getattr(state, "packing_format_for_cpu", False)
        and not torch.accelerator.is_available()
    ):
        type(layer).forward(layer, torch.zeros(1, layer.in_features, dtype=layer.compute_dtype))


def _llm_int8_forward(layer: Any, x: torch.Tensor) -> Any:
    """Runs LLM.int8 as one operator, since its own code has sizes that depend on the data."""
    state, bias = layer.state, layer.bias
    if bias is not None and bias.dtype != x.dtype:  # The layer's own code replaces the bias.
        return type(layer).forward(layer, x)
    return _LLM_INT8(x, state.CB, state.SCB, bias, state.threshold)


def _multiply(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, bias: Any, threshold: float
) -> Any:
    library = sys.modules["bitsandbytes"]
    state = library.MatmulLtState()
    state.CB, state.SCB, state.threshold = weight, scales, threshold
    state.has_fp16_weights = state.is_training = False
    return library.matmul(x, weight, bias=bias, state=state)


def _fake(x: torch.Tensor, weight: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


@functools.cache
def traceable_forward() -> Callable[..., Any]:
    """The `forward` to trace for LLM.int8. Registering its fake at import would slow each start."""
    torch.library.register_fake("warmpipe::llm_int8", _fake, lib=_library)
    return _llm_int8_forward


_library = torch.library.Library("warmpipe", "FRAGMENT")
_library.define(
    "llm_int8(Tensor x, Tensor weight, Tensor scales, Tensor? bias, float threshold) -> Tensor"
)
_library.impl("llm_int8", _multiply, "CompositeExplicitAutograd")
_LLM_INT8 = torch.ops.warmpipe.llm_int8.default
