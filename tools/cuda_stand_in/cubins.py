"""Tells cubins apart by their contents."""

import ctypes
import hashlib
import os
import struct
from pathlib import Path

_ELF_HEADER = struct.Struct("<32xQQ6xHHHH")


def ir_file(cubin: bytes) -> Path:
    digest = hashlib.sha256(cubin[: _size(cubin)]).hexdigest()
    return Path(os.environ["CUDA_STAND_IN"], "kernels", f"{digest}.ttir")


def at(address: int) -> bytes:
    return ctypes.string_at(address, _size(ctypes.string_at(address, _ELF_HEADER.size)))


def _size(cubin: bytes) -> int:
    """It ends with one of its two tables."""
    segments, sections, *sizes = _ELF_HEADER.unpack_from(cubin)
    return max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
