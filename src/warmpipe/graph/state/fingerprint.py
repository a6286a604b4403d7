"""A module's part of the key, and the live weights and numbers that its graphs take."""

import functools
import math
from collections import Counter
from operator import getitem

import torch

from warmpipe.graph import internals
from warmpipe.graph.failures import Unsupported
from warmpipe.graph.interception import Forward
from warmpipe.graph.state import libraries
from warmpipe.graph.state.modules import ModuleWalker
from warmpipe.graph.state.signature import Parameters
from warmpipe.graph.state.snapshot import Snapshot
from warmpipe.graph.switches import dtype_name
from warmpipe.key import ModuleKey
from warmpipe.records import canonical, sha256


class Fingerprint:
    """Holds for as long as `live_weights` returns them. It keeps no weight alive."""

    def __init__(self, module: torch.nn.Module, forward: Forward) -> None:
        walker = ModuleWalker()
        try:
            walker.walk_root(module, forward)
        except RecursionError:
            raise Unsupported("the module's attributes are nested too deeply") from None
        self.module = module
        self.forward = forward
        self.parameters = Parameters(forward)
        self.shares_state = walker.shares_state
        self.mentioned = walker.mentioned
        self.number_slots = walker.numbers
        self.numbers = {name: slot.read() for name, slot in walker.numbers.items()}
        self.weight_names = sorted(walker.tensors)
        self._holders = [walker.tensors[name].holder for name in self.weight_names]
        self._keys = [walker.tensors[name].key for name in self.weight_names]
        self._snapshots = Snapshot(walker.watched), Snapshot(walker.library_code)

        weights = self.weights()
        self._same_layouts = internals.layout_check(weights)
        self.needs_gradients = any(weight.requires_grad for weight in weights)
        self.devices = {weight.device for weight in weights}
        self.dtypes = {weight.dtype for weight in weights}
        for name, weight in zip(self.weight_names, weights, strict=True):
            walker.facts[f"{name} dtype"] = dtype_name(weight.dtype)
            walker.facts[f"{name} layout"] = _layout(weight, len(self.devices) > 1)
        self.structure = canonical(walker.facts)
        self.key = ModuleKey(
            class_name=libraries.qualified_name(type(module)),
            libraries=walker.libraries,
            dtype=_main_dtype(weights),
            structure=sha256(self.structure),
        )

    def weights(self) -> list[torch.Tensor]:
        """Every tensor that the module holds now, in the order of their names."""
        return list(map(getitem, self._holders, self._keys))

    def live_weights(self) -> list[torch.Tensor] | None:
        """The weights, or `None` if anything but their values has changed."""
        if not all(snapshot.holds() for snapshot in self._snapshots):
            return None
        weights = self.weights()
        return weights if self._same_layouts(*weights) else None

    def still_describes_module(self) -> bool:
        """Slower than `live_weights`, but not upset by a value replaced by an equal one."""
        return (
            self.live_weights() is not None
            or Fingerprint(self.module, self.forward).key == self.key
        )


def _layout(weight: torch.Tensor, with_device: bool) -> str:
    text = str(list(weight.shape))
    if weight.stride() != _row_major_strides(weight.shape):
        # `is_contiguous` overlooks the strides of size-1 dimensions, which steer convolutions.
        text += f" strides {list(weight.stride())}"
    return f"{text} on {weight.device.type}" if with_device else text


@functools.lru_cache(maxsize=1024)
def _row_major_strides(shape: torch.Size) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _main_dtype(weights: list[torch.Tensor]) -> str:
    """The dtype of most elements. The structure has each weight's own."""
    elements: Counter[torch.dtype] = Counter()
    for weight in weights:
        elements[weight.dtype] += weight.numel()
    return dtype_name(elements.most_common(1)[0][0]) if elements else "none"
