"""Finds the classes that a pipeline's `model_index.json`, or a plan, names."""

import importlib
from typing import Any

import torch

from warmpipe.errors import UsageError
from warmpipe.keys.explain import quoted, suggestion


def model_classes(index: dict[str, Any]) -> dict[str, Any]:
    """The class of each model, by the component's name. Code from the Hub is never imported."""
    import diffusers.pipelines

    found = {}
    for name, entry in index.items():
        library = entry[0] if isinstance(entry, list | tuple) and len(entry) == 2 else None
        if library in ("diffusers", "transformers"):
            found[name] = getattr(importlib.import_module(library), str(entry[1]), None)
        elif isinstance(library, str) and (home := getattr(diffusers.pipelines, library, None)):
            found[name] = getattr(home, str(entry[1]), None)
    return {
        name: cls
        for name, cls in found.items()
        if isinstance(cls, type) and issubclass(cls, torch.nn.Module)
    }


def diffusers_class(name: str, kind: str, loader: str) -> Any:
    """diffusers' class of that name, which must be of the `kind` and have the method `loader`."""
    import diffusers

    known = [each for each in dir(diffusers) if kind.title() in each]
    if name not in known or not hasattr(cls := getattr(diffusers, name), loader):
        hint = suggestion(name, known) or "Name one of its classes, or use a factory."
        raise UsageError(f"diffusers has no {kind} {quoted(name)}. {hint}")
    return cls
