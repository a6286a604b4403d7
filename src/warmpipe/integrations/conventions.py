"""What fingerprints must know of the model libraries. Each exclusion gives its reason."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Set
from typing import Any

import torch

from warmpipe.graph.device.switches import dtype_name
from warmpipe.graph.errors import Unsupported
from warmpipe.graph.fingerprint.modules import Conventions, ModuleWalker
from warmpipe.graph.fingerprint.packages import Packages
from warmpipe.graph.fingerprint.passthrough import Forward, see_through
from warmpipe.graph.fingerprint.values import Place
from warmpipe.integrations import adapters, hooks
from warmpipe.integrations.quantizers import LOADING_RECORDS, QuantizedWalker

_CONFIG = "_internal_dict"
_COLLECTING_HOOKS = "transformers.utils.output_capturing"
_ADAPTER_LISTS = ("_active_adapter", "merged_adapters")


class DiffusersWalker(QuantizedWalker):
    """Describes a module by what it computes, however diffusers or peft brought it about."""

    packages = Packages(core=("torch", "diffusers", "peft"), wrapping=("torch", "huggingface_hub"))
    ignored_attributes = frozenset(
        {
            # Loading records. What an adapter computes is in its layers, and these outlive it.
            *("peft_config", "_hf_peft_config_loaded", "_prepare_lora_hotswap_kwargs"),
            *("hf_device_map", "name_or_path", "_name_or_path", "_is_hf_initialized"),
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
                raise _hooked(path, registry.hooks)
        if _CONFIG in attributes:
            self._config(attributes[_CONFIG], f"{path}.config" if path else "config")
        outer, leftovers = (self.renames, self._collects_outputs), _leftovers(module)
        self._collects_outputs |= hasattr(type(module), "_can_record_outputs")
        if _is_adapter_layer(module):
            self.renames = _adapters_by_position(module)
        super().walk_contents(module, path, skipped | {*leftovers} if leftovers else skipped)
        self.renames, self._collects_outputs = outer

    def walk_forward(self, module: torch.nn.Module, forward: Forward | None, path: str) -> None:
        pure, inner = hooks.pure_hooks(forward)
        for hook in pure:
            for source in hook.sources:
                self.watch_attributes(source)
            if hook.dtypes:
                self._casting(module, path, *hook.dtypes)
        if pure:
            self.facts[f"{path} hooks"] = " ".join(str(hook.dtypes) for hook in pure)
            self.stand_ins[id(see_through(forward))] = hooks.stand_in(module, pure, inner)
        super().walk_forward(module, inner, path)

    def walk_hook(self, hook: object, path: str) -> Set[str]:
        """One that collects hidden states is pure, if the model that it collects for is traced."""
        if self._collects_outputs and getattr(hook, "__module__", "") == _COLLECTING_HOOKS:
            self.watched.measures.append(_is_collecting)
            if not _is_collecting():
                return set()
        return super().walk_hook(hook, path)

    def walk_object(self, value: Any, path: str) -> None:
        if not isinstance(value, torch.nn.Module) and hooks.is_machinery(value):
            raise Unsupported(f"{path.partition(':')[0]} leads to a diffusers hook")
        super().walk_object(value, path)

    def walk_attribute(self, owner: object, name: str, path: str) -> None:
        """An adapter that is prepared for hot swaps is described as one of its padded rank."""
        if self.renames is not None and name == "scaling":
            self._scalings.expect(owner, name)
        if self.renames is not None and name in _ADAPTER_LISTS:
            self.watch(names := vars(owner)[name])
            self.facts[path] = f"[{', '.join(filter(None, map(self.renames.get, names)))}]"
        elif (self.renames is not None and name == "scaling") or (
            name == "scale" and _is_processor(owner)  # What `set_ip_adapter_scale` turns.
        ):
            with self._floats_as_inputs():
                super().walk_attribute(owner, name, path)
        else:
            super().walk_attribute(owner, name, path)
        if self.renames and name in adapters.RANK_ATTRIBUTES and adapters.is_pefts(owner):
            for adapter, value in adapters.at_padded_rank(owner, name).items():
                if label := self.renames.get(adapter):
                    self.walk(value, f"{path}[{label}]")

    def walk_mutable(self, value: Any, path: str, place: Place | None) -> None:
        if not (place and self._scalings.add(self, place, path)):
            super().walk_mutable(value, path, place)

    @functools.cached_property
    def _scalings(self) -> adapters.TensorScalings:
        return adapters.TensorScalings()

    def is_interchangeable(self, value: object) -> bool:
        """Layers may share a processor or have one each: `set_attn_processor` does both."""
        return (
            _is_processor(value)
            and self.packages.is_library(type(value).__module__)
            and getattr(value, "__dict__", None) == {}
        )

    def _casting(
        self, layer: torch.nn.Module, path: str, storage: torch.dtype, compute: torch.dtype
    ) -> None:
        self.facts["layerwise casting"] = f"{dtype_name(storage)} to {dtype_name(compute)}"

        def is_stored() -> bool:
            tensors = (*layer.parameters(), *layer.buffers())
            return all(t.dtype == storage for t in tensors if t.is_floating_point())

        if not is_stored():
            self.watched.measures.append(is_stored)
            raise Unsupported(f"the call will cast the weights of {path} to {dtype_name(storage)}")

    def _config(self, config: Any, path: str) -> None:
        """Describes a config as saving it would: with no bookkeeping, and lists as tuples."""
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

    @contextlib.contextmanager
    def _floats_as_inputs(self) -> Iterator[None]:
        before, self.floats_are_inputs = self.floats_are_inputs, True
        yield
        self.floats_are_inputs = before


def _is_collecting() -> bool:
    """Whether a model of transformers is running around this call, and collects from inside it."""
    return bool(sys.modules[_COLLECTING_HOOKS]._active_collector.get())


def _hooked(path: str, named: dict[str, Any]) -> Unsupported:
    config = getattr(named.get(hooks.GROUP_OFFLOAD), "config", None)
    if getattr(config, "offload_type", None) == "leaf_level":
        return Unsupported(
            f"the weights of {path} are offloaded leaf by leaf. "
            'offload_type="block_level" can be served compiled'
        )
    return Unsupported(f"{path} has the diffusers hook {', '.join(named)}")


def _is_processor(value: object) -> bool:
    return "Processor" in type(value).__name__


def _leftovers(module: torch.nn.Module) -> tuple[str, ...]:
    """Attributes that diffusers leaves on its own classes when a change is undone."""
    attributes = vars(module)
    if "_safe_fusing" in attributes:  # The arguments of the last `fuse_lora`.
        found: tuple[str, ...] = ("_safe_fusing", "lora_scale")
    elif "s1" in attributes:  # `disable_freeu` sets `None`, which is read as no attribute is.
        found = tuple(name for name in ("s1", "s2", "b1", "b2") if attributes.get(name) is None)
    else:
        return ()
    return found if type(module).__module__.startswith("diffusers.") else ()


def _is_adapter_layer(module: torch.nn.Module) -> bool:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    # `isinstance` is slow for an abstract class with many subclasses.
    return tuners is not None and tuners.BaseTunerLayer in type(module).__mro__


def _adapters_by_position(layer: Any) -> dict[object, str | None]:
    """Labels for a peft layer's adapters, so that a graph serves an adapter of any name.

    One that is neither active nor merged takes no part in the call, and has none.
    """
    held = dict.fromkeys(layer._all_available_adapter_names())
    in_use = dict.fromkeys(n for n in (*layer.active_adapters, *layer.merged_adapters) if n in held)
    return held | {name: f"<adapter {index}>" for index, name in enumerate(in_use)}


def _switches() -> dict[str, str]:
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    registry = getattr(dispatch, "_AttentionBackendRegistry", None)
    backend = str(registry._active_backend.value) if registry else "native"
    return {} if backend == "native" else {"attention backend": backend}


CONVENTIONS = Conventions(
    DiffusersWalker, ("timestep", "timesteps"), _switches, adapters.skips_scaling_by_one
)
