"""Tells fingerprints how to describe layers of torchao, GGUF, bitsandbytes and quanto."""

from collections.abc import Callable, Set
from typing import Any

import torch

from warmpipe.graph.fingerprint.modules import ModuleWalker
from warmpipe.graph.fingerprint.packed import Scheme
from warmpipe.integrations import bnb_layers

LOADING_RECORDS = frozenset({"hf_quantizer", "quantization_config"})
"""Attributes that record the request to quantize. The layers themselves show the result."""


class QuantizedWalker(ModuleWalker):
    """Describes quantized layers by their weights, however those were made."""

    plain_subclasses = frozenset(
        {
            "diffusers.quantizers.gguf.utils.GGUFParameter",
            "bitsandbytes.nn.modules.Params4bit",
            "bitsandbytes.nn.modules.Int8Params",
        }
    )
    # bitsandbytes' `module` only points back from a weight to its layer.
    weight_bookkeeping = ModuleWalker.weight_bookkeeping | {"_is_hf_initialized", "module"}

    def walk_contents(self, module: torch.nn.Module, path: str, skipped: Set[str]) -> None:
        attributes = vars(module)
        weight = attributes["_parameters"].get("weight")
        if weight is not None and type(weight) is not torch.nn.Parameter:
            bnb_layers.settle(module)
            skipped = skipped | {"extra_repr"}  # torchao sets it, only for printing.
            if getattr(weight, "quant_state", None) is not None:
                skipped = skipped | {"quant_state"}  # A backup of the weight's own state.
            if "weight_qtype" in attributes:
                skipped = skipped | {"name"}  # quanto records the layer's path here.
            if bnb_layers.is_llm_int8(module):
                skipped = skipped | {"state"}
                self._llm_int8_state(module.state, f"{path}.state" if path else "state")
        super().walk_contents(module, path, skipped)

    @staticmethod
    def traced_forward(module: torch.nn.Module) -> Callable[..., Any] | None:
        return bnb_layers.traceable_forward() if bnb_layers.is_llm_int8(module) else None

    def scheme(self, weight: torch.Tensor) -> Scheme:
        attributes = vars(weight)
        stored = attributes.get("quant_type", attributes.get("_qtype"))
        activations = _activations(attributes)
        notes = [] if stored is None else [str(getattr(stored, "name", stored))]
        notes += [f"{str(activations).removeprefix('torch.')} activations"] if activations else []
        name = type(weight).__name__
        return Scheme(f"{name}({', '.join(notes)})" if notes else name, activations)

    def _llm_int8_state(self, state: object, path: str) -> None:
        """Describes the state, except for the attributes that each call sets and none reads."""
        self.watched.objects.append(state)
        self.facts[path] = self.describe_class(type(state))
        self.walk_attributes(state, f"{path}.", {"idx", "is_training"})


def _activations(attributes: dict[str, Any]) -> torch.dtype | None:
    if (torchao := attributes.get("act_quant_kwargs")) is not None:
        return getattr(torchao, "float8_dtype", torch.int8)
    if "SCB" in attributes:  # LLM.int8
        return torch.int8
    return getattr(attributes.get("activation_qtype"), "dtype", None)
