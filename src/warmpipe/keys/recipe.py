"""How a graph is compiled: the modes, Inductor's options, and their part of the key."""

from typing import Literal, Self, cast, get_args

from msgspec.structs import replace

from warmpipe.errors import UsageError
from warmpipe.keys.encoding import Strict

Mode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]

FINGERPRINT_VERSION = 2
"""A release uses only graphs with its own fingerprint version. Version 1 could be wrong."""

_COMPILER = {"compiler": "aotinductor", "weights": "inputs"}

# Inductor options that affect results. They are the same for every graph, so the key doesn't list
# them. To change one, put it in the key, as the options in `_TUNING` are.
_REQUIRED: dict[str, object] = {
    "aot_inductor.package": True,
    # Round where eager code rounds: a bfloat16 timestep must not be more exact than it was.
    "emulate_precision_casts": True,
    # These rewrite `x * 0` and hand-written attention in ways that hold only for ordinary values.
    "joint_graph_constant_folding": False,
    "pattern_matcher": False,
    "cpp.enable_unsafe_math_opt_flag": False,
    # Use as many threads as the caller has, with loops split finely enough for many.
    "cpp.dynamic_threads": True,
    "cpp.threads": 32,
    "cpp.min_chunk_size": 32,
}
_TUNING = ("max_autotune", "coordinate_descent_tuning")
# A CPU graph without this option is as right as one with it, but slower.
_ONEDNN = {"products": "onednn"}

SHORTCUTS: dict[str, object] = {
    # The wrapper only calls kernels. Optimizing it takes long and gains nothing.
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.enable_line_tables": False,
    "aot_inductor.precompile_headers": False,
    "aot_inductor.embed_kernel_binary": True,
    "cpp.vec_isa_ok": True,
    "size_asserts": False,  # Our own check of strides covers more.
}
"""Options that no result depends on. They are not in the key, and a torch may lack them."""

UNTIMED: dict[str, object] = {"triton.autotune_pointwise": False, "deterministic": True}
"""Options for the default mode: choose kernels by rule, since a busy GPU spoils timings."""


class RecipeKey(Strict, frozen=True):
    fingerprint: int
    options: dict[str, str]

    @property
    def mode(self) -> Mode:
        """The mode that builds this graph. CUDA graphs play no part: they are made at run time."""
        return "max-autotune" if self.options.keys() >= {*_TUNING} else "default"

    def tuned(self) -> Self:
        return replace(self, options=self.options | dict.fromkeys(_TUNING, "on"))

    def with_onednn(self) -> Self:
        return replace(self, options=self.options | _ONEDNN)

    def without_onednn(self) -> Self:
        options = {name: value for name, value in self.options.items() if name not in _ONEDNN}
        return replace(self, options=options)

    def inductor_options(self) -> dict[str, object]:
        """The options that results depend on. A torch that lacks one can't build the graph."""
        return _REQUIRED | {name: name in self.options for name in _TUNING}


def recipe_for(mode: Mode) -> RecipeKey:
    plain = RecipeKey(FINGERPRINT_VERSION, _COMPILER)
    return plain.tuned() if mode.startswith("max-autotune") else plain


def uses_cuda_graphs(mode: Mode) -> bool:
    return mode in ("reduce-overhead", "max-autotune")


def checked_mode(mode: object) -> Mode:
    """The mode that a user gave. `None` is the default, as it is for `torch.compile`."""
    if mode is not None and mode not in get_args(Mode):
        raise UsageError(f"mode is {mode!r}. Choose from {', '.join(get_args(Mode))}.")
    return cast(Mode, mode or "default")
