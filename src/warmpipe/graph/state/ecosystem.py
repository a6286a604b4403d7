"""What fingerprints know of diffusers, peft and accelerate. Each exclusion gives its reason."""

import sys
from typing import Any

import torch

from warmpipe.graph.failures import Unsupported

CONFIG_ATTRIBUTE = "_internal_dict"

IGNORED_ATTRIBUTES = frozenset(
    {
        # Loading records. What an adapter computes is in its layers, and these outlive it.
        "peft_config",
        "_hf_peft_config_loaded",
        "_prepare_lora_hotswap_kwargs",
        "hf_device_map",
        "name_or_path",
        "_name_or_path",
        "_is_hf_initialized",
        # Read only when gradients are on, and such calls run eagerly.
        "_gradient_checkpointing_func",
    }
)

PLACEMENT_ATTRIBUTES = frozenset({"_hf_hook", "_old_forward"})
"""accelerate's hook on the component itself. It moves the weights before the graph is chosen."""

HOOK_REGISTRY = "_diffusers_hook"

TIMESTEP_ARGUMENTS = ("timestep", "timesteps")


def refuse_hooks(module: torch.nn.Module, name: str, *, is_root: bool) -> None:
    attributes = vars(module)
    if "_hf_hook" in attributes and not is_root:
        raise Unsupported(
            f"accelerate moves the weights of {name} during the call (sequential offload or a "
            "device map). enable_model_cpu_offload() can be served compiled"
        )
    if hooks := getattr(attributes.get(HOOK_REGISTRY), "hooks", None):
        raise Unsupported(f"{name} has the diffusers hook {', '.join(hooks)}")


def is_offloaded(model: torch.nn.Module) -> bool:
    """Whether accelerate moves the model to its device for each use, and so to new addresses."""
    hook = vars(model).get("_hf_hook")
    return hook is not None and getattr(hook, "offload", True)


def is_processor(value: object) -> bool:
    """An attention processor, whose `scale` is what `set_ip_adapter_scale` turns."""
    return "Processor" in type(value).__name__


def leftovers(module: torch.nn.Module) -> tuple[str, ...]:
    """Attributes that diffusers leaves on its own classes when a change is undone."""
    attributes = vars(module)
    if "_safe_fusing" in attributes:  # The arguments of the last `fuse_lora`.
        found: tuple[str, ...] = ("_safe_fusing", "lora_scale")
    elif "s1" in attributes:  # `disable_freeu` sets `None`, which is read as no attribute is.
        found = tuple(name for name in ("s1", "s2", "b1", "b2") if attributes.get(name) is None)
    else:
        return ()
    return found if type(module).__module__.startswith("diffusers.") else ()


def is_adapter_layer(module: torch.nn.Module) -> bool:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    # `isinstance` is slow for an abstract class with many subclasses.
    return tuners is not None and tuners.BaseTunerLayer in type(module).__mro__


class AdapterSlots:
    """Names a peft layer's adapters by position, so that a graph serves an adapter of any name."""

    NAME_LISTS = ("_active_adapter", "merged_adapters")
    NUMBERS = "scaling"

    def __init__(self, layer: Any) -> None:
        held = list(dict.fromkeys(layer._all_available_adapter_names()))
        in_use = [name for name in (*layer.active_adapters, *layer.merged_adapters) if name in held]
        self._slots = {name: f"<adapter {i}>" for i, name in enumerate(dict.fromkeys(in_use))}
        self._held = held

    def is_idle(self, name: object) -> bool:
        """An adapter that is neither active nor merged takes no part in the call."""
        return name in self._held and name not in self._slots

    def slot(self, name: object) -> str | None:
        return self._slots.get(name) if isinstance(name, str) else None

    def describe_names(self, names: str | list[str]) -> str:
        listed = [names] if isinstance(names, str) else names
        return f"[{', '.join(self._slots[name] for name in listed if name in self._slots)}]"
