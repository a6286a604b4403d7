"""Keeps torch's choice of a convolution back end out of a graph's conditions.

To predict a result's strides, torch asks which back end would run. Each threshold in that choice,
such as `batch < 16`, would become a condition. The compiled library checks the real strides at run
time, so the prediction only has to be right for the traced sizes.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch

from warmpipe.graph.torch_compat.patching import original

_CHOICES = ("_select_conv_backend", "_conv_determine_backend_memory_format")


def unconditional_choices() -> Iterator[tuple[object, str, Callable[..., Any]]]:
    """Yields (owner, name, replacement) for each torch function that chooses a back end."""
    for name in _CHOICES:
        yield torch._C, name, _unconditional(original(torch._C, name))


def _unconditional(choose: Callable[..., Any]) -> Callable[..., Any]:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        tensor = args[0] if args else kwargs["input"]
        environment = getattr(getattr(tensor, "fake_mode", None), "shape_env", None)
        with environment.suppress_guards() if environment else nullcontext():
            return choose(*args, **kwargs)

    return replacement
