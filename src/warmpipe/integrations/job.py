"""A pipeline to load, and a call of it to get ready."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from warmpipe.keys.explain import shortened
from warmpipe.keys.recipe import Mode


@dataclass(frozen=True)
class Source:
    """What to load. Jobs with the same source share one loaded pipeline."""

    model: str | None = None
    factory: str | None = None
    revision: str | None = None
    variant: str | None = None
    dtype: str | None = None
    device: str | None = None


@dataclass(frozen=True)
class Job:
    """One call of a pipeline, in the terms that all pipelines share."""

    source: Source
    size: tuple[int, int] | None = None
    """Width and height."""
    batch: int = 1
    guidance: bool | None = None
    mode: Mode = "default"
    dynamic: bool = False
    regional: bool = False
    channels_last: bool = False
    call: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        source = self.source
        words = [source.model or source.factory, source.revision, source.dtype, source.device]
        words += [self.size and "{}x{}".format(*self.size), f"batch {self.batch}"]
        words += [None if self.guidance is None else f"guidance {'on' if self.guidance else 'off'}"]
        words += [None if self.mode == "default" else self.mode]
        words += [
            f"{shortened(name)}={shortened(repr(value), 400)}" for name, value in self.call.items()
        ]
        return ", ".join(word for word in words if word)
