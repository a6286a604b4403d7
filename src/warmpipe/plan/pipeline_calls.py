"""Turns a job into the arguments of its pipeline's call."""

import inspect
import re
from typing import Any

import torch
from safetensors import safe_open

from warmpipe.errors import UsageError
from warmpipe.integrations import modular
from warmpipe.integrations.components import denoiser_of
from warmpipe.integrations.plan_terms import (
    BATCH_PARAMETERS,
    GUIDANCE_PARAMETERS,
    PLACEHOLDER_PROMPT,
    MadeUpArgument,
    is_picture_argument,
)
from warmpipe.keys.explain import quoted, suggestion
from warmpipe.plan.job import Job, TensorArgument

SCHEDULES = ("sigmas", "timesteps")

_BLANK = re.compile(r"blank(?:\s+([1-9]\d{0,3})\s*[x*\N{MULTIPLICATION SIGN}]\s*([1-9]\d{0,3}))?")
_PICTURES = ("image", "mask_image", "control_image")
_STARTS_FROM_PICTURE = re.compile(
    "Img2Img|Inpaint|Control|Image(To|Variation)|Pix2Pix|Upscale|Fill"
)
_USUAL_GUIDANCE = 7.5


def call_arguments(pipe: Any, job: Job) -> dict[str, Any]:
    parameters = modular.signature_of(pipe).parameters
    pipeline = type(pipe).__name__
    tensors: list[TensorArgument | MadeUpArgument] = [*job.tensors, *job.shapes]
    for name in {*job.call, *(each.argument for each in tensors)} - parameters.keys():
        hint = suggestion(name, parameters) or f"It takes {', '.join(parameters)}."
        raise UsageError(f"{pipeline} has no call argument {quoted(name)}. {hint}")

    arguments: dict[str, Any] = {"prompt": PLACEHOLDER_PROMPT} if "prompt" in parameters else {}
    for name in _PICTURES:
        required = name in parameters and parameters[name].default is inspect.Parameter.empty
        if required or (name in parameters and _STARTS_FROM_PICTURE.search(pipeline)):
            arguments[name] = "blank"
    if job.size and "height" in parameters:
        arguments["width"], arguments["height"] = job.size
    elif job.size and "image" not in arguments and job.size != _usual_size(pipe):
        width, height = _usual_size(pipe)
        raise UsageError(f"{pipeline} makes only {width}x{height} pictures. Leave out the size.")
    if batch := next((name for name in BATCH_PARAMETERS if name in parameters), None):
        arguments[batch] = job.batch
    elif job.batch != 1:
        raise UsageError(f"{pipeline} has no argument for a batch. Leave it out.")
    guidance = next((name for name in GUIDANCE_PARAMETERS if name in parameters), None)
    if guider := vars(pipe).get("guider"):
        _turn(guider, job.guidance)
    elif guidance and job.guidance is not None:
        arguments[guidance] = _USUAL_GUIDANCE if job.guidance else 1.0
    elif job.guidance:
        raise UsageError(f"{pipeline} has no guidance. Leave it out.")

    for name, value in job.call.items():
        if isinstance(value, str) and type(default := parameters[name].default) in (int, float):
            raise UsageError(f"{name} is the text {quoted(value)}. Write it like {default}.")
    arguments |= job.call
    for name, value in arguments.items():
        if is_picture_argument(name):
            is_control = name == "control_image" or "control_image" not in parameters
            for_each_net = is_control and name in _PICTURES
            arguments[name] = _with_pictures(value, pipe, job, for_each_net=for_each_net)
    for each in tensors:
        arguments[each.argument] = _tensors(pipe, job, each)
        text = re.sub("_embed(ding)?s$", "", each.argument)
        if text.endswith("prompt") and text in parameters and text not in job.call:
            arguments[text] = None  # Pipelines refuse a prompt together with its embeddings.
    return arguments


def made_up_tensor(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, *, is_mask: bool = False
) -> torch.Tensor:
    """Random numbers from 0 to 1. Masks and integers are all ones."""
    values = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    is_ones = is_mask or not dtype.is_floating_point
    return (torch.ones_like(values) if is_ones else values).to(device, dtype)


def _turn(guider: Any, is_on: bool | None) -> None:
    """Turns a modular pipeline's guidance on or off. `None` stands for what its config says."""
    if is_on is None:
        is_on = guider.config.get("enabled", True)
    if is_on:
        guider.enable()
    else:
        guider.disable()


def _tensors(pipe: Any, job: Job, given: TensorArgument | MadeUpArgument) -> Any:
    """Loads or makes an argument onto the pipeline's device and in its dtype."""
    dtype = getattr(torch, job.source.dtype) if job.source.dtype else None
    dtype = dtype or getattr(denoiser_of(pipe), "dtype", None) or pipe.dtype
    device = getattr(pipe, "_execution_device", pipe.device)
    if isinstance(given, MadeUpArgument):
        dtype = getattr(torch, given.dtype) if given.dtype else dtype
        return made_up_tensor(given.shape, dtype, device, is_mask="mask" in given.argument)
    with safe_open(given.file, "pt") as file:

        def read(name: str) -> torch.Tensor:
            tensor: torch.Tensor = file.get_tensor(name)
            is_cast = tensor.is_floating_point() and given.argument not in SCHEDULES
            return tensor.to(device, dtype if is_cast else None)

        return read(given.names) if isinstance(given.names, str) else [*map(read, given.names)]


def _with_pictures(value: Any, pipe: Any, job: Job, *, for_each_net: bool) -> Any:
    """Puts a white picture in the place of each `"blank"`."""
    from PIL import Image

    if isinstance(value, list):
        return [_with_pictures(item, pipe, job, for_each_net=False) for item in value]
    if not (isinstance(value, str) and value.strip().lower().startswith("blank")):
        return value
    if not (blank := _BLANK.fullmatch(value.strip().lower())):
        raise UsageError(f'a picture is {quoted(value)}. Write "blank", or "blank 640x480".')
    size = (int(blank[1]), int(blank[2])) if blank[1] else job.size or _usual_size(pipe)
    picture = Image.new("RGB", size, "white")
    nets = getattr(getattr(pipe, "controlnet", None), "nets", None)
    return [picture] * len(nets) if nets and for_each_net else picture


def _usual_size(pipe: Any) -> tuple[int, int]:
    config = getattr(denoiser_of(pipe), "config", None)
    latents = getattr(pipe, "default_sample_size", None) or getattr(config, "sample_size", None)
    if latents is None:
        raise UsageError(f"{type(pipe).__name__} has no usual size. Give one.")
    height, width = (latents, latents) if isinstance(latents, int) else latents[-2:]
    scale = getattr(pipe, "vae_scale_factor", 1)
    return width * scale, height * scale
