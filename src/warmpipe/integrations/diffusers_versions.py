"""All that warmpipe does differently under different versions of diffusers."""

import torch


def dtype_argument(dtype: torch.dtype | None) -> dict[str, torch.dtype | None]:
    """What has `from_pretrained` load in a dtype. Before 0.40 it ignores `dtype`."""
    return {"dtype" if _release() >= (0, 40) else "torch_dtype": dtype}


def _release() -> tuple[int, ...]:
    import diffusers

    return tuple(map(int, diffusers.__version__.split(".")[:2]))
