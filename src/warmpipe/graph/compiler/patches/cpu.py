"""Sets Inductor up for faster steps on a CPU. Without any of it, a graph would still be right."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import lowering

from warmpipe.graph.compiler.patches import norms, onednn, pages, products
from warmpipe.graph.torch_compat import torch_versions
from warmpipe.graph.torch_compat.patching import original

HELPERS = pages.HELPER + (onednn.HELPER if torch.backends.mkldnn.is_available() else "")
"""The C++ functions that such a graph calls."""


def prepare(cpu_level: str) -> None:
    table = original(lowering, "lowerings")
    for operator, ours in (products.lowerings(cpu_level) | norms.lowerings()).items():
        table[operator] = _with_fallback(ours, table[operator])


def _with_fallback(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    def lower(*args: Any, **kwargs: Any) -> Any:
        result = ours(*args, **kwargs) if _has_default_switches() else None
        return theirs(*args, **kwargs) if result is None else result

    return lower


def _has_default_switches() -> bool:
    """A product may run as a convolution, so the two must be asked for in the same precision."""
    backend: Any = torch.backends.mkldnn
    is_exact = {*torch_versions.float32_precisions("cpu")} <= {"none", "ieee"}
    return bool(backend.enabled and is_exact)
