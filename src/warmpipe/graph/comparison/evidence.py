"""Saves the tensors of a disagreement to a file, for debugging."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from warmpipe.system import settings

MAX_BYTES = 64 << 20
MAX_FILES = 8

_PREFIX, _SUFFIX = "warmpipe-disagreement-", ".safetensors"


def keep(tensors: Mapping[str, torch.Tensor]) -> Path | None:
    """Writes a file that only this user can read. Returns its path, or `None` if writing fails.

    To fit `MAX_BYTES`, the largest tensors are flattened and cut. The metadata has their shapes.
    """
    from safetensors.torch import save

    kept, room = {}, MAX_BYTES - (1 << 20)  # The header takes the rest.
    ordered = sorted(tensors, key=lambda name: tensors[name].nbytes)
    for done, name in enumerate(ordered):
        tensor = tensors[name].detach()
        tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        most = room // (len(ordered) - done) // tensor.element_size()
        tensor = tensor if tensor.numel() <= most else tensor.flatten()[:most]
        kept[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        room -= tensor.nbytes
    layouts = {name: f"{list(t.shape)} strides {list(t.stride())}" for name, t in tensors.items()}
    try:
        folder = settings.temp_dir()
        _forget_old(folder)
        descriptor, path = tempfile.mkstemp(_SUFFIX, _PREFIX, folder)
        with open(descriptor, "wb") as file:
            file.write(save(kept, layouts))
    except OSError:
        return None
    return Path(path)


def _forget_old(folder: Path) -> None:
    with contextlib.suppress(OSError):
        files = [(path.lstat(), path) for path in folder.glob(f"{_PREFIX}*{_SUFFIX}")]
        own = [(found.st_mtime_ns, path) for found, path in files if found.st_uid == os.getuid()]
        for _, path in sorted(own, reverse=True)[MAX_FILES - 1 :]:
            path.unlink()
