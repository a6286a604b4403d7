"""Describes a call's arguments by their sizes and switches, and keeps none of the user's values."""

import inspect
import numbers
import re
from typing import Any

import torch
from PIL import Image

from warmpipe.graph.device.switches import dtype_name
from warmpipe.integrations import modular, plan_terms
from warmpipe.integrations.notation import stand_in
from warmpipe.integrations.recording.setup import planned_class

_SCALES = (bool, int, float)
_SIZE = re.compile(r"(.*_)?(height|width|size|length|resolution|frames)|num_(?!.*steps).*")
_IRRELEVANT = re.compile(".*(callback|generator|seed).*|return_dict|output|timesteps|sigmas")


def describe(pipe: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The keys of a plan that make such a call. For what they leave out, there are the needs."""
    signature, cls = modular.signature_of(pipe), planned_class(pipe)
    is_own_class = cls is not None and cls is not type(pipe) and not modular.is_modular(pipe)
    known = (inspect.signature(cls.__call__) if is_own_class else signature).parameters
    table: dict[str, Any] = {}
    call: dict[str, Any] = {}
    shapes: dict[str, str] = {}
    prompts = 1
    bound = signature.bind(*args, **kwargs)
    for name, value in sorted((bound.arguments | bound.kwargs).items()):
        parameter = known.get(name)
        if parameter is None or parameter.kind is parameter.VAR_KEYWORD:
            continue
        if value is None or _IRRELEVANT.fullmatch(name):
            continue
        items = value if isinstance(value, list | tuple) else [value]
        is_number = isinstance(value, numbers.Real)
        default = parameter.default
        if "prompt" in name and all(isinstance(item, str) for item in items):
            if name == "prompt":
                prompts = len(items)
        elif name in plan_terms.BATCH_PARAMETERS:
            table["batch"] = int(value)
        elif name in plan_terms.GUIDANCE_PARAMETERS and is_number and value > 0:
            table["guidance"] = bool(value > 1)
        elif isinstance(value, bool):
            if value != default:
                call[name] = value
        elif is_number and value == 0:  # A scale of 0 may turn a part of the call off.
            if value != default:
                call[name] = 0 if isinstance(value, int) else 0.0
        elif isinstance(value, numbers.Integral) and _SIZE.fullmatch(name):
            call[name] = int(value)
        elif name == "output_type":
            if value == "latent":
                call[name] = "latent"
        elif torch.is_tensor(value) and value.dim():
            dtype = None if value.is_floating_point() else dtype_name(value.dtype)
            shapes[name] = str(plan_terms.MadeUpArgument(name, tuple(value.shape), dtype))
        elif plan_terms.is_picture_argument(name) and _all_pictures(items):
            blanks = ["blank {}x{}".format(*item.size) for item in items]
            call[name] = [blanks] if items is value else blanks[0]
        elif type(value) is dict and all(type(item) in _SCALES for item in value.values()):
            call[name] = {str(key): _without_value(item) for key, item in value.items()}
    if guider := vars(pipe).get("guider"):
        table["guidance"] = bool(guider._enabled)
    if {"width", "height"} <= call.keys():
        table["size"] = f"{call.pop('width')}x{call.pop('height')}"
    has_batch = not known.keys().isdisjoint(plan_terms.BATCH_PARAMETERS)
    if prompts > 1 and (shapes or list in map(type, call.values()) or not has_batch):
        call["prompt"] = [[plan_terms.PLACEHOLDER_PROMPT] * prompts]
        prompts = 1
    table["batch"] = table.get("batch", 1) * prompts
    if call:
        table["call"] = call
    if shapes:
        table["shapes"] = shapes
    return table


def _all_pictures(items: Any) -> bool:
    return bool(items) and all(isinstance(item, Image.Image) for item in items)


def _without_value(number: float) -> float:
    return stand_in(number) if type(number) is float else number
