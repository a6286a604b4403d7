"""Turns on casting, offload and step caches in a loaded pipeline, as a user's script would."""

import copy
import inspect
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from warmpipe.errors import UsageError
from warmpipe.integrations import modular
from warmpipe.integrations.components import members
from warmpipe.integrations.plan_terms import STEP_CACHES
from warmpipe.keys.explain import quoted, suggestion
from warmpipe.plan.job import Technique
from warmpipe.system.scratch import Scratch

_TIMESTEP_CALLBACK = "current_timestep_callback"


def chosen_names(technique: Technique, available: Collection[str]) -> list[str]:
    """The components that a technique applies to."""
    listed = f"It has {', '.join(available)}."
    if technique.components == ("all",):
        return [*available]
    for name in technique.components or ():
        if name not in available:
            hint = suggestion(name, available) or listed
            raise UsageError(f"the pipeline has no component {quoted(name)}. {hint}")
    names = technique.components or [n for n in available if "unet" in n or "transformer" in n]
    if not names:
        raise UsageError(
            f"the pipeline has no unet or transformer. Give {technique.name} components. {listed}"
        )
    return [*names]


def make_config(cls: Callable[..., Any], parameters: Mapping[str, Any]) -> Any:
    """Makes a library's config. Checks the parameters first, since some configs ignore typos."""
    known = {
        name: parameter.default
        for name, parameter in inspect.signature(cls).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
        and not (name.startswith("_") or name.endswith("_callback"))
    }
    for name in parameters.keys() - known.keys():
        hint = suggestion(name, known) or f"It takes {', '.join(known) or 'none'}."
        if name.endswith("_callback"):
            hint = "A function needs a factory."
        raise UsageError(f"{cls.__name__} has no parameter {quoted(name)}. {hint}")
    for name, value in parameters.items():
        if isinstance(value, str) and isinstance(known[name], int | float):
            raise UsageError(f"{name} is {quoted(value)}. Write it like {known[name]}.")
    try:
        return cls(**{name: _with_dtype(name, value) for name, value in parameters.items()})
    except (TypeError, ValueError) as error:
        raise UsageError(f"{cls.__name__}: {str(error).strip()}") from None


def cast_layerwise(pipe: Any, technique: Technique, dtype: torch.dtype | None) -> None:
    from diffusers.hooks import apply_layerwise_casting

    for model in _chosen(pipe, technique).values():
        arguments = {
            "storage_dtype": getattr(torch, technique.name),
            "compute_dtype": dtype or model.dtype,
            **dict(technique.parameters),
        }
        if hasattr(model, "enable_layerwise_casting"):
            model.enable_layerwise_casting(**arguments)
        else:
            apply_layerwise_casting(model, **arguments)


def offload(pipe: Any, technique: Technique, device: str) -> None:
    from diffusers.hooks import apply_group_offloading

    if technique.name == "model" and modular.is_modular(pipe):
        from diffusers import ComponentsManager

        manager = ComponentsManager()
        for name, model in members(pipe).items():
            manager.add(name, model)
        manager.enable_auto_cpu_offload(device)
        return
    if technique.name == "model":
        pipe.enable_model_cpu_offload(device=device)
        return
    chosen = _chosen(pipe, technique)
    # The folder must be new, or diffusers would load another model's files from it.
    scratch = Scratch() if technique.name == "disk" else None
    weakref.finalize(pipe, lambda: scratch and scratch.remove())
    for name, model in members(pipe).items():
        arguments = {
            "onload_device": torch.device(device),
            "offload_type": "block_level",
            "num_blocks_per_group": dict(technique.parameters)["blocks"],
            "offload_to_disk_path": scratch and str(scratch.path / name),
        }
        if name not in chosen:
            model.to(device)
        elif enable := getattr(model, "enable_group_offload", None):
            enable(**arguments)
        else:
            apply_group_offloading(model, **arguments)


def step_cache_config(technique: Technique) -> Any:
    from diffusers import hooks

    name = STEP_CACHES[technique.name]
    if not hasattr(hooks, name):
        raise UsageError(f"this version of diffusers has no {name}. Upgrade it.")
    return make_config(getattr(hooks, name), dict(technique.parameters))


def cache_steps(pipe: Any, technique: Technique, config: Any) -> None:
    if hasattr(config, _TIMESTEP_CALLBACK):
        if not hasattr(type(pipe), "current_timestep"):
            raise UsageError(
                f"{type(pipe).__name__} has no current_timestep, which {technique.name} needs. "
                "Choose another step cache, or turn this one on in a factory."
            )
        setattr(config, _TIMESTEP_CALLBACK, lambda: pipe.current_timestep)
    for model in _chosen(pipe, technique).values():
        if not hasattr(model, "enable_cache"):
            raise UsageError(
                f"{type(model).__name__} has no enable_cache. Leave out the step cache, "
                "or apply it in a factory."
            )
        model.enable_cache(copy.copy(config))


def _chosen(pipe: Any, technique: Technique) -> dict[str, Any]:
    available = members(pipe)
    return {name: available[name] for name in chosen_names(technique, available)}


def _with_dtype(name: str, value: Any) -> Any:
    """Converts a dtype's name to the dtype. quanto's `weights_dtype` must stay text."""
    if not (name.endswith("_dtype") and isinstance(value, str)) or name == "weights_dtype":
        return value
    dtype = vars(torch).get(value.strip().lower().removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name} is {quoted(value)}. Name a dtype of torch, such as bfloat16.")
    return dtype
