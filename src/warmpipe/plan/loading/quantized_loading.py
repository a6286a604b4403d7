"""Quantizes a pipeline while it loads, through diffusers' own `quantization_config`."""

import importlib
from typing import Any

import torch

from warmpipe.errors import UsageError
from warmpipe.integrations.diffusers_versions import dtype_argument
from warmpipe.integrations.plan_terms import QUANTIZATIONS
from warmpipe.plan.job import GGUF, Technique
from warmpipe.plan.loading.model_index import model_classes
from warmpipe.plan.loading.setups import chosen_names, make_config

_SKIPPED_LAYERS = "modules_to_not_convert"


def quantizing_arguments(
    technique: Technique,
    index: dict[str, Any],
    model: str,
    revision: str | None,
    dtype: torch.dtype | None,
) -> dict[str, Any]:
    """Extra arguments for the pipeline's `from_pretrained`. `index` is its `model_index.json`."""
    import diffusers

    classes = model_classes(index)
    if technique.name != GGUF:
        configs = quantization_configs(technique, classes, dtype)
        return {"quantization_config": diffusers.PipelineQuantizationConfig(quant_mapping=configs)}

    _require_library(technique)
    names = chosen_names(technique, classes)
    if len(names) > 1 or not hasattr(classes[names[0]], "from_single_file"):
        raise UsageError(
            f"a GGUF file holds one model of diffusers, not {' and '.join(names)}. "
            "Name it in components, or load the files in a factory."
        )
    denoiser = classes[names[0]].from_single_file(
        dict(technique.parameters)["file"],
        quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=dtype),
        config=model,
        config_revision=revision,
        subfolder=names[0],
        **dtype_argument(dtype),
    )
    return {names[0]: denoiser}


def quantization_configs(
    technique: Technique, classes: dict[str, Any], dtype: torch.dtype | None
) -> dict[str, Any]:
    """The config for each chosen model, by name. `classes` has those of all the models."""
    if technique.name == GGUF:
        raise UsageError("a GGUF file needs a model with a model_index.json, or else a factory.")
    _require_library(technique)
    names = chosen_names(technique, classes)
    return {name: _config(technique, classes[name], dtype) for name in names}


def _require_library(technique: Technique) -> None:
    library = technique.name.partition("-")[0]
    package = "optimum-quanto" if library == "quanto" else library
    try:
        importlib.import_module(package.replace("-", "."))
    except ModuleNotFoundError:
        raise UsageError(f"{technique.name} needs {package}: pip install {package}") from None


def _config(technique: Technique, model_class: type, dtype: torch.dtype | None) -> Any:
    """Makes the quantization config, from whichever of diffusers and transformers has the model."""
    owner = importlib.import_module(model_class.__module__.partition(".")[0])
    class_name, selecting = QUANTIZATIONS[technique.name]
    parameters = selecting | dict(technique.parameters)
    for name in parameters.keys() & {_SKIPPED_LAYERS, "llm_int8_skip_modules"}:
        parameters[name] = [*parameters[name]]  # The libraries append to these lists.
    if technique.name.startswith("torchao"):
        skipped = parameters.pop(_SKIPPED_LAYERS, None)
        cls = getattr(importlib.import_module("torchao.quantization"), class_name)
        return owner.TorchAoConfig(make_config(cls, parameters), modules_to_not_convert=skipped)
    if parameters.get("load_in_4bit"):
        parameters.setdefault("bnb_4bit_compute_dtype", dtype)
    if owner.__name__ == "transformers" and "weights_dtype" in parameters:
        parameters["weights"] = parameters.pop("weights_dtype")
    return make_config(getattr(owner, class_name), parameters)
