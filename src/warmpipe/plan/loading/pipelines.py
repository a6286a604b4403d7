"""Loads a job's pipeline as a user's own script would."""

import contextlib
import importlib
import inspect
import os
from collections.abc import Iterator
from typing import Any

import torch

from warmpipe.errors import UsageError
from warmpipe.graph.device import switches
from warmpipe.integrations.diffusers_versions import dtype_argument
from warmpipe.plan.job import Source
from warmpipe.plan.loading import (
    modular_loading,
    own_code,
    parallelism,
    setups,
    single_files,
    steps,
    weightless,
)
from warmpipe.plan.loading.model_index import diffusers_class, model_classes
from warmpipe.plan.loading.quantized_loading import quantization_configs, quantizing_arguments
from warmpipe.system import settings


def load_pipeline(source: Source, *, weights: bool = True) -> Any:
    """Loads the pipeline. Without `weights`, it reads only configs and makes the weights up."""
    if not weights:
        weightless.require_possible(source)
    dtype = getattr(torch, source.dtype) if source.dtype else None
    # Made first, so that a mistake in it shows before gigabytes are loaded.
    cache_config = source.step_cache and setups.step_cache_config(source.step_cache)
    with own_code.refused(str(source.model or source.factory)):
        home = "cpu" if source.offload else _device(source.device)
        new = steps.new_models(source.setup, dtype, home)
        pipe = None if source.factory else _from_model(source, dtype, weights, new)
    pipe = pipe or _from_factory(source, dtype)
    steps.put_in(pipe, new)
    if source.scheduler:
        scheduler = diffusers_class(source.scheduler, "scheduler", "from_config")
        if type(pipe.scheduler) is not scheduler:
            pipe.scheduler = scheduler.from_config(pipe.scheduler.config)
    pipe.set_progress_bar_config(disable=True)
    steps.apply(pipe, source.setup)
    if source.prepare:
        _function(source.prepare)(pipe)
    if source.parallel:
        parallelism.spread(pipe, source.parallel)
    if source.layerwise_casting:
        setups.cast_layerwise(pipe, source.layerwise_casting, dtype)
    if source.offload:
        setups.offload(pipe, source.offload, _device(source.device))
    if source.step_cache:
        setups.cache_steps(pipe, source.step_cache, cache_config)
    return pipe


def revision_label(source: Source, *, weights: bool) -> str | None:
    """The revision to record for a folder. A Hub model records the commit that it loaded."""
    if not (source.model and (source.is_single_file or _is_folder(source.model))):
        return None
    return source.revision or (None if weights else "no-weights")


def _is_folder(model: str) -> bool:
    return os.path.isdir(settings.path(model, "model"))


def _from_model(
    source: Source, dtype: torch.dtype | None, weights: bool, new: dict[str, Any]
) -> Any:
    """`new` are components that take the place of the model's own, or that it lacks."""
    from diffusers.utils import logging

    model = os.path.expanduser(str(source.model))
    device = _device(source.device)
    logging.disable_progress_bar()
    file = model if source.is_single_file else None
    if file:
        model = os.path.expanduser(source.config or single_files.usual_config(file))
    if model.startswith((".", "/")) and not _is_folder(model):
        raise FileNotFoundError(f"there is no folder {model}")
    revision = None if file or _is_folder(model) else source.revision
    made_up_on = None
    if not weights:
        made_up_on = "cpu" if source.offload else device
    cls, index = _class_and_index(model, revision, source.pipeline)
    if index is None:
        if file:
            raise UsageError(f"{model} is modular. Name {file} in its {modular_loading.INDEX}.")
        pipe = modular_loading.load(cls, model, revision, source, dtype, made_up_on)
    elif made_up_on:
        pipe = _without_weights(model, revision, index, source, dtype, made_up_on, new)
    elif file:
        pipe = _from_file(file, model, index, source, dtype, new)
    else:
        more = _absent(index) | new | dtype_argument(dtype)
        if source.quantization:
            more |= quantizing_arguments(source.quantization, index, model, revision, dtype)
        pipe = cls.from_pretrained(model, revision=revision, variant=source.variant, **more)
    if file:
        single_files.name_after(pipe, file)
    # A pipeline that will be offloaded may not fit on the device, so it is not moved.
    return pipe if source.offload else pipe.to(device, silence_dtype_warnings=True)


def _class_and_index(model: str, revision: str | None, name: str | None) -> tuple[Any, Any]:
    """The class to load with, and the model's `model_index.json`. A modular class needs none."""
    cls = diffusers_class(name or "DiffusionPipeline", "pipeline", "from_pretrained")
    if hasattr(cls, "load_components"):
        return cls, None
    try:
        return cls, cls.load_config(model, revision=revision)
    except OSError:
        modular = diffusers_class("ModularPipeline", "pipeline", "from_pretrained")
        with contextlib.suppress(OSError):
            if not name and modular.load_config(model, revision=revision):
                return modular, None
        raise


def _absent(index: dict[str, Any]) -> dict[str, Any]:
    """A pipeline that was saved without its text encoders loads only when told so."""
    return {name: None for name, entry in index.items() if entry == [None, None]}


def _without_weights(
    model: str,
    revision: str | None,
    index: dict[str, Any],
    source: Source,
    dtype: torch.dtype | None,
    device: str,
    new: dict[str, Any],
) -> Any:
    folder = model if _is_folder(model) else weightless.download_configs(model, revision)
    # The base class would ignore the optional models that it is given, and load their files.
    cls = weightless.pipeline_class(source.pipeline or str(index.get("_class_name")))
    models = _absent(index) | weightless.made_up_models(folder, index, dtype, device) | new
    return cls.from_pretrained(folder, **dtype_argument(dtype), **models)


def _from_file(
    file: str,
    config: str,
    index: dict[str, Any],
    source: Source,
    dtype: torch.dtype | None,
    new: dict[str, Any],
) -> Any:
    """Loads what the checkpoint has. If that is only a denoiser, the rest comes from `config`."""
    name = source.pipeline or str(index.get("_class_name"))
    options: dict[str, Any] = dtype_argument(dtype)
    if single_files.has_whole_pipeline(file) and not source.quantization:
        cls = diffusers_class(name, "pipeline", "from_single_file")
        return cls.from_single_file(file, config=config, **_absent(index) | new, **options)
    if source.quantization:
        configs = quantization_configs(source.quantization, model_classes(index), dtype)
        options["quantization_config"] = configs
    models = _absent(index) | single_files.load_denoiser(file, config, index, **options) | new
    cls = diffusers_class(name, "pipeline", "from_pretrained")
    return cls.from_pretrained(config, variant=source.variant, **dtype_argument(dtype), **models)


def _from_factory(source: Source, dtype: torch.dtype | None) -> Any:
    """Calls the factory with the options it accepts, and applies the rest to its result."""
    factory = _function(str(source.factory))
    device = _device(source.device) if source.device else None
    if device and source.offload:
        device = "cpu"
    asked = {
        "revision": source.revision,
        "variant": source.variant,
        "dtype": dtype,
        "device": device,
    }
    given = {option: value for option, value in asked.items() if value is not None}
    taken = given.keys() & inspect.signature(factory).parameters.keys()
    if unused := given.keys() - taken - {"dtype", "device"}:
        raise UsageError(
            f"{source.factory} has no parameter {min(unused)!r}. Add it, or drop that option."
        )
    pipe = factory(**{option: given[option] for option in taken})
    if not hasattr(pipe, "set_progress_bar_config"):
        raise UsageError(f"{source.factory} returned a {type(pipe).__name__}, not a pipeline.")
    if rest := {option: given[option] for option in given.keys() - taken}:
        pipe.to(**rest, silence_dtype_warnings=True)
    return pipe


def _function(name: str) -> Any:
    module, _, function = name.partition(":")
    return getattr(importlib.import_module(module), function)


@contextlib.contextmanager
def switched(source: Source) -> Iterator[None]:
    """Sets the source's switches for the whole process, and puts them back afterwards."""
    if not source.switches:
        yield
        return
    from diffusers import attention_backend

    device_type = torch.device(_device(source.device)).type
    before, wanted = switches.read(device_type), dict(source.switches)
    with contextlib.ExitStack() as stack:
        stack.callback(switches.set_for_process, before, device_type)
        stack.enter_context(switches.applied_to_process(before | wanted, device_type))
        if backend := wanted.get("attention backend"):
            stack.enter_context(attention_backend(backend))
        yield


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
