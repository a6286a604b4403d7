"""Describes LoRA and IP-Adapter layers so that one graph serves any adapter name and scale."""

import functools
import sys
from collections.abc import Set
from types import FrameType
from typing import Any

import torch

from warmpipe.graph.fingerprint.values import Place
from warmpipe.integrations.quantizers import QuantizedWalker

_ADAPTER_LISTS = ("_active_adapter", "merged_adapters")
_SCALING_FUNCTIONS = ("scale_lora_layers", "unscale_lora_layers", "scale_layer")


class _InTensor(Place):
    def read(self) -> float:
        return float(self.holder[self.key])


class AdapterWalker(QuantizedWalker):
    """Labels adapters by position, and makes their scales inputs of the graph."""

    _scaling: object = None
    """The `scaling` dict of the peft layer that is being walked."""

    def walk_contents(self, module: torch.nn.Module, path: str, skipped: Set[str]) -> None:
        outer = self.renames
        if is_adapter_layer(module):
            self.renames = _adapters_by_position(module)
        super().walk_contents(module, path, skipped)
        self.renames = outer

    def walk_attribute(self, owner: object, name: str, path: str) -> None:
        if self.renames is not None and name in _ADAPTER_LISTS:
            self.watch(names := vars(owner)[name])
            self.facts[path] = f"[{', '.join(filter(None, map(self.renames.get, names)))}]"
        elif self.renames is not None and name == "scaling":
            self._scaling = vars(owner)[name] if _is_pefts_own(owner) else None
            self._walk_scale(owner, name, path)
        elif name == "scale" and is_processor(owner):  # `set_ip_adapter_scale` sets this.
            self._walk_scale(owner, name, path)
        else:
            super().walk_attribute(owner, name, path)
        if self.renames and name in ("r", "lora_alpha") and _is_pefts_own(owner):
            for adapter, value in _at_padded_rank(owner, name).items():
                if label := self.renames.get(adapter):
                    self.walk(value, f"{path}[{label}]")

    def walk_mutable(self, value: Any, path: str, place: Place | None) -> None:
        """Describes a scaling that is held in a tensor as the float that it stands for.

        Preparing for hot swaps turns the floats into tensors, and `set_adapters` turns them back.
        """
        if place and place.holder is self._scaling and _is_plain_scalar(place.read()):
            if not self._tensor_scalings:  # A hot swap changes the tensors' values in place.
                self.watched.measures.append(functools.partial(_values, self._tensor_scalings))
            self._tensor_scalings.append(place)
            self.add_number(path, _InTensor(*place))
        else:
            super().walk_mutable(value, path, place)

    @functools.cached_property
    def _tensor_scalings(self) -> list[Place]:
        return []

    def _walk_scale(self, owner: object, name: str, path: str) -> None:
        before, self.floats_are_inputs = self.floats_are_inputs, True
        super().walk_attribute(owner, name, path)
        self.floats_are_inputs = before


def is_processor(value: object) -> bool:
    return "Processor" in type(value).__name__


def _is_plain_scalar(value: object) -> bool:
    if type(value) is not torch.Tensor or value.dim() or value.requires_grad:
        return False
    return value.dtype == torch.float32 and not value.is_meta


def _values(places: list[Place]) -> list[float]:
    """Reads the tensors together, so as to wait for a GPU only once."""
    tensors = [holder[key] for holder, key in places]
    if tensors[0].is_cpu or len({tensor.device for tensor in tensors}) > 1:
        return [*map(float, tensors)]
    return torch.stack(tensors).tolist()


def is_adapter_layer(module: torch.nn.Module) -> bool:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    # `isinstance` is slow for an abstract class with many subclasses.
    return tuners is not None and tuners.BaseTunerLayer in type(module).__mro__


def _adapters_by_position(layer: Any) -> dict[object, str | None]:
    """Labels a peft layer's adapters. One that is neither active nor merged gets `None`."""
    held = dict.fromkeys(layer._all_available_adapter_names())
    in_use = (name for name in _in_use(layer) if name in held)
    return held | {name: f"<adapter {index}>" for index, name in enumerate(in_use)}


def _in_use(layer: Any) -> list[str]:
    return [*dict.fromkeys((*layer.active_adapters, *layer.merged_adapters))]


def _is_pefts_own(layer: object) -> bool:
    """Whether the class is from peft. A user's subclass may read its attributes in any way."""
    return type(layer).__module__.startswith("peft.")


def _at_padded_rank(layer: Any, name: str) -> dict[str, float]:
    """The `r` or `lora_alpha` that each padded adapter would have if made at its padded rank.

    Hot swaps leave both as the first adapter had them, and a call reads only their ratio.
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


def lora_options(layer: Any) -> list[dict[str, Any]]:
    """The arguments of a plan's `add_lora` for each adapter that is in a layer's key."""
    ranks, alphas = (getattr(layer, n) | _at_padded_rank(layer, n) for n in ("r", "lora_alpha"))
    found = []
    in_use = [name for name in _in_use(layer) if name in ranks]
    loaded = [name for name in ranks if name in in_use]
    for index, name in enumerate(loaded):
        further = {
            "ahead_of": sum(in_use.index(name) < in_use.index(each) for each in loaded[:index]),
            "eval_mode": not layer.lora_A[name].training,
            "lora_dropout": getattr(layer.lora_dropout[name], "p", 0),
            "use_dora": layer.use_dora.get(name),
            "lora_bias": layer.lora_bias.get(name),
            "use_rslora": getattr(layer, "use_rslora", {}).get(name),
            "merged": name in layer.merged_adapters,
            "disabled": layer.disable_adapters,
        }
        given = {option: value for option, value in further.items() if value}
        found.append({"r": ranks[name], "lora_alpha": alphas[name], **given})
    unused = {"inactive": True, "disabled": layer.disable_adapters, "eval_mode": not layer.training}
    return found or [{option: True for option, value in unused.items() if value}]


def skips_scaling_by_one(frame: FrameType) -> bool:
    """Whether the frame is of a LoRA scaling function, whose test for 1 only saves time."""
    home = str(frame.f_globals.get("__name__"))
    return frame.f_code.co_name in _SCALING_FUNCTIONS and home.startswith(("diffusers.", "peft."))
