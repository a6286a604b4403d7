"""The terms in which a plan names the libraries' features. This file imports no torch.

`recording/` writes them for a live pipeline, and `plan/` reads them.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

PLACEHOLDER_PROMPT = "a picture"
BATCH_PARAMETERS = ("num_images_per_prompt", "num_videos_per_prompt", "batch_size")
GUIDANCE_PARAMETERS = ("guidance_scale", "max_guidance_scale")

_BNB_CONFIG = "BitsAndBytesConfig"
QUANTIZATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "torchao-int8": ("Int8WeightOnlyConfig", {}),
    "torchao-float8": ("Float8WeightOnlyConfig", {}),
    "torchao-int8-activations": ("Int8DynamicActivationInt8WeightConfig", {}),
    "torchao-float8-activations": ("Float8DynamicActivationFloat8WeightConfig", {}),
    "bitsandbytes-int8": (_BNB_CONFIG, {"load_in_8bit": True}),
    "bitsandbytes-nf4": (_BNB_CONFIG, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
    "bitsandbytes-fp4": (_BNB_CONFIG, {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}),
    "quanto-int8": ("QuantoConfig", {"weights_dtype": "int8"}),
    "quanto-float8": ("QuantoConfig", {"weights_dtype": "float8"}),
    "quanto-int4": ("QuantoConfig", {"weights_dtype": "int4"}),
    "quanto-int2": ("QuantoConfig", {"weights_dtype": "int2"}),
}
"""Each scheme's config class, and the arguments that select it."""

STEP_CACHES = {
    "faster": "FasterCacheConfig",
    "first-block": "FirstBlockCacheConfig",
    "mag": "MagCacheConfig",
    "pyramid-attention": "PyramidAttentionBroadcastConfig",
    "sea": "SeaCacheConfig",
    "taylorseer": "TaylorSeerCacheConfig",
    "text-kv": "TextKVCacheConfig",
}

_PRECISIONS = "tf32|bf16|none"
SWITCHES = {
    "autocast": "bfloat16|float16",
    "default dtype": "float32|float64|bfloat16|float16",
    "deterministic": "on",
    "matmul precision": _PRECISIONS,
    "conv precision": _PRECISIONS,
    **{f"{kernel} attention": "off" for kernel in ("flash", "mem_efficient", "math", "cudnn")},
    **dict.fromkeys(("cudnn", "mkldnn"), "off"),
    "attention priority": "[A-Z_ ]+",
    "attention backend": "[a-z0-9_]+",
}
"""The switches that a plan can set, each with a pattern for its values."""


@dataclass(frozen=True)
class MadeUpArgument:
    """An argument of the call that is a tensor of which only the shape is known."""

    argument: str
    shape: tuple[int, ...]
    dtype: str | None = None
    """`None` stands for the pipeline's own."""

    def __str__(self) -> str:
        return " ".join(filter(None, [self.dtype, "x".join(map(str, self.shape))]))


class Split(NamedTuple):
    """How a model is spread over ranks: the degree of each kind of parallelism."""

    ulysses: int = 1
    ring: int = 1
    tensor: int = 1
    ranks: int = 1
    """The number of ranks, where a factory spreads the model itself."""

    @property
    def world_size(self) -> int:
        return math.prod(self)

    def __str__(self) -> str:
        return ",".join(f"{name}={degree}" for name, degree in self._asdict().items() if degree > 1)


def is_picture_argument(name: str) -> bool:
    return name.endswith(("image", "images", "video"))
