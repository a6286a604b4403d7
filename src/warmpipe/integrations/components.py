"""Finds the modules of a pipeline that are worth compiling, by their classes and signatures."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from warmpipe.errors import UsageError
from warmpipe.graph.torch_compat import internals
from warmpipe.integrations import modular
from warmpipe.integrations.hooks import forward_place
from warmpipe.keys.explain import suggestion

_DENOISER_KINDS = {"ControlNet": "controlnet", "UNet": "unet", "Transformer": "transformer"}
_TIME_PARAMETERS = ("t", "time", "sigma", "sigmas")
_VAE_HALVES = ("decoder", "encoder")
_FEWEST_LAYERS = 2  # A single layer is one call into torch, which a graph does not speed up.


@dataclass(frozen=True)
class Component:
    """A module whose calls are served, and the model that it belongs to."""

    name: str
    """Its path from the target, such as `vae.decoder` or `controlnet.nets.0`."""
    kind: str
    """Its name in keys. It comes from the class, so it is the same in every pipeline."""
    module: torch.nn.Module
    model: torch.nn.Module
    """The module that has its config and its revision: for `vae.decoder`, the VAE."""

    @property
    def is_vae_half(self) -> bool:
        return self.kind.startswith("vae.")


def members(target: Any) -> dict[str, torch.nn.Module]:
    """A pipeline's modules by name. For a plain module, that module under the empty name."""
    if isinstance(target, torch.nn.Module):
        return {"": target}
    if not hasattr(type(target), "components"):
        raise UsageError(
            f"the target must be a pipeline or a torch.nn.Module, not {type(target).__name__}."
        )
    return {name: item for name, item in vars(target).items() if isinstance(item, torch.nn.Module)}


def denoiser_of(pipe: Any) -> Any:
    return getattr(pipe, "unet", None) or getattr(pipe, "transformer", None)


def find(target: Any, names: Sequence[str] | None) -> list[Component]:
    """The named components, or by default the denoisers and the halves of each VAE."""
    available = members(target)
    if names is None or list(names) == ["all"]:
        chosen = [
            (name, module, module)
            for name, module in available.items()
            if names or not name or _is_default(name, module)
        ]
    else:
        awaited = modular.awaited(target)
        present = (name for name in names if name.partition(".")[0] not in awaited)
        chosen = [_named(available, name) for name in present]
    found = {id(part.module): part for choice in chosen for part in _components_of(*choice)}
    return list(found.values())


def standalone(module: torch.nn.Module) -> Component:
    return Component(kind_of(module), kind_of(module), module, module)


def kind_of(module: torch.nn.Module) -> str:
    cls = type(module)
    if cls.__module__.startswith("diffusers.models.autoencoders"):
        half = next((half for half in _VAE_HALVES if half.title() in cls.__name__), None)
        return "vae" if _is_vae(module) or half is None else f"vae.{half}"
    ancestry = " ".join(base.__name__ for base in cls.__mro__)
    return next((kind for word, kind in _DENOISER_KINDS.items() if word in ancestry), cls.__name__)


def parts_of(component: Component, *, regional: bool = False) -> list[Component]:
    """The submodules that are worth a graph, at every depth, each before those inside it.

    `regional` takes only the blocks that diffusers lists as repeated, and what is inside them.
    """
    repeated = getattr(component.module, "_repeated_blocks", None) or ()
    found, block = [], None
    for path, module in component.module.named_modules(prefix=component.name):
        if module is component.module:
            continue
        cls, in_block = type(module).__name__, block is not None and path.startswith(f"{block}.")
        if regional and cls in repeated and not in_block:
            block = path
        elif (regional and not in_block) or not _is_worth_a_graph(module):
            continue
        found.append(Component(path, f"{component.kind}.{cls}", module, component.model))
    return found


def is_layer(module: torch.nn.Module) -> bool:
    """Whether it has a matrix or a filter of its own, as linear and convolution layers do."""
    return any(weight.dim() > 1 for weight in module.parameters(recurse=False))


def _is_worth_a_graph(module: torch.nn.Module) -> bool:
    is_called = type(module).forward is not torch.nn.Module.forward
    layers = itertools.islice(filter(is_layer, module.modules()), _FEWEST_LAYERS)
    return is_called and len([*layers]) == _FEWEST_LAYERS


def refuse_compiled(component: Component) -> None:
    attributes = vars(component.module)
    wrappers = attributes.get(internals.CALL_SLOT), dict.get(*forward_place(attributes))
    if any(map(internals.is_dynamo_wrapper, (component.module, *wrappers))):
        raise UsageError(
            f"{component.name} went through torch.compile, which warmpipe replaces. "
            "Remove that call, and attach the plain module."
        )


def _components_of(
    name: str, module: torch.nn.Module, model: torch.nn.Module
) -> Iterator[Component]:
    prefix = f"{name}." if name else ""
    if _is_vae(module):
        for half in _VAE_HALVES:
            if isinstance(part := getattr(module, half, None), torch.nn.Module):
                yield Component(f"{name or 'vae'}.{half}", f"vae.{half}", part, module)
    elif isinstance(nets := getattr(module, "nets", None), torch.nn.ModuleList):
        # Several ControlNets are served separately, so that equal ones share a graph.
        for index, net in enumerate(nets):
            yield Component(f"{prefix}nets.{index}", kind_of(net), net, net)
    else:
        half = name.rpartition(".")[2]
        kind = f"vae.{half}" if half in _VAE_HALVES and _is_vae(model) else kind_of(module)
        yield Component(name or kind, kind, module, model)


def _named(
    available: dict[str, torch.nn.Module], name: str
) -> tuple[str, torch.nn.Module, torch.nn.Module]:
    if "" in available:
        model = available[""]
        path = name.removeprefix(kind_of(model)).removeprefix(".")
        known = [kind_of(model), *(child for child, _ in model.named_children())]
    else:
        member, _, path = name.partition(".")
        model = available.get(member, torch.nn.Module())
        path = path if member in available else name
        known = [
            *available,
            *(f"{n}.{half}" for n, m in available.items() if _is_vae(m) for half in _VAE_HALVES),
        ]
    try:
        return name, model.get_submodule(path), model
    except AttributeError:
        hint = suggestion(name, known) or f"It has {', '.join(known)}."
        raise UsageError(f"the target has no component {name!r}. {hint}") from None


def _is_vae(module: torch.nn.Module) -> bool:
    return (
        callable(getattr(type(module), "decode", None))
        and hasattr(module, "config")
        and isinstance(getattr(module, "decoder", None), torch.nn.Module)
    )


def _is_default(name: str, module: torch.nn.Module) -> bool:
    """Whether it is a VAE or a denoiser. A denoiser is known by its name or a timestep argument."""
    if internals.is_dynamo_wrapper(module):
        module = next(module.children())
    if _is_vae(module) or name.startswith(tuple(_DENOISER_KINDS.values())):
        return True
    parameters = inspect.signature(type(module).forward).parameters
    return any("timestep" in each or each in _TIME_PARAMETERS for each in parameters)
