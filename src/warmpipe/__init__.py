"""A cache of compiled graphs for diffusers pipelines.

The names here are the public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from warmpipe.errors import (
    ArtifactMismatch,
    CacheMiss,
    CompileError,
    CorruptArtifact,
    Difference,
    RemoteError,
    StoreError,
    UntrustedArtifact,
    UsageError,
    WarmpipeError,
)

if TYPE_CHECKING:
    from warmpipe.cache import Cache
    from warmpipe.keys.entry import Entry
    from warmpipe.serving.attachment import Attachment, attach
    from warmpipe.serving.calls.report import ComponentReport
    from warmpipe.serving.saved import load_pipe, save_pipe
    from warmpipe.serving.single_graph import Graph

__all__ = [
    "ArtifactMismatch",
    "Attachment",
    "Cache",
    "CacheMiss",
    "CompileError",
    "ComponentReport",
    "CorruptArtifact",
    "Difference",
    "Entry",
    "Graph",
    "RemoteError",
    "StoreError",
    "UntrustedArtifact",
    "UsageError",
    "WarmpipeError",
    "attach",
    "load_pipe",
    "save_pipe",
]

# Loaded when first used, so that the command and `Cache` start without torch.
_HOMES = {
    "Cache": "cache",
    "Entry": "keys.entry",
    "Attachment": "serving.attachment",
    "attach": "serving.attachment",
    "ComponentReport": "serving.calls.report",
    "Graph": "serving.single_graph",
    "load_pipe": "serving.saved",
    "save_pipe": "serving.saved",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
