"""All that warmpipe does differently under different versions of diffusers."""

import torch


def dtype_argument(dtype: torch.dtype | None) -> dict[str, torch.dtype | None]:
    """The argument that gives `from_pretrained` a dtype. Before 0.40 it ignores `dtype`."""
    import diffusers

    release = tuple(map(int, diffusers.__version__.split(".")[:2]))
    return {"dtype" if release >= (0, 40) else "torch_dtype": dtype}
