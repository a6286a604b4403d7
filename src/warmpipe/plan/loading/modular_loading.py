"""Loads a modular pipeline and its components, from a folder or the Hub."""

import os
from typing import Any

import torch

from warmpipe.errors import UsageError
from warmpipe.integrations.diffusers_versions import dtype_argument
from warmpipe.plan.job import Source
from warmpipe.plan.loading import weightless
from warmpipe.plan.loading.quantized_loading import quantization_configs

INDEX = "modular_model_index.json"

_NEEDED = ("unet", "transformer", "vae", "scheduler")


def load(
    cls: Any,
    model: str,
    revision: str | None,
    source: Source,
    dtype: torch.dtype | None,
    made_up_on: str | None,
) -> Any:
    """Loads the pipeline. With `made_up_on`, it reads only configs, and makes weights there."""
    pipe = cls.from_pretrained(model, revision=revision)
    specs = {name: pipe.get_component_spec(name) for name in pipe.null_component_names}
    specs = {name: spec for name, spec in specs.items() if spec.pretrained_model_name_or_path}
    classes = {name: spec.type_hint for name, spec in specs.items() if _is_model(spec.type_hint)}
    options: dict[str, Any] = dtype_argument(dtype) if dtype else {}
    if source.variant:
        options["variant"] = dict.fromkeys(classes, source.variant)
    if source.quantization:
        options["quantization_config"] = quantization_configs(source.quantization, classes, dtype)
    for name in classes if made_up_on else ():
        folder = _configs_of(specs.pop(name), model)
        made = weightless.made_up_model(classes[name], name, folder, dtype, str(made_up_on))
        pipe.update_components(**{name: made})
    pipe.load_components([*specs], **options)
    for name in specs.keys() & pipe.null_component_names:
        if name.startswith(_NEEDED):  # diffusers has only warned. This raises the cause.
            specs[name].load()
            raise UsageError(f"{name} does not load with these options. Its warning says why.")
    return pipe


def _is_model(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, torch.nn.Module)


def _configs_of(spec: Any, model: str) -> str:
    """The folder with a model's config: in the pipeline's own folder, or where its index says."""
    subfolder = spec.subfolder or ""
    for root in model, str(spec.pretrained_model_name_or_path):
        if os.path.isfile(os.path.join(root, subfolder, "config.json")):
            return os.path.join(root, subfolder)
    return os.path.join(weightless.download_configs(root, spec.revision), subfolder)
