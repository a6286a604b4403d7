"""Describes a job of a build plan: a pipeline to load, and one call to build graphs for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from warmpipe.integrations.notation import Need, Step
from warmpipe.integrations.plan_terms import MadeUpArgument, Split
from warmpipe.keys.explain import shortened
from warmpipe.keys.ranges import Dynamic
from warmpipe.keys.recipe import Mode

MADE_UP_DTYPES = ("float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool")

GGUF = "gguf"
STORAGE_DTYPES = ("float8_e4m3fn", "float8_e5m2")
OFFLOADS = ("model", "group", "disk")


@dataclass(frozen=True)
class Technique:
    """A kind of quantization, casting, offload or step cache, with its parameters."""

    name: str
    parameters: tuple[tuple[str, Any], ...] = ()
    components: tuple[str, ...] | None = None
    """The components that it applies to. `None` means the denoisers."""

    def __str__(self) -> str:
        given = [*self.parameters]
        if self.components:
            given.append(("components", self.components))
        listed = ", ".join(f"{name}={value!r}" for name, value in given)
        return shortened(f"{self.name}({listed})" if given else self.name, 200)


@dataclass(frozen=True)
class TensorArgument:
    """An argument of the call that is read from a safetensors file."""

    argument: str
    file: str
    names: str | tuple[str, ...]
    """The tensor's name in the file, or several names if the argument is a list."""


@dataclass(frozen=True)
class Source:
    """What to load. Jobs with the same source share one loaded pipeline."""

    model: str | None = None
    factory: str | None = None
    revision: str | None = None
    variant: str | None = None
    dtype: str | None = None
    device: str | None = None
    quantization: Technique | None = None
    layerwise_casting: Technique | None = None
    offload: Technique | None = None
    step_cache: Technique | None = None
    pipeline: str | None = None
    scheduler: str | None = None
    """The names of classes of diffusers, to use in place of those that the model names."""
    config: str | None = None
    """If the model is a single file, the Hub id or the folder that has its configs."""
    setup: tuple[Step, ...] = ()
    prepare: str | None = None
    """The user's `module:function` that changes the loaded pipeline."""
    switches: tuple[tuple[str, str], ...] = ()
    parallel: Split | None = None
    rank: int = 0
    """The rank of that split to act as. Users can't set it: a plan runs once for each rank."""

    @property
    def is_single_file(self) -> bool:
        return str(self.model).lower().endswith(".safetensors")


@dataclass(frozen=True)
class Job:
    """One call of a pipeline, in the terms that all pipelines share."""

    source: Source
    size: tuple[int, int] | None = None
    """Width and height."""
    batch: int = 1
    guidance: bool | None = None
    mode: Mode = "default"
    dynamic: Dynamic = False
    regional: bool = False
    channels_last: bool = False
    call: Mapping[str, Any] = field(default_factory=dict)
    components: tuple[str, ...] | None = None
    tensors: tuple[TensorArgument, ...] = ()
    shapes: tuple[MadeUpArgument, ...] = ()
    needs: tuple[Need, ...] = ()
    """What the recorded calls asked of the components."""
    versions: tuple[tuple[str, str], ...] = ()
    """The libraries under which they asked that."""

    def __str__(self) -> str:
        source = self.source
        words = [
            source.model or source.factory,
            source.revision,
            source.pipeline,
            source.scheduler,
            source.dtype,
            source.device,
            source.quantization and f"quantization {source.quantization}",
            source.layerwise_casting and f"casting {source.layerwise_casting}",
            source.offload and f"offload {source.offload}",
            source.step_cache and f"step cache {source.step_cache}",
            *(shortened(step.text, 60) for step in source.setup[:3]),
            source.prepare,
            *(f"{name} {value}" for name, value in source.switches),
            source.parallel and f"{source.parallel} as rank {source.rank}",
            self.components and shortened(f"components {' '.join(self.components)}"),
            self.size and "{}x{}".format(*self.size),
            f"batch {self.batch}",
            self.guidance is not None and f"guidance {'on' if self.guidance else 'off'}",
            self.mode != "default" and self.mode,
            *(f"{shortened(name)}={shortened(repr(arg), 400)}" for name, arg in self.call.items()),
            *(f"tensors {file}" for file in dict.fromkeys(each.file for each in self.tensors)),
            *(f"{shortened(each.argument)} {each}" for each in self.shapes),
        ]
        return ", ".join(word for word in words if word)
