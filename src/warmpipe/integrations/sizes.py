"""Maps a pipeline's batch, pixels, frames and text length to a component's axes, and back."""

import contextlib
import contextvars
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from warmpipe.errors import UsageError
from warmpipe.integrations import modular
from warmpipe.integrations.components import Component, members
from warmpipe.keys import ranges
from warmpipe.keys.key import Key, size_variable
from warmpipe.keys.manifest import Sizes

_SAMPLES = ("sample", "hidden_states", "input_ids")
_TEXTS = ("encoder_hidden_states", "input_ids")
_PATCH = 2  # The side of the squares of latents that pipelines pack into one token.

_call = contextvars.ContextVar[tuple[Any, Any, Any] | None]("call of a pipeline", default=None)


def is_tiling(target: Any, kind: str) -> bool:
    """Whether a component, or a part of one, is in a VAE that cuts its input into tiles."""
    if target is None or not kind.startswith("vae."):
        return False
    return any(vars(member).get("use_tiling") for member in members(target).values())


def require_inputs(dynamic: ranges.Dynamic, components: Sequence[Component]) -> None:
    """Raises `UsageError` if a range names an axis of an argument that no component has."""
    arguments = {
        component.kind: inspect.signature(component.module.forward).parameters
        for component in components
    }
    for name in dynamic if isinstance(dynamic, Mapping) else ():
        if name not in ranges.NAMES and not any(
            re.split(r"[.\[]", name.removeprefix(f"{kind}."))[0] in parameters
            for kind, parameters in arguments.items()
        ):
            known = "; ".join(f"{kind} takes {', '.join(them)}" for kind, them in arguments.items())
            raise UsageError(f"dynamic names {name}, but there is no such argument: {known}.")


def needed(stated: Mapping[str, range], target: Any, key: Key, *, is_whole: bool) -> ranges.Needed:
    """Translates the user's ranges to one call's axes. Picture sides don't apply to parts."""
    kind, ranks = key.model.component, {n: len(t.shape) for n, t in key.call.tensors.items()}
    sample = _sample_of(key)
    found: dict[str, Sequence[int]] = {}
    if sample and ranks[sample] and "batch" in stated:
        batches: Sequence[int] = stated["batch"]
        if _is_guided(target, kind):
            batches = sorted({size * times for size in ranges.sample(batches) for times in (1, 2)})
        found[size_variable(sample, 0)] = batches
    if sample and is_whole and not is_tiling(target, kind):
        found |= _sides(stated, sample, ranks[sample], _reduction(target, kind))
        if "frames" in stated and ranks[sample] == 5:
            found |= _frames(stated["frames"], target, key, sample)
    text = next((name for name in _TEXTS if ranks.get(name, 0) >= 2), None)
    if text and "text" in stated:
        found[size_variable(text, 1)] = stated["text"]
    for name, values in stated.items():
        axis = ranges.AXIS.fullmatch(name.removeprefix(f"{kind}."))
        if axis and (rank := ranks.get(tensor := axis["tensor"])) is not None:
            if axis[0] in (size_variable(tensor, index) for index in range(rank)):
                found[axis[0]] = values
            elif axis[0] != name or is_whole:
                raise UsageError(f"dynamic names {name}, but {tensor} of {kind} has {rank} axes.")
    return found


@contextlib.contextmanager
def calling(pipe: Any, args: Any, kwargs: Any) -> Iterator[None]:
    """Lets `shown` see the arguments of a pipeline's call."""
    token = _call.set((pipe, args, kwargs))
    try:
        yield
    finally:
        _call.reset(token)


def shown(target: Any, key: Key, *, is_whole: bool) -> Sizes:
    """The sizes of the pipeline's call that has led to this key, as far as they are known."""
    if (call := _call.get()) is None or call[0] is not target or not hasattr(target, "components"):
        return {}
    try:
        bound = modular.signature_of(target).bind(*call[1], **call[2])
    except TypeError:
        return {}
    bound.apply_defaults()
    given, kind, sample = bound.arguments, key.model.component, _sample_of(key)
    found = {name: given.get(name) for name in ("width", "height")}
    found["frames"] = given.get("num_frames")
    shape: Any = key.call.tensors[sample].shape if sample and is_whole else []
    if len(shape) >= 4 and not (found["width"] or is_tiling(target, kind)):
        found["height"], found["width"] = (side * _reduction(target, kind) for side in shape[-2:])
    if shape:
        found["batch"] = (
            shape[0] // 2 if _is_guided(target, kind) and shape[0] % 2 == 0 else shape[0]
        )
    return {name: size for name, size in found.items() if type(size) is int}


def _sample_of(key: Key) -> str | None:
    """The name of the main input: the picture, or its latents."""
    tensors = key.call.tensors
    return max(tensors, key=lambda name: (name in _SAMPLES, len(tensors[name].shape)), default=None)


def _frames(stated: range, target: Any, key: Key, sample: str) -> dict[str, Sequence[int]]:
    kind, shape = key.model.component, key.call.tensors[sample].shape
    factor = _factor(target, "vae_scale_factor_temporal", "temporal_compression_ratio") or 1
    factor = 1 if kind == "vae.encoder" else factor
    lengths = sorted({(count - 1) // factor + 1 for count in stated})
    model = getattr(target, "__dict__", {}).get(kind, target)
    channels = getattr(getattr(model, "config", None), "in_channels", None)
    # Most models have the channels first, and some the frames.
    axis = 1 if shape[2] == channels != shape[1] else 2
    if kind.startswith("vae.") and (shape[axis] == 1 or shape[axis] not in lengths):
        return {}  # It takes a few frames at a time, whatever the video's length.
    return {size_variable(sample, axis): lengths}


def _sides(
    stated: Mapping[str, range], sample: str, rank: int, reduction: int
) -> dict[str, Sequence[int]]:
    def reduced(name: str, factor: int) -> list[int]:
        return sorted({max(1, side // factor) for side in stated[name]})

    axes = {"height": rank - 2, "width": rank - 1}
    given = [name for name in axes if name in stated]
    if rank >= 4:
        return {size_variable(sample, axes[name]): reduced(name, reduction) for name in given}
    if rank == 3 and given and sample == "hidden_states":
        rows, columns = (ranges.sample(reduced(given[i], reduction * _PATCH)) for i in (0, -1))
        return {size_variable(sample, 1): sorted({r * c for r in rows for c in columns})}
    return {}


def _reduction(target: Any, kind: str) -> int:
    """How many pixels of the picture correspond to one element along a side of the input."""
    if kind == "vae.encoder":
        return 1
    if factor := _factor(
        target, "vae_scale_factor_spatial", "vae_scale_factor", "spatial_compression_ratio"
    ):
        return factor
    levels = getattr(getattr(target, "config", None), "block_out_channels", None)
    return 1 << (len(levels) - 1) if levels and kind == "vae.decoder" else 1


def _factor(target: Any, *names: str) -> int | None:
    """The first of these attributes or properties that the target has."""
    own = (name for name in names if inspect.getattr_static(target, name, None) is not None)
    return next((value for name in own if isinstance(value := getattr(target, name), int)), None)


def _is_guided(target: Any, kind: str) -> bool:
    """Whether classifier-free guidance may double the batch that this component gets."""
    name = "do_classifier_free_guidance"
    is_property = isinstance(getattr(type(target), name, None), property)
    return is_property and not kind.startswith("vae.") and bool(getattr(target, name, False))
