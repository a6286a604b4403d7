"""Carries out a plan's `setup`. The weights of whatever it adds are made up."""

import contextlib
import fnmatch
import importlib
import inspect
import itertools
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from warmpipe.errors import UsageError
from warmpipe.integrations import adapters, modular
from warmpipe.integrations.components import members
from warmpipe.integrations.notation import Called, Step
from warmpipe.keys.explain import quoted, suggestion
from warmpipe.plan.loading import weightless

_HOMES_OF_LAYERS = ("diffusers.models.attention_processor", "diffusers.models.embeddings")
_LORA_OPTIONS = {"r", "lora_alpha", "lora_dropout", "lora_bias", "use_dora", "use_rslora"}
_adapter_numbers = itertools.count()


def new_models(steps: Iterable[Step], dtype: torch.dtype | None, device: str) -> dict[str, Any]:
    """The components that steps such as `vae = AutoencoderKL(...)` make, by name."""
    found = {}
    for step in filter(_makes_a_model, steps):
        with _explained(step):
            found[step.name] = _model(step.value, step.name, dtype, device)
    return found


def put_in(pipe: Any, models: dict[str, Any]) -> None:
    """Gives the pipeline those new components that its loader has not taken."""
    if left := {name: each for name, each in models.items() if members(pipe).get(name) is not each}:
        (pipe.update_components if modular.is_modular(pipe) else pipe.register_modules)(**left)


def apply(pipe: Any, steps: Iterable[Step]) -> None:
    """Carries out the other steps, in their order."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for step in itertools.filterfalse(_makes_a_model, steps):
            with _explained(step):
                model, owners = _owners(pipe, step.owner)
                for owner in owners:
                    if step.is_call:
                        _call(owner, step.value)
                    else:
                        _assign(owner, step.name, _layer(step.value, model))


def _makes_a_model(step: Step) -> bool:
    return not (step.owner or step.is_call) and isinstance(step.value, Called)


@contextlib.contextmanager
def _explained(step: Step) -> Iterator[None]:
    try:
        yield
    except (UsageError, AttributeError, ImportError, OSError, TypeError, ValueError) as error:
        raise UsageError(f"the step {quoted(step.text)} of setup failed: {error}") from None


def _model(made: Called, name: str, dtype: torch.dtype | None, device: str) -> Any:
    """Its arguments are a config, or where to find one, or a list of further models."""
    import diffusers

    cls: Any = getattr(diffusers.models, made.name, None)
    if diffusers.ModelMixin not in getattr(cls, "__mro__", ()):
        hint = suggestion(made.name, dir(diffusers.models)) or ""
        raise UsageError(f"diffusers has no model {quoted(made.name)}. {hint}")
    given = dict(made.kwargs)
    match made.args:
        case [list(nets)]:
            return cls([_model(net, name, dtype, device) for net in nets]).eval()
        case [str(source)]:
            subfolder = given.pop("subfolder", None)
            saved = cls.load_config(os.path.expanduser(source), subfolder=subfolder)
            given = saved | given
        case [_, *_]:
            raise UsageError("give a Hub id, a folder, or the config's entries by name.")
    # As if from a file, in which every entry is present and each tuple has become a list.
    config = json.loads(json.dumps(_defaults(cls), default=str)) | given
    return weightless.from_config(cls, name, config, dtype, device)


def _defaults(cls: type) -> dict[str, Any]:
    parameters = inspect.signature(cls).parameters.items()
    return {name: each.default for name, each in parameters if each.default is not each.empty}


def _owners(pipe: Any, path: str) -> tuple[Any, list[Any]]:
    """The component that a path starts with, and the submodules or the config that it names."""
    if not path:
        return pipe, [pipe]
    name, _, inner = path.partition(".")
    if (model := members(pipe).get(name)) is None:
        hint = suggestion(name, members(pipe)) or f"It has {', '.join(members(pipe))}."
        raise UsageError(f"the pipeline has no component {quoted(name)}. {hint}")
    if inner == "config":
        return model, [model.config]
    return model, [*_matching(model, [inner]).values()]


def _matching(model: torch.nn.Module, patterns: list[str]) -> dict[str, Any]:
    modules, found = dict(model.named_modules()), dict[str, Any]()
    for pattern in patterns:
        if not (paths := fnmatch.filter(modules, pattern)):
            raise UsageError(f"no submodule matches {quoted(pattern)}.")
        found |= {path: modules[path] for path in paths}
    return found


def _call(owner: Any, call: Called) -> None:
    if call.name == "add_lora":
        _add_lora(owner, *call.args, **call.kwargs)
    elif call.name != "to":
        getattr(owner, call.name)(*call.args, **call.kwargs)
    elif call.args == ("channels_last",):
        torch.nn.Module.to(owner, memory_format=torch.channels_last)  # type: ignore[call-overload]
    elif call.args in (("float32",), ("float16",), ("bfloat16",)):
        torch.nn.Module.to(owner, getattr(torch, call.args[0]))
    else:
        raise UsageError("give 'float32', 'float16', 'bfloat16' or 'channels_last'.")


def _layer(value: Any, model: Any) -> Any:
    """Makes the attention processors and the image projections in a value."""
    if isinstance(value, list):
        return [_layer(item, model) for item in value]
    if not isinstance(value, Called):
        return value
    names = type(model).__module__, *_HOMES_OF_LAYERS
    homes = [importlib.import_module(name) for name in names if name.startswith("diffusers.")]
    cls = next(filter(None, (getattr(home, value.name, None) for home in homes)), None)
    if not (isinstance(cls, type) and ("Processor" in value.name or "Projection" in value.name)):
        raise UsageError(f"diffusers has no processor or projection {quoted(value.name)}.")
    made = cls(*_layer([*value.args], model), **value.kwargs)
    return made.to(model.device, model.dtype) if isinstance(made, torch.nn.Module) else made


def _assign(owner: Any, name: str, value: Any) -> None:
    """Only a layer or a config's entry may be new. Any other new name is taken for a typo."""
    if name == "processor":
        owner.set_processor(value)
    elif hasattr(owner, name) or isinstance(owner, dict) or isinstance(value, torch.nn.Module):
        setattr(owner, name, value)
    else:
        hint = suggestion(name, [*vars(owner)]) or "To add one, use prepare."
        raise UsageError(f"a {type(owner).__name__} has no attribute {quoted(name)}. {hint}")


def _add_lora(
    model: Any,
    targets: list[str],
    *,
    ahead_of: int = 0,
    eval_mode: bool = False,
    merged: bool = False,
    disabled: bool = False,
    inactive: bool = False,
    **options: Any,
) -> None:
    """Adds one adapter to each target. It runs ahead of so many of those that are there already.

    `options` go to peft's `LoraConfig`.
    """
    import peft

    if unknown := options.keys() - _LORA_OPTIONS:
        raise UsageError(f"add_lora has no option {quoted(unknown.pop())}.")
    layers = _matching(model, [targets] if isinstance(targets, str) else targets)
    adapted = [each for each in model.modules() if adapters.is_adapter_layer(each)]
    active = {layer: [*layer.active_adapters] for layer in adapted}
    name = f"planned_{next(_adapter_numbers)}"
    options.setdefault("lora_alpha", options.setdefault("r", 1))  # As a file without alphas loads.
    config = peft.LoraConfig(target_modules=[*layers], init_lora_weights=False, **options)
    with warnings.catch_warnings(action="ignore"):  # peft warns of each further adapter.
        peft.inject_adapter_in_model(config, model, name)
    for layer, names in active.items():
        layer._active_adapter = names
    for layer in map(model.get_submodule, layers):
        layer._active_adapter = names = active.get(layer, [])
        if not inactive:
            names.insert(len(names) - ahead_of, name)
        if eval_mode:
            layer.eval()
        layer._disable_adapters = disabled
        if merged:  # The weights' values don't matter, so they are left as they are.
            layer.merged_adapters.append(name)
