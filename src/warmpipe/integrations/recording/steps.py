"""Describes what a program has done to a loaded model, as the steps of a plan's `setup`.

It reads only what ordinary set-ups change. Whatever it overlooks, `build` notices in the needs.
"""

import inspect
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from warmpipe.graph.fingerprint.fingerprint import row_major_strides
from warmpipe.integrations import adapters
from warmpipe.integrations.notation import Called, is_literal, stand_in
from warmpipe.integrations.recording import patterns

_FREEU = ("s1", "s2", "b1", "b2")
_PROJECTIONS: dict[str, Callable[[Any], dict[str, int]]] = {
    "ImageProjection": lambda layer: {
        "image_embed_dim": layer.image_embeds.in_features,
        "cross_attention_dim": len(layer.norm.weight),
        "num_image_text_embeds": layer.num_image_text_embeds,
    },
    "IPAdapterFullImageProjection": lambda layer: {
        "image_embed_dim": layer.ff.net[0].proj.in_features,
        "cross_attention_dim": len(layer.norm.weight),
    },
    "IPAdapterPlusImageProjection": lambda layer: {
        "embed_dims": layer.proj_in.in_features,
        "output_dims": layer.proj_out.out_features,
        "hidden_dims": layer.proj_in.out_features,
        "heads": layer.layers[0].attn.heads,
        "num_queries": layer.latents.shape[1],
    },
}
"""The arguments that made each kind of an IP-Adapter's projection. The layers don't keep them."""


def made_anew(name: str, model: Any) -> str:
    """The step that makes a component from its config, in place of the pipeline's own."""
    nets = [_from_config(net) for net in getattr(model, "nets", ())]
    made = Called(type(model).__name__, (nets,)) if nets else _from_config(model)
    return f"{name} = {made!r}"


def config_changes(name: str, model: Any, home: str) -> Iterator[str]:
    """The step that takes a config from its file to what it is now. `home` has the pipeline."""
    source = str(model.config.get("_name_or_path"))
    folders = os.path.join(home or source, name), source
    files = (os.path.join(folder, "config.json") for folder in folders)
    if file := next(filter(os.path.isfile, files), None):
        with open(file, "rb") as opened:
            saved = _defaults(type(model)) | json.load(opened)
        if changed := _entries_off(model.config, saved):
            yield f"{name}.{Called('register_to_config', (), changed)!r}"


def changes(name: str, model: Any, *, channels_last: bool) -> Iterator[str]:
    """The other steps. With `channels_last`, it is `attach` that converts the weights."""
    modules = dict(model.named_modules())
    if isinstance(config := vars(model).get("_internal_dict"), dict):
        # `config.name = value` sets an attribute, and leaves the item.
        for key, value in _entries_off(getattr(config, "__dict__", {}), config).items():
            yield f"{name}.config.{key} = {value!r}"
    converted = [path for path, weight in model.named_parameters() if _is_channels_last(weight)]
    conversion = [f"{name}.to('channels_last')"] if converted and not channels_last else []
    is_converted_last = any(".lora_" in path for path in converted)
    if not is_converted_last:
        yield from conversion
    yield from _switches(name, model, modules)
    yield from _processors(name, modules)
    backends = {vars(each).get("_attention_backend") for each in _attending(modules).values()}
    for backend in sorted(str(each.value) for each in backends if each):
        yield f"{name}.set_attention_backend({backend!r})"
    yield from _image_projections(name, model)
    yield from _loras(name, modules)
    if is_converted_last:
        yield from conversion


def has_unconverted_lora(model: Any) -> bool:
    """Whether a LoRA has filters that are not channels-last, as one loaded after `attach` has."""
    filters = (each for path, each in model.named_parameters() if ".lora_" in path)
    return any(each.dim() == 4 and not _is_channels_last(each) for each in filters)


def _from_config(model: Any) -> Called:
    return Called(type(model).__name__, (), _entries_off(model.config, _defaults(type(model))))


def _defaults(cls: type) -> dict[str, Any]:
    return {name: each.default for name, each in inspect.signature(cls).parameters.items()}


def _entries_off(config: Any, usual: Any) -> dict[str, Any]:
    """The public entries that differ from the usual ones. A list equals a tuple, as in a key."""
    return {
        key: value
        for key, value in sorted(config.items())
        if key.isidentifier() and not key.startswith("_") and is_literal(value)
        if key not in usual or json.dumps(value) != json.dumps(usual[key], default=str)
    }


def _is_channels_last(weight: torch.Tensor) -> bool:
    return weight.dim() == 4 and weight.stride() != row_major_strides(weight.shape)


def _switches(name: str, model: Any, modules: dict[str, Any]) -> Iterator[str]:
    """Slicing, tiling, FreeU, chunking and fused projections."""
    attributes = vars(model)
    if attributes.get("use_slicing"):
        yield f"{name}.enable_slicing()"
    if attributes.get("use_tiling"):
        yield f"{name}.enable_tiling()"
        for key, value in attributes.items():
            if key.startswith("tile_") and is_literal(value):
                yield f"{name}.{key} = {value!r}"
    if block := next((vars(each) for each in modules.values() if vars(each).get("s1")), None):
        yield f"{name}.{Called('enable_freeu', (), {key: block[key] for key in _FREEU})!r}"
    if block := next((each for each in modules.values() if vars(each).get("_chunk_size")), None):
        yield f"{name}.enable_forward_chunking({block._chunk_size!r}, {block._chunk_dim!r})"
    if any(vars(each).get("fused_projections") for each in modules.values()):
        yield f"{name}.fuse_qkv_projections()"


def _attending(modules: dict[str, Any]) -> dict[str, Any]:
    """The attention processors, by the paths of their layers."""
    found = {path: getattr(module, "processor", None) for path, module in modules.items()}
    return {path: each for path, each in found.items() if adapters.is_processor(each)}


def _processors(name: str, modules: dict[str, Any]) -> Iterator[str]:
    layers = defaultdict(list)
    for path, processor in _attending(modules).items():
        cls = type(processor)
        given = {key: vars(processor)[key] for key in _defaults(cls) if key in vars(processor)}
        if "scale" in given:
            given["scale"] = _without_scales(given["scale"])
        if "num_tokens" in _defaults(cls) and "scale" in given:  # Flux's reads only their number.
            given.setdefault("num_tokens", [4] * len(given["scale"]))
        given = {key: value for key, value in given.items() if is_literal(value)}
        # A model's own processors have no arguments, and these names are never theirs.
        is_chosen = given or cls.__name__.startswith(("AttnProcessor", "XFormers"))
        if is_chosen and cls.__name__ != "AttnProcessor2_0" and _is_of_diffusers(processor):
            layers[repr(Called(cls.__name__, (), given))].append(path)
    for made, paths in layers.items():
        for pattern in patterns.covering(paths, modules):
            yield f"{name}.{pattern}.processor = {made}"


def _is_of_diffusers(value: object) -> bool:
    return type(value).__module__.startswith("diffusers.")


def _without_scales(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_without_scales, value)]
    return value if type(value) is int else stand_in(float(value))


def _image_projections(name: str, model: Any) -> Iterator[str]:
    projection = getattr(model, "encoder_hid_proj", None)
    layers = getattr(projection, "image_projection_layers", ())
    kinds = [type(layer).__name__ for layer in layers]
    if layers and all(kind in _PROJECTIONS for kind in kinds):
        pairs = zip(kinds, layers, strict=True)
        made = [Called(kind, (), _PROJECTIONS[kind](layer)) for kind, layer in pairs]
        yield f"{name}.encoder_hid_proj = {Called(type(projection).__name__, (made,))!r}"


def _loras(name: str, modules: dict[str, Any]) -> Iterator[str]:
    """A step for each kind of adapter, with each layer's adapters in their order."""
    layers = defaultdict(list)
    for path, module in modules.items():
        if adapters.is_adapter_layer(module) and hasattr(module, "lora_A"):
            for position, options in enumerate(adapters.lora_options(module)):
                layers[position, tuple(options.items())].append(path)
    for (_, items), paths in sorted(layers.items(), key=lambda pair: pair[0][0]):
        kwargs = {"targets": patterns.covering(paths, modules), **dict(items)}
        yield f"{name}.{Called('add_lora', (), kwargs)!r}"
