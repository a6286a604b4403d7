"""Describes how a pipeline was loaded and set up, and names what a plan can't do."""

import inspect
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from warmpipe.graph.device.switches import dtype_name
from warmpipe.graph.ranks import groups
from warmpipe.integrations import hooks, modular
from warmpipe.integrations.components import denoiser_of, members
from warmpipe.integrations.notation import PAG_LAYERS
from warmpipe.integrations.origin import hub_id_in, is_hub_id, origin_of, snapshot_commit
from warmpipe.integrations.plan_terms import QUANTIZATIONS, STEP_CACHES, Split
from warmpipe.integrations.recording import steps

Table = dict[str, Any]


class _Inexpressible(Exception):
    """A plan has no way to say this."""


class Setup:
    """A pipeline's part of a `[[build]]` table. It holds no module and no weight."""

    def __init__(self, pipe: Any, served: set[torch.nn.Module], *, channels_last: bool) -> None:
        models = {
            name: model
            for name, model in members(pipe).items()
            if not served.isdisjoint([model, *getattr(model, "nets", ())])
        }
        main: Any = denoiser_of(pipe) or next(iter(models.values()))
        self.table: Table = {}
        self.published: Table = {}
        """What takes the place of the table's paths in a record that leaves the machine."""
        self.obstacles: list[str] = []
        """Why the table would not load this pipeline."""
        foreign = self._name_source(pipe, main)
        self._name_classes(pipe)
        self.table["dtype"] = dtype_name(_dtype_of(main))
        self.table["device"] = getattr(pipe, "_execution_device", pipe.device).type
        for key, read in _TECHNIQUES.items():
            try:
                self.table |= _technique(key, read, pipe)
            except _Inexpressible as error:
                self.obstacles.append(f"its {key.replace('_', ' ')} {error}")
        if split := _split_of(main):
            self.table["parallel"] = str(split)
            if split.world_size != groups.world_size():
                self.obstacles.append("its denoiser is spread over only some of the ranks")

        if channels_last and not any(map(steps.has_unconverted_lora, models.values())):
            self.table["channels_last"] = True
        if setup := [*self._steps(pipe, models, foreign)]:
            self.table["setup"] = setup

    def _steps(self, pipe: Any, models: dict[str, Any], foreign: dict[str, Any]) -> Iterator[str]:
        yield from (steps.made_anew(name, model) for name, model in foreign.items())
        if layers := vars(pipe).get(PAG_LAYERS):
            yield f"{PAG_LAYERS} = {[*map(str, layers)]!r}"
        for name, model in models.items():
            if name not in foreign and hasattr(model, "register_to_config"):
                yield from steps.config_changes(name, model, _home_of(pipe))
            dtype = dtype_name(_dtype_of(model))
            if dtype != self.table["dtype"] or _was_cast_whole(model):
                yield f"{name}.to({dtype!r})"
            yield from steps.changes(name, model, channels_last="channels_last" in self.table)

    def _name_source(self, pipe: Any, main: Any) -> dict[str, torch.nn.Module]:
        """Names the model, and returns the components that did not come with it."""
        of_modular = vars(pipe).get("_pretrained_model_name_or_path")
        source = str(pipe.config.get("_name_or_path") or of_modular or _folder_above(main))
        models = {name: model for name, model in members(pipe).items() if _can_be_made(model)}
        if not source:
            self.obstacles.append("it was not loaded by from_pretrained")
            return {}
        if modular.is_modular(pipe):  # Its index may take each component from anywhere.
            self._name_model(source, is_on_hub=is_hub_id(source))
            return {
                n: model for n, model in models.items() if "_diffusers_load_id" not in vars(model)
            }
        hub_id = _hub_id(pipe, source)
        self._name_model(hub_id or source, is_on_hub=bool(hub_id))
        if hub_id and (commit := snapshot_commit(main)):
            self.table["revision"] = commit
        home = hub_id or os.path.basename(os.path.abspath(source))
        return {
            name: model
            for name, model in models.items()
            if origin_of(model, "any").name != home or not _lies_in(_home_of(pipe), name, model)
        }

    def _name_classes(self, pipe: Any) -> None:
        """A class of the user's own goes by its base. The needs make up for the difference."""
        if cls := planned_class(pipe):
            self.table["pipeline"] = cls.__name__
        else:
            self.obstacles.append(f"its class {type(pipe).__name__} is not one of diffusers")
        scheduler = type(vars(pipe).get("scheduler"))
        if scheduler.__module__.startswith("diffusers."):
            self.table["scheduler"] = scheduler.__name__

    def _name_model(self, source: str, *, is_on_hub: bool) -> None:
        is_folder = not is_on_hub and os.path.isdir(source)
        self.table["model"] = os.path.abspath(source) if is_folder else source
        if not is_on_hub:  # With the dot, no builder can take the name for a Hub id.
            self.published["model"] = f"./{os.path.basename(os.path.abspath(source))}"


def planned_class(pipe: Any) -> Any:
    """The pipeline's class, or the nearest base that is a whole pipeline of diffusers."""
    own = (cls for cls in type(pipe).__mro__ if cls.__module__.startswith("diffusers."))
    cls = next(own, None)
    return cls if cls and (cls is type(pipe) or "__call__" in vars(cls)) else None


def _folder_above(model: Any) -> str:
    """The folder of the pipeline that a model was loaded with, if any."""
    folder = os.path.dirname(getattr(getattr(model, "config", None), "_name_or_path", None) or "")
    return folder if os.path.isfile(os.path.join(folder, "model_index.json")) else ""


def _home_of(pipe: Any) -> str:
    """The folder that has the pipeline's index, if it is known."""
    source = str(pipe.config.get("_name_or_path"))
    if os.path.isfile(os.path.join(source, "model_index.json")):
        return source
    return next(filter(None, map(_folder_above, members(pipe).values())), "")


def _lies_in(home: str, name: str, model: Any) -> bool:
    """Whether loading the pipeline in that folder, if there is one, gives this component."""
    if not home:
        return True
    with open(os.path.join(home, "model_index.json"), "rb") as file:
        is_listed = any(json.load(file).get(name) or ())
    path = Path(getattr(getattr(model, "config", None), "_name_or_path", None) or home)
    return is_listed and (not path.is_dir() or path.resolve().is_relative_to(Path(home).resolve()))


def _was_cast_whole(model: Any) -> bool:
    """Whether `to` has also cast the layers that loading keeps in float32."""
    keeps_some = getattr(model, "_keep_in_fp32_modules", None) and "hf_quantizer" not in vars(model)
    return bool(keeps_some) and all(each.dtype != torch.float32 for each in model.parameters())


def _can_be_made(model: torch.nn.Module) -> bool:
    """Whether a config of diffusers is all that it takes. A quantized model needs real weights."""
    is_configured = hasattr(model, "from_config") or hasattr(model, "nets")
    is_library = type(model).__module__.startswith("diffusers.")
    return is_library and is_configured and "hf_quantizer" not in vars(model)


def _hub_id(pipe: Any, source: str) -> str | None:
    """The pipeline's Hub id, if its files are known to have come from the Hub."""
    if hub_id := hub_id_in(source):
        return hub_id
    downloaded = filter(snapshot_commit, members(pipe).values())
    names = {origin_of(model, "any").name for model in downloaded}
    if is_hub_id(source) or (source in names and not os.path.isdir(source)):
        return source
    return None


def _split_of(model: Any) -> Split | None:
    """The split that `enable_parallelism` has given a model, if any."""
    config = vars(model).get("_parallel_config")
    if context := getattr(config, "context_parallel_config", None):
        return Split(ulysses=context.ulysses_degree, ring=context.ring_degree)
    tensor = getattr(config, "tensor_parallel_config", None)
    return Split(tensor=tensor._mesh.size()) if tensor else None


def _dtype_of(model: torch.nn.Module) -> torch.dtype:
    found = getattr(model, "dtype", None) or next(model.parameters(), torch.empty(0)).dtype
    return found if isinstance(found, torch.dtype) else torch.float32


def _technique(key: str, read: Callable[[Any], Table | None], pipe: Any) -> Table:
    """The plan's key for a technique, which must be the same in all the models that have it."""
    found = {name: table for name, model in members(pipe).items() if (table := read(model))}
    if not found:
        return {}
    first, *others = found.values()
    if any(other != first for other in others):
        raise _Inexpressible(f"differs between {' and '.join(found)}")
    denoisers = {name for name in members(pipe) if "unet" in name or "transformer" in name}
    if found.keys() != denoisers and first["name"] != "model":
        first = first | {"components": [*found]}
    return {key: first if len(first) > 1 else first["name"]}


def _quantization(model: Any) -> Table | None:
    quantizer = vars(model).get("hf_quantizer")
    if quantizer is None or quantizer.pre_quantized:  # Then the model's own config asks for it.
        return None
    config = quantizer.quantization_config
    scheme = getattr(config, "quant_type", config)  # torchao's own config.
    for name, (cls, selecting) in QUANTIZATIONS.items():
        chosen = (getattr(scheme, key, None) == value for key, value in selecting.items())
        if type(scheme).__name__ == cls and all(chosen):
            table = {"name": name, **_parameters(scheme)}
            if skipped := getattr(config, "modules_to_not_convert", None):
                table["modules_to_not_convert"] = [*dict.fromkeys(skipped)]
            return {key: value for key, value in table.items() if key not in selecting}
    raise _Inexpressible(f"is a {type(scheme).__name__}")


def _hooks(module: torch.nn.Module) -> dict[str, Any]:
    return getattr(vars(module).get(hooks.REGISTRY), "hooks", {})


def _casting(model: Any) -> Table | None:
    for module in model.modules():
        if hook := _hooks(module).get("layerwise_casting"):
            return {"name": dtype_name(hook.storage_dtype)}
    return None


def _offload(model: Any) -> Table | None:
    if type(vars(model).get(hooks.ACCELERATE_HOOK)).__name__ in ("CpuOffload", "CustomOffloadHook"):
        return {"name": "model"}
    if not (hook := _hooks(model).get(hooks.GROUP_OFFLOAD)):
        return None
    if not (blocks := hook.config.num_blocks_per_group):
        raise _Inexpressible("is by leaves")
    return {"name": "disk" if hook.config.offload_to_disk_path else "group", "blocks": blocks}


def _step_cache(model: Any) -> Table | None:
    if (config := vars(model).get("_cache_config")) is None:
        return None
    for name, cls in STEP_CACHES.items():
        if type(config).__name__ == cls:
            return {"name": name, **_parameters(config)}
    raise _Inexpressible(f"is a {type(config).__name__}")


_TECHNIQUES = {
    "quantization": _quantization,
    "layerwise_casting": _casting,
    "offload": _offload,
    "step_cache": _step_cache,
}


def _parameters(config: Any) -> Table:
    """The parameters of a library's config that are off their defaults."""
    parameters = inspect.signature(type(config)).parameters
    found = {}
    for name, parameter in parameters.items():
        value = getattr(config, name, None)
        if value is None or name.startswith("_") or name.endswith("_callback"):
            continue
        if torch.is_tensor(value) or value != parameter.default:
            found[name] = _plain(name, value)
    return found


def _plain(name: str, value: Any) -> Any:
    if torch.is_tensor(value):
        return [_plain(name, item) for item in value.tolist()]
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if type(value) not in (bool, int, float, str):
        raise _Inexpressible(f"has a {type(value).__name__} as {name}")
    return value
