"""Loads a pipeline from one `.safetensors` checkpoint, as `from_single_file` does."""

import os
from typing import Any

import torch

from warmpipe.errors import UsageError
from warmpipe.integrations.components import members
from warmpipe.plan.job import Technique
from warmpipe.plan.loading.model_index import model_classes
from warmpipe.plan.loading.setups import chosen_names

# How the names of a VAE's weights start in a checkpoint that has more than the denoiser.
_OF_A_VAE = ("first_stage_model.", "vae.")


def _contents(file: str) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors without their values. Only its header is read."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "pt") as opened:
            shapes = {name: opened.get_slice(name).get_shape() for name in opened.keys()}  # noqa: SIM118
    except FileNotFoundError:
        raise UsageError(f"there is no file {file}.") from None
    except SafetensorError as error:
        raise UsageError(f"{file} is damaged or incomplete ({error}). Download it again.") from None
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}


def usual_config(file: str) -> str:
    """The Hub model whose configs diffusers takes for such a checkpoint."""
    from diffusers.loaders.single_file_utils import fetch_diffusers_config

    contents = _contents(file)
    config = fetch_diffusers_config(contents)["pretrained_model_name_or_path"]
    # diffusers takes whatever it does not know for Stable Diffusion 1.
    if config == fetch_diffusers_config({})["pretrained_model_name_or_path"] and not any(
        name.startswith("model.diffusion_model.input_blocks.") for name in contents
    ):
        raise UsageError(
            f"diffusers can't tell which model {file} is. Give the Hub id or folder of a pipeline "
            "with the same architecture as --config. A LoRA needs a factory."
        )
    return str(config)


def has_whole_pipeline(file: str) -> bool:
    return any(name.startswith(_OF_A_VAE) for name in _contents(file))


def load_denoiser(file: str, config: str, index: dict[str, Any], **options: Any) -> dict[str, Any]:
    """Loads a file that has only the denoiser. Returns it under its name in the pipeline."""
    classes = model_classes(index)
    name = chosen_names(Technique("a single file"), classes)[0]
    configs = options.pop("quantization_config", None)
    options |= {"quantization_config": configs[name]} if name in (configs or ()) else {}
    denoiser = classes[name].from_single_file(file, config=config, subfolder=name, **options)
    if lacking := [path for path, weight in denoiser.named_parameters() if weight.is_meta]:
        raise UsageError(f"{file} lacks {lacking[0]}, which the {name} of {config} has.")
    return {name: denoiser}


def name_after(pipe: Any, file: str) -> None:
    """Has the pipeline's entries listed under the checkpoint's name."""
    for model in members(pipe).values():
        if register := getattr(model, "register_to_config", None):
            register(_name_or_path=os.path.abspath(file))
