"""Tells fingerprints what to describe, and what to leave out, in diffusers and transformers."""

import sys
from collections.abc import Collection, Set
from typing import Any

import torch

from warmpipe.graph.device.switches import dtype_name
from warmpipe.graph.errors import Unsupported
from warmpipe.graph.fingerprint.modules import Conventions, ModuleWalker
from warmpipe.graph.fingerprint.packages import Packages
from warmpipe.graph.fingerprint.passthrough import Forward, see_through
from warmpipe.graph.fingerprint.values import Place
from warmpipe.integrations import adapters, hooks
from warmpipe.integrations.quantizers import LOADING_RECORDS

_CONFIG = "_internal_dict"
_PARALLEL_CONFIGS = "diffusers.models._modeling_parallel"
_COLLECTING_HOOKS = "transformers.utils.output_capturing"
_LIBRARIES = (
    *("accelerate", "huggingface_hub", "numpy", "transformers"),
    *("bitsandbytes", "gguf", "optimum.quanto", "torchao"),
)


class DiffusersWalker(adapters.AdapterWalker):
    """Describes what a module computes, and ignores how it was loaded or set up."""

    packages = Packages(
        core=("torch", "diffusers", "peft"), wrapping=("torch", "huggingface_hub"), known=_LIBRARIES
    )
    ignored_attributes = frozenset(
        {
            # Records of loading. They remain after an adapter is unloaded, and affect no result.
            *("peft_config", "_hf_peft_config_loaded", "_prepare_lora_hotswap_kwargs"),
            *("hf_device_map", "name_or_path", "_name_or_path", "_is_hf_initialized"),
            "_diffusers_load_id",
            *LOADING_RECORDS,
            # Read only when gradients are on, and such calls run eagerly.
            "_gradient_checkpointing_func",
            # transformers adds the hooks that collect hidden states when they are first needed.
            "_output_capturing_hooks_installed",
        }
    )
    bookkeeping = (
        ModuleWalker.bookkeeping
        | ignored_attributes
        | {hooks.ACCELERATE_HOOK, hooks.ACCELERATE_FORWARD, hooks.REGISTRY, _CONFIG}
    )
    _collects_outputs = False
    """Whether the walk is inside a model of transformers."""

    def walk_contents(self, module: torch.nn.Module, path: str, skipped: Set[str]) -> None:
        attributes = vars(module)
        if hooks.ACCELERATE_HOOK in attributes and path:
            raise Unsupported(
                f"accelerate moves the weights of {path} during the call (sequential offload or a "
                "device map). enable_model_cpu_offload() and group offload by blocks can be served "
                "compiled"
            )
        if path and (registry := attributes.get(hooks.REGISTRY)):
            self.watch(registry.hooks)
            if len(registry.hooks) != len(hooks.pure_hooks(attributes.get("forward"))[0]):
                raise _refusal_of_hooks(path, registry.hooks)
        if _CONFIG in attributes:
            self._walk_config(attributes[_CONFIG], f"{path}.config" if path else "config")
        outer, leftovers = self._collects_outputs, _leftovers(module)
        self._collects_outputs |= hasattr(type(module), "_can_record_outputs")
        super().walk_contents(module, path, skipped | {*leftovers} if leftovers else skipped)
        self._collects_outputs = outer

    def walk_forward(self, module: torch.nn.Module, forward: Forward | None, path: str) -> None:
        pure, inner = hooks.pure_hooks(forward)
        for index, hook in enumerate(pure):
            for source in hook.sources:
                self.watch_attributes(source)
            if hook.settings:
                self.walk(hook.settings, f"{path} hook {index}")
            if hook.dtypes:
                self._walk_casting(module, path, *hook.dtypes)
        if pure:
            self.facts[f"{path} hooks"] = " ".join(str(hook.dtypes) for hook in pure)
            self.stand_ins[id(see_through(forward))] = hooks.stand_in(module, pure, inner)
        super().walk_forward(module, inner, path)

    def walk_attributes(self, owner: object, prefix: str, skipped: Collection[str]) -> None:
        """Makes the ranks in a parallel config inputs of the graph, so that ranks can share it."""
        if type(owner).__module__ == _PARALLEL_CONFIGS:
            ranks = [name for name, value in vars(owner).items() if _is_rank(name, value)]
            skipped = {*skipped, *ranks}
            for name in ranks:
                self.add_number(prefix + name, Place(vars(owner), name))
        super().walk_attributes(owner, prefix, skipped)

    def walk_hook(self, hook: object, path: str) -> Set[str]:
        """Skips a hook that collects hidden states, if it collects for the model being traced."""
        if self._collects_outputs and getattr(hook, "__module__", "") == _COLLECTING_HOOKS:
            self.watched.measures.append(_is_collecting)
            if not _is_collecting():
                return set()
        return super().walk_hook(hook, path)

    def walk_object(self, value: Any, path: str) -> None:
        if not isinstance(value, torch.nn.Module) and hooks.is_machinery(value):
            raise Unsupported(f"{path.partition(':')[0]} leads to a diffusers hook")
        super().walk_object(value, path)

    def is_interchangeable(self, value: object) -> bool:
        """A library's stateless processor computes the same whether or not layers share it."""
        return (
            adapters.is_processor(value)
            and self.packages.is_library(type(value).__module__)
            and getattr(value, "__dict__", None) == {}
        )

    def _walk_casting(
        self, layer: torch.nn.Module, path: str, storage: torch.dtype, compute: torch.dtype
    ) -> None:
        self.facts["layerwise casting"] = f"{dtype_name(storage)} to {dtype_name(compute)}"

        def is_stored() -> bool:
            tensors = (*layer.parameters(), *layer.buffers())
            return all(t.dtype == storage for t in tensors if t.is_floating_point())

        if not is_stored():
            self.watched.measures.append(is_stored)
            raise Unsupported(f"the call will cast the weights of {path} to {dtype_name(storage)}")

    def _walk_config(self, config: Any, path: str) -> None:
        """Describes a config without its private entries, and treats lists and tuples alike."""
        attributes = self.watch_attributes(config) if hasattr(config, "__dict__") else {}
        self.watch(config)
        for name, value in config.items():
            if not name.startswith("_") and name not in LOADING_RECORDS:
                self.walk(self._frozen(value), f"{path}.{name}")
        for name, value in attributes.items():
            if name in LOADING_RECORDS:
                continue
            # `config.name = value` sets the attribute and leaves the item.
            if not name.startswith("_") and self._frozen(value) != self._frozen(config.get(name)):
                self.walk(self._frozen(value), f"{path}.{name} attribute")

    def _frozen(self, value: Any) -> Any:
        if isinstance(value, list):
            self.watch(value)
        return tuple(map(self._frozen, value)) if isinstance(value, list | tuple) else value


def _is_rank(name: str, value: object) -> bool:
    return name.endswith("_rank") and type(value) is int


def _is_collecting() -> bool:
    """Whether an enclosing transformers model is collecting hidden states right now."""
    return bool(sys.modules[_COLLECTING_HOOKS]._active_collector.get())


def _refusal_of_hooks(path: str, named: dict[str, Any]) -> Unsupported:
    config = getattr(named.get(hooks.GROUP_OFFLOAD), "config", None)
    if getattr(config, "offload_type", None) == "leaf_level":
        return Unsupported(
            f"the weights of {path} are offloaded leaf by leaf. "
            'offload_type="block_level" can be served compiled'
        )
    return Unsupported(f"{path} has the diffusers hook {', '.join(named)}")


def _leftovers(module: torch.nn.Module) -> tuple[str, ...]:
    """Attributes that diffusers leaves on its own classes when a change is undone."""
    attributes = vars(module)
    if "_safe_fusing" in attributes:  # The arguments of the last `fuse_lora`.
        found: tuple[str, ...] = ("_safe_fusing", "lora_scale")
    elif "s1" in attributes:  # `disable_freeu` sets `None`, which acts like a missing attribute.
        found = tuple(name for name in ("s1", "s2", "b1", "b2") if attributes.get(name) is None)
    else:
        return ()
    return found if type(module).__module__.startswith("diffusers.") else ()


def _switches() -> dict[str, str]:
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    registry = getattr(dispatch, "_AttentionBackendRegistry", None)
    backend = str(registry._active_backend.value) if registry else "native"
    return {} if backend == "native" else {"attention backend": backend}


CONVENTIONS = Conventions(
    DiffusersWalker, ("timestep", "timesteps"), _switches, adapters.skips_scaling_by_one
)
