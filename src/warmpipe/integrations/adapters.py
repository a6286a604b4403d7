"""What lets one graph serve a peft layer through hot swaps, new weights and passing scales."""

import functools
from types import FrameType
from typing import Any

import torch

from warmpipe.graph.fingerprint.modules import ModuleWalker
from warmpipe.graph.fingerprint.values import Place

RANK_ATTRIBUTES = ("r", "lora_alpha")

_SCALING_FUNCTIONS = ("scale_lora_layers", "unscale_lora_layers", "scale_layer")


class _InTensor(Place):
    def read(self) -> float:
        return float(self.holder[self.key])


class TensorScalings:
    """Describes a scaling that is kept in a tensor as the float that it stands for.

    Preparing for hot swaps makes tensors of the floats, and `set_adapters` floats of the tensors.
    """

    def __init__(self) -> None:
        self._places: list[Place] = []
        self._holder: object = None

    def expect(self, layer: object, name: str) -> None:
        """Says that the walk comes to an attribute that may hold scalings."""
        self._holder = vars(layer)[name] if is_pefts(layer) else None

    def add(self, walker: ModuleWalker, place: Place, path: str) -> bool:
        """Returns whether the place has such a tensor."""
        value = place.read() if place.holder is self._holder else None
        if type(value) is not torch.Tensor or value.dim() or value.requires_grad:
            return False
        if value.dtype != torch.float32 or value.is_meta:
            return False
        if not self._places:  # A hot swap fills the tensors in place.
            walker.watched.measures.append(functools.partial(_values, self._places))
        self._places.append(place)
        walker.add_number(path, _InTensor(*place))
        return True


def _values(places: list[Place]) -> list[float]:
    """Waits for a GPU once, not once for each layer."""
    tensors = [holder[key] for holder, key in places]
    if tensors[0].is_cpu or len({tensor.device for tensor in tensors}) > 1:
        return [*map(float, tensors)]
    return torch.stack(tensors).tolist()


def is_pefts(layer: object) -> bool:
    """A user's subclass may read its attributes in any way."""
    return type(layer).__module__.startswith("peft.")


def at_padded_rank(layer: Any, name: str) -> dict[str, float]:
    """`r` or `lora_alpha` of each padded adapter, were it made with the rank that it has now.

    They stay those of the adapter that was loaded first, and a call reads only their ratio.
    """
    found = {}
    for adapter, down in getattr(layer, "lora_A", {}).items():
        padded = getattr(down, "out_features", None) or getattr(down, "out_channels", 0)
        rank, alpha = layer.r.get(adapter), layer.lora_alpha.get(adapter)
        is_plain = type(rank) is int and type(alpha) in (int, float)
        if is_plain and 0 < rank < padded and not getattr(layer, "use_rslora", {}).get(adapter):
            scaled = alpha * padded / rank
            whole = type(alpha) is int and scaled.is_integer()
            found[adapter] = padded if name == "r" else int(scaled) if whole else scaled
    return found


def skips_scaling_by_one(frame: FrameType) -> bool:
    """Whether this is a function that returns early where it would scale by 1."""
    home = str(frame.f_globals.get("__name__"))
    return frame.f_code.co_name in _SCALING_FUNCTIONS and home.startswith(("diffusers.", "peft."))
