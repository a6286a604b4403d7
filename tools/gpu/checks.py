"""What the steps assert of an attachment, and how they read the device."""

import logging
import os

import torch

import warmpipe

IS_TINY = "CUDA_STAND_IN" in os.environ
"""The stand-in is too slow for models of a real size."""

TOLERANCES = {torch.float16: 0.02, torch.bfloat16: 0.1}


def show_progress() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("warmpipe").setLevel(logging.INFO)


def require_whole(cached: warmpipe.Attachment, *, compiles: int, replayed: bool) -> None:
    """Asserts that every call ran one whole graph, and if `replayed`, from one capture."""
    stats = cached.stats
    assert {each.state for each in cached.report()} == {"whole"}, cached.report()
    assert (stats.compiles, stats.eager_calls) == (compiles, 0), stats
    if replayed:
        assert (stats.captures, stats.uncaptured_calls) == (1, 0), stats
        assert stats.replayed_calls == stats.compiled_calls - 1 > 0, stats
