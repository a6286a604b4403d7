"""Loads a job's pipeline as a user's own script would."""

import importlib
import inspect
import os
from typing import Any

import torch

from warmpipe.errors import UsageError
from warmpipe.integrations import setups, weightless
from warmpipe.integrations.diffusers_versions import dtype_argument
from warmpipe.integrations.job import Source
from warmpipe.integrations.model_index import diffusers_class
from warmpipe.integrations.quantized_loading import quantizing_arguments
from warmpipe.system import settings


def load_pipeline(source: Source, *, weights: bool = True) -> Any:
    """Loads the pipeline. Without `weights`, it reads only configs and makes the weights up."""
    if not weights:
        weightless.require_possible(source)
    dtype = getattr(torch, source.dtype) if source.dtype else None
    # Made first, so that a mistake in it shows before gigabytes are loaded.
    cache_config = source.step_cache and setups.step_cache_config(source.step_cache)
    pipe = _from_factory(source, dtype) if source.factory else _from_model(source, dtype, weights)
    if source.scheduler:
        scheduler = diffusers_class(source.scheduler, "scheduler", "from_config")
        if type(pipe.scheduler) is not scheduler:
            pipe.scheduler = scheduler.from_config(pipe.scheduler.config)
    pipe.set_progress_bar_config(disable=True)
    if source.layerwise_casting:
        setups.cast_layerwise(pipe, source.layerwise_casting, dtype)
    if source.offload:
        setups.offload(pipe, source.offload, _device(source.device))
    if source.step_cache:
        setups.cache_steps(pipe, source.step_cache, cache_config)
    return pipe


def revision_label(source: Source, *, weights: bool) -> str | None:
    """The revision to record for a folder. A Hub model records the commit that it loaded."""
    if not (source.model and _is_folder(source.model)):
        return None
    return source.revision or (None if weights else "no-weights")


def _is_folder(model: str) -> bool:
    return os.path.isdir(settings.path(model, "model"))


def _from_model(source: Source, dtype: torch.dtype | None, weights: bool) -> Any:
    from diffusers.utils import logging

    cls = diffusers_class(source.pipeline or "DiffusionPipeline", "pipeline", "from_pretrained")
    model = str(source.model)
    if model.startswith((".", "/", "~")) and not _is_folder(model):
        raise FileNotFoundError(f"there is no folder {model}")
    device = _device(source.device)
    logging.disable_progress_bar()
    model, revision = os.path.expanduser(model), None if _is_folder(model) else source.revision
    if not (weights or _is_folder(model)):
        model, revision = weightless.download_configs(model, revision), None
    index = cls.load_config(model, revision=revision)
    # A pipeline that was saved without its text encoders loads only when told so.
    more: dict[str, Any] = {name: None for name, entry in index.items() if entry == [None, None]}
    if source.quantization:
        more |= quantizing_arguments(source.quantization, index, model, revision, dtype)
    if weights:
        more["variant"] = source.variant
    else:
        # The base class would ignore the optional models that it is given, and load their files.
        cls = weightless.pipeline_class(source.pipeline or str(index.get("_class_name")))
        more |= weightless.made_up_models(model, index, dtype, "cpu" if source.offload else device)
    pipe = cls.from_pretrained(model, revision=revision, **dtype_argument(dtype), **more)
    # A pipeline that will be offloaded may not fit on the device, so it is not moved.
    return pipe if source.offload else pipe.to(device, silence_dtype_warnings=True)


def _from_factory(source: Source, dtype: torch.dtype | None) -> Any:
    """Calls the factory with the options it accepts, and applies the rest to its result."""
    module_name, _, name = str(source.factory).partition(":")
    factory = getattr(importlib.import_module(module_name), name)
    device = _device(source.device) if source.device else None
    device = "cpu" if device and source.offload else device
    asked = {
        "revision": source.revision,
        "variant": source.variant,
        "dtype": dtype,
        "device": device,
    }
    given = {option: value for option, value in asked.items() if value is not None}
    taken = given.keys() & inspect.signature(factory).parameters.keys()
    for option in given.keys() - taken - {"dtype", "device"}:
        raise UsageError(
            f"{source.factory} has no parameter {option!r}. Add it, or drop that option."
        )
    pipe = factory(**{option: given[option] for option in taken})
    if not hasattr(pipe, "set_progress_bar_config"):
        raise UsageError(f"{source.factory} returned a {type(pipe).__name__}, not a pipeline.")
    if rest := {option: given[option] for option in given.keys() - taken}:
        pipe.to(**rest, silence_dtype_warnings=True)
    return pipe


def _device(name: str | None) -> str:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name != "cpu" and not torch.cuda.is_available():
        raise UsageError(
            f"the device is {name}, and this torch sees no GPU. Build where there is one."
        )
    rank = os.environ.get("LOCAL_RANK", "")
    if name == "cuda" and rank.isdigit():
        return f"cuda:{int(rank) % torch.cuda.device_count()}"
    return name
