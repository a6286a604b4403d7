"""Finds out whether a model still is what its config makes. A plan can load only such a model.

One comparison covers LoRAs, attention processors, hooks, patches, tiling and whatever else a
program may do to a model.
"""

import contextlib
import functools
import json
import re
from typing import Any

import torch

from warmpipe.graph.fingerprint.passthrough import is_class_forward
from warmpipe.graph.torch_compat import internals
from warmpipe.integrations import hooks

# The hooks that a plan's keys add, and the attributes that no call reads.
_PLANNED_HOOKS = re.compile("offload|casting|autocast|execution_tracker|^cp_")
_BOOKKEEPING = {"lora_scale", "is_quantized", "is_loaded_in_4bit", "is_loaded_in_8bit"}
_QUANTIZED_LAYERS = (torch.nn.Linear, torch.nn.Conv2d)

Facts = dict[str, dict[str, object]]
"""By the path of each module, what can be told about it quickly."""


class Outline:
    """A model's modules and settings at one moment. It holds none of them."""

    def __init__(self, model: Any, *, channels_last: bool) -> None:
        self._cls: Any = type(model)
        public = {name: value for name, value in model.config.items() if name[0] != "_"}
        self._config = json.dumps(public, default=str)  # `to_json_string` would add to the config.
        hook = next(filter(None, map(casting_hook, model.modules())), None)
        self._casting = hook and hook.storage_dtype
        self._is_quantized = "hf_quantizer" in vars(model)
        self._ignored = {"strides"} if channels_last else set()
        self._ignored |= {"diffusers hooks"} if vars(model).get("_cache_config") else set()
        self._facts = _facts(model, skips_layers=self._is_quantized)

    def first_change(self) -> str | None:
        """Names a place in which the model differs from a new one. It gives none of the values."""
        expected = _stock_facts(self._cls, self._config, self._casting, self._is_quantized)
        for path in {**self._facts, **expected} if expected else ():
            own, usual = self._facts.get(path, {}), expected.get(path, {})
            if own.get("class") != usual.get("class"):
                return f"{path or 'it'} is {own.get('class', 'absent')}"
            for name in sorted({*own, *usual} - self._ignored):
                if own.get(name) != usual.get(name):
                    return f"the {name} of {path or 'the model'}"
        return None


def diffusers_hooks(module: torch.nn.Module) -> dict[str, Any]:
    return getattr(vars(module).get(hooks.REGISTRY), "hooks", {})


def casting_hook(module: torch.nn.Module) -> Any:
    return diffusers_hooks(module).get("layerwise_casting")


@functools.lru_cache(maxsize=8)
def _stock_facts(cls: Any, config: str, casting: torch.dtype | None, is_quantized: bool) -> Facts:
    """The facts of a new model without weights. They are empty if it can't be made so."""
    with contextlib.suppress(Exception), torch.device("meta"):
        model = cls.from_config(json.loads(config)).eval()
        if casting:
            model.enable_layerwise_casting(storage_dtype=casting)
        return _facts(model, skips_layers=is_quantized)
    return {}


def _facts(model: torch.nn.Module, *, skips_layers: bool) -> Facts:
    found: Facts = {}
    for path, module in model.named_modules():
        if skips_layers and isinstance(module, _QUANTIZED_LAYERS):
            continue
        attributes = vars(module)
        own = found[path] = {
            name: value
            for name, value in attributes.items()
            if type(value) in (bool, int, float, str) and name[0] != "_"
            if name not in _BOOKKEEPING
        }
        own["class"] = type(module).__name__
        own["processor"] = type(attributes.get("processor")).__name__
        own["casting"] = bool(casting_hook(module))
        own["diffusers hooks"] = [
            n for n in diffusers_hooks(module) if not _PLANNED_HOOKS.search(n)
        ]
        own["forward"] = is_class_forward(hooks.own_forward(module), module)
        if path:  # A model's own hooks run outside its graph.
            counts = [len(attributes[kind]) for kind in internals.MODULE_HOOKS]
            own["hooks"] = counts, hooks.ACCELERATE_HOOK in attributes
        weights = [weight for weight in attributes["_parameters"].values() if weight is not None]
        own["weights"] = [(type(weight).__name__, weight.shape) for weight in weights]
        own["strides"] = [weight.is_contiguous() for weight in weights]
    return found
