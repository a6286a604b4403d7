"""Loads a pipeline from its configs alone, with made-up weights that take little memory.

Each model gets the classes, dtypes and layouts that `from_pretrained` would give it, and so has the
same keys. Its weights are overlapping stretches of a few pools of random numbers.
"""

import contextlib
import math
import os
from collections.abc import Collection, Iterator
from typing import Any

import torch

from warmpipe.errors import UsageError
from warmpipe.plan.job import Source
from warmpipe.plan.loading.model_index import diffusers_class, model_classes

# The files of configs and tokenizers.
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_SPACING = 64  # Elements between the starts of two weights. It keeps each one aligned.
_CHUNK = 1 << 22

_Pool = tuple[float, float, torch.dtype]
"""The bounds of a uniform distribution, and a dtype."""


def require_possible(source: Source) -> None:
    """Raises `UsageError` for a set-up that needs the real weights."""
    if source.factory:
        raise _needs_weights(f"the factory {source.factory}")
    if source.quantization:
        raise _needs_weights(f"the quantization {source.quantization.name}")
    if source.offload and source.offload.name == "disk":
        raise _needs_weights("offload to disk")


def download_configs(model: str, revision: str | None) -> str:
    """Returns a folder with a Hub model's configs and tokenizers."""
    from huggingface_hub import snapshot_download

    return str(snapshot_download(model, revision=revision, allow_patterns=_SMALL_FILES))


def pipeline_class(name: str) -> Any:
    cls = diffusers_class(name, "pipeline", "from_pretrained")
    if cls._load_connected_pipes:
        raise _needs_weights(f"{name}, which loads further pipelines,")
    return cls


def made_up_models(
    folder: str, index: dict[str, Any], dtype: torch.dtype | None, device: str
) -> dict[str, torch.nn.Module]:
    """The pipeline's models by name. `index` is its `model_index.json`."""
    models = {}
    for name, cls in model_classes(index).items():
        path = os.path.join(folder, name)
        path = path if os.path.isdir(path) else folder
        models[name] = made_up_model(cls, name, path, dtype, device)
    return models


def made_up_model(cls: Any, name: str, folder: str, dtype: torch.dtype | None, device: str) -> Any:
    if not hasattr(cls, "load_config") and not hasattr(cls, "config_class"):
        raise _needs_weights(f"{name}, which is a {cls.__name__} and has no config,")
    make = _of_diffusers if hasattr(cls, "load_config") else _of_transformers
    with torch.random.fork_rng(devices=[]):
        return make(cls, name, folder, dtype, device)


def from_config(
    cls: Any, name: str, config: dict[str, Any], dtype: torch.dtype | None, device: str
) -> Any:
    """A model of diffusers with made-up weights."""
    if config.get("quantization_config"):
        raise _needs_weights(f"{name}, which is saved quantized,")
    with _without_memory(dtype):
        model = cls.from_config(config)
    _fill(model, dtype, model._keep_in_fp32_modules or (), device)
    return model.eval()


def _of_diffusers(cls: Any, name: str, path: str, dtype: torch.dtype | None, device: str) -> Any:
    model = from_config(cls, name, cls.load_config(path), dtype, device)
    model.register_to_config(_name_or_path=path)
    return model


def _of_transformers(cls: Any, name: str, path: str, dtype: torch.dtype | None, device: str) -> Any:
    """Only its own loader sets all of such a model's attributes, so the weights go through that."""
    config = cls.config_class.from_pretrained(path)
    if getattr(config, "quantization_config", None):
        raise _needs_weights(f"{name}, which is saved quantized,")
    with _without_memory(dtype):
        model = cls(cls.config_class.from_pretrained(path))
    # The loader would cast these to float32, and each would then take memory of its own.
    wide = model._keep_in_fp32_modules if dtype == torch.float16 else None
    _fill(model, dtype, wide or (), "cpu")
    weights = model.state_dict()
    model = cls.from_pretrained(None, config=config, state_dict=weights, dtype=dtype)
    model.config.name_or_path = path
    if device != "cpu":  # The loader leaves them on the CPU, and `to` would copy each in full.
        for weight in model.parameters():
            torch.utils.swap_tensors(weight, _emptied(weight))
        _fill(model, None, (), device)
    return model


@contextlib.contextmanager
def _without_memory(dtype: torch.dtype | None) -> Iterator[None]:
    """Puts new parameters on the meta device. Buffers stay real, as no checkpoint may have them."""

    def emptied(module: torch.nn.Module, name: str, weight: torch.nn.Parameter) -> Any:
        return weight if weight.is_meta else _emptied(weight)  # A tied one must stay one object.

    before = torch.get_default_dtype()
    with torch.nn.modules.module.register_module_parameter_registration_hook(emptied):
        torch.set_default_dtype(dtype or before)
        try:
            yield
        finally:
            torch.set_default_dtype(before)


def _emptied(weight: torch.nn.Parameter) -> torch.nn.Parameter:
    return torch.nn.Parameter(weight.detach().to("meta"), weight.requires_grad)


def _fill(
    model: torch.nn.Module, dtype: torch.dtype | None, in_float32: Collection[str], device: str
) -> None:
    """Does what loading a checkpoint does: gives the parameters values, and casts what is saved."""
    in_float32 = {in_float32} if isinstance(in_float32, str) else {*in_float32}
    wanted: dict[int, tuple[_Pool, int, torch.Tensor]] = {}
    lengths: dict[_Pool, int] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        own = tensor.dtype
        if dtype and tensor.is_floating_point():
            own = dtype if in_float32.isdisjoint(name.split(".")) else torch.float32
        if not tensor.is_meta:
            tensor.data = tensor.data.to(own)
        elif id(tensor) not in wanted:
            pool, start = (*_bounds(name, tensor), own), len(wanted) * _SPACING
            wanted[id(tensor)] = pool, start, tensor
            lengths[pool] = max(lengths.get(pool, 0), start + tensor.numel())
    generator = torch.Generator().manual_seed(0)
    pools = {pool: _drawn(pool, length, generator, device) for pool, length in lengths.items()}
    for pool, start, tensor in wanted.values():
        # A storage of its own, so that the trace sees no offset and no aliasing.
        first, last = (at * pool[2].itemsize for at in (start, start + tensor.numel()))
        values = pools[pool].new_empty(0).set_(pools[pool].untyped_storage()[first:last])
        made = torch.nn.Parameter(values.view(tensor.shape), tensor.requires_grad)
        torch.utils.swap_tensors(tensor, made)


def _bounds(name: str, weight: torch.Tensor) -> tuple[float, float]:
    """A matrix keeps the magnitude of what it multiplies, and a norm's gain is near 1."""
    if sum(length > 1 for length in weight.shape) > 1:
        bound = 2 ** round(math.log2(len(weight) / weight.numel()) / 2)  # So that pools are few.
        return -bound, bound
    return (0.5, 1.5) if name.endswith(("weight", "gamma")) else (-0.1, 0.1)


def _drawn(pool: _Pool, length: int, generator: torch.Generator, device: str) -> torch.Tensor:
    low, high, dtype = pool
    values = torch.empty(length, dtype=dtype, device=device)
    for chunk in values.split(_CHUNK):
        chunk.copy_(torch.empty(len(chunk)).uniform_(low, high, generator=generator))
    return values


def _needs_weights(what: str) -> UsageError:
    return UsageError(f"{what} needs the real weights. Leave out --no-weights for it.")
