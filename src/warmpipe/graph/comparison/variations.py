"""Runs a call's shadow on other values than its own, or with other rounding."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from warmpipe.graph.call import Call
from warmpipe.graph.comparison import made_up
from warmpipe.graph.device import switches
from warmpipe.graph.eager.shadow import Shadow, run_eagerly
from warmpipe.graph.errors import ChangedMeanwhile
from warmpipe.graph.fingerprint import packed
from warmpipe.graph.results.interface import Tensors
from warmpipe.graph.torch_compat import internals
from warmpipe.graph.torch_compat.torch_versions import CompileFriendlyMode
from warmpipe.system import signals

Compute = Callable[[Any, Any, Any], Any]
"""Computes an operator from its arguments and keyword arguments."""

_CHECKED_ON_DEVICE = re.compile(
    "index|embedding|gather|scatter|take|put|assert|loss|entropy|unpool"
)


def as_usual(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


class Variations:
    """A call as it was made. It can be run again later, and in another thread."""

    def __init__(
        self,
        call: Call,
        shadow: Shadow | None,
        tensors: Mapping[str, torch.Tensor],
        weights: Callable[[], Tensors],
    ) -> None:
        """`weights` returns them as they were laid out, even if the module was since cast.

        Without a `shadow`, one is made when it is needed, so the module must not change till then.
        """
        self.call, self._shadow, self._tensors, self._weights = call, shadow, tensors, weights

    @property
    def shadow(self) -> Shadow:
        if self._shadow is None:
            self._shadow, self.call.has_garbage = Shadow(self.call), True
        return self._shadow

    def inputs(
        self, values: made_up.Values
    ) -> tuple[dict[str, torch.Tensor], dict[str, float], Tensors]:
        """Returns the tensors, with the strides of the call's own, the numbers and the weights."""
        tensors, weights = dict(self._tensors), self._weights()
        for name, made in values.tensors.items():
            tensors[name] = torch.empty_like(tensors[name]).copy_(made)
        numbers = {**self.call.request.numbers, **values.numbers}
        return tensors, numbers, values.weights.among(weights) if values.weights else weights

    def run(self, values: made_up.Values, compute: Compute = as_usual) -> object:
        """Raises `BadCall` if eager code fails."""
        call = self.call
        tensors, _, weights = self.inputs(values)
        pairs = [
            (real, own)
            for real, own in zip(call.weights, weights, strict=True)
            if internals.position(own) != internals.position(real)
        ]
        with (
            switches.applied_to_thread(call.request.key.call.switches, call.device.type),
            self.shadow.using(pairs, values.numbers),
            _Swapping(pairs, compute),
        ):
            return run_eagerly(lambda: self.shadow.run_on(tensors))

    def require_same_settings(self) -> None:
        """Raises `ChangedMeanwhile` if eager code may no longer compute what it did."""
        call, then = self.call, self.call.request.key.call.switches
        with switches.applied_to_thread(then, call.device.type):
            now = switches.read(call.device.type) | call.fingerprint.conventions.switches()
        if now != then or not call.fingerprint.readings.hold():
            raise ChangedMeanwhile("a setting was changed while its graph was checked")


class _Swapping(CompileFriendlyMode):
    """Gives each operator the replacements from `pairs` of (original, replacement) weights."""

    def __init__(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], compute: Compute):
        super().__init__()  # type: ignore[no-untyped-call]
        self._replacements = {internals.position(real): other for real, other in pairs}
        self._compute = compute

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signals.deliver()
        if any(map(packed.wraps, types)):
            return NotImplemented  # The wrapper runs first, and its inner operations come here.
        args, kwargs = internals.map_leaves(self._swap, (args, kwargs or {}))
        if _checks_values(func) and any(map(_is_on_gpu, internals.leaves((args, kwargs)))):
            # Try it on the CPU first, where a bad index raises. It would break a CUDA context.
            given, named = internals.map_leaves(_on_host, (args, kwargs))
            func(*given, **named)
        return self._compute(func, args, kwargs)

    def _swap(self, value: Any) -> Any:
        is_plain = type(value) in packed.PLAIN and value.layout == torch.strided
        return self._replacements.get(internals.position(value), value) if is_plain else value


@functools.cache
def _checks_values(func: Any) -> bool:
    return internals.is_aten(func) and bool(_CHECKED_ON_DEVICE.search(func.name()))


def _is_on_gpu(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_cuda


def _on_host(value: Any) -> Any:
    return value.to("cpu", copy=True) if torch.is_tensor(value) else value
