"""Works out a model's name and revision, without the network."""

import hashlib
import os
import re
from typing import Any, NamedTuple

import torch

from warmpipe.keys.explain import printable
from warmpipe.keys.key import ModelKey

_SNAPSHOT = re.compile(r"(?:^|/)models--([^/]+)/snapshots/([0-9a-f]{40})(?:/|$)")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SAMPLED_TENSORS = 32
_SAMPLED_ELEMENTS = 64


class Origin(NamedTuple):
    """The name and revision of the model that a module came from."""

    name: str
    revision: str

    def model_key(self, kind: str, model: torch.nn.Module) -> ModelKey:
        force_upcast = _config_value(model, "force_upcast")
        return ModelKey(self.revision, kind, None if force_upcast is None else bool(force_upcast))


def origin_of(model: torch.nn.Module, revision: str | None, target: object = None) -> Origin:
    source = str(_config_value(model, "_name_or_path") or "")
    if snapshot := _SNAPSHOT.search(source):
        return Origin(snapshot[1].replace("--", "/"), revision or snapshot[2])
    name = source if is_hub_id(source) else _folder_name(source)
    kind = type(model if target is None else target).__name__
    return Origin(name or kind, revision or _sample_digest(model))


def snapshot_commit(model: object) -> str | None:
    """The commit of the Hub snapshot that a model or a pipeline was read from."""
    snapshot = _SNAPSHOT.search(str(_config_value(model, "_name_or_path") or ""))
    return snapshot[2] if snapshot else None


def hub_id_in(path: str) -> str | None:
    """The id of the model, if the path is inside a snapshot of the Hub's cache."""
    snapshot = _SNAPSHOT.search(path)
    return snapshot[1].replace("--", "/") if snapshot else None


def is_hub_id(source: str) -> bool:
    """Whether the Hub's cache has this model, and no folder has its name.

    Its form proves nothing: `clients/sd` may be a folder that was removed, or left by `chdir`.
    """
    if not _HUB_ID.fullmatch(source) or os.path.exists(source):
        return False
    from huggingface_hub import constants

    folder = f"models--{source.replace('/', '--')}"
    return os.path.isdir(os.path.join(constants.HF_HUB_CACHE, folder))


def _folder_name(source: str) -> str:
    """The name of the model's folder or file. Not its path, since entries get published."""
    if not os.path.exists(source):
        return os.path.basename(source) if _HUB_ID.fullmatch(source) else ""
    parent, name = os.path.split(os.path.abspath(source))
    indexes = (os.path.join(parent, f"{kind}model_index.json") for kind in ("", "modular_"))
    is_component = os.path.isdir(source) and any(map(os.path.isfile, indexes))
    return printable(os.path.basename(parent) if is_component else name)


def _config_value(model: object, name: str) -> Any:
    return getattr(getattr(model, "config", None), name, None)


def _sample_digest(model: torch.nn.Module) -> str:
    """A digest of a few weights, which tells checkpoints apart. No result depends on it."""
    weights = [w for w in model.parameters() if type(w) is torch.nn.Parameter and not w.is_meta]
    digest = hashlib.sha256()
    for weight in weights[:: max(1, len(weights) // _SAMPLED_TENSORS)]:
        if weight.layout == torch.strided and weight.numel():
            row = weight.detach()[0] if weight.dim() > 1 else weight.detach()
            digest.update(repr(row.flatten()[:_SAMPLED_ELEMENTS].tolist()).encode())
    return f"weights-{digest.hexdigest()[:16]}"
