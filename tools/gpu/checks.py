"""What the steps share: their assertions, and the limit on memory."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator

import torch

import warmpipe
from support.gpu_memory import MARGIN, limited_to, peak_of, taken

IS_TINY = "CUDA_STAND_IN" in os.environ
"""The stand-in is too slow for models of a real size."""

TOLERANCES = {torch.float16: 0.02, torch.bfloat16: 0.1}
_WEIGHTS_OF_SDXL = 5 << 30  # A tiny model's margin would not hold the compiler's CUDA context.


def show_progress() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("warmpipe").setLevel(logging.INFO)


@contextlib.contextmanager
def nearly_full(run: Callable[[], torch.Tensor]) -> Iterator[tuple[int, torch.Tensor]]:
    """Leaves the memory that `run` takes, and the margin. Yields that peak, and the result."""
    with taken(_WEIGHTS_OF_SDXL if IS_TINY else 0):
        peak, result = peak_of(run)
        with limited_to(peak * MARGIN):
            yield peak, result


def require_whole(cached: warmpipe.Attachment, *, compiles: int, replayed: bool) -> None:
    """Asserts that every call ran one whole graph, and if `replayed`, from one capture."""
    stats = cached.stats
    assert {each.state for each in cached.report()} == {"whole"}, cached.report()
    assert (stats.compiles, stats.eager_calls) == (compiles, 0), stats
    if replayed:
        assert (stats.captures, stats.uncaptured_calls) == (1, 0), stats
        assert stats.replayed_calls == stats.compiled_calls - 1 > 0, stats
