"""Tuning is paid once: the kernels that it chose are in the entry."""

import os

import pytest

import warmpipe
from support.gpu import build_and_start_again
from support.graphs import library_of

pytestmark = [pytest.mark.gpu, pytest.mark.compiles]


@pytest.mark.wide
def test_a_bfloat16_flux_transformer(tmp_path):
    options = {"mode": "max-autotune", "tolerance": 0.02}
    (entry,), served = build_and_start_again("flux_transformer", tmp_path, **options)
    assert (entry.mode, entry.dtype) == ("max-autotune", "bfloat16")
    (manifest,) = tmp_path.glob("saved/v1/entries/**/*.json")
    assert " multiprocessors" in manifest.read_text()
    assert (served["captures"], served["replayed_calls"]) == (1, 1)
    # The stand-in's timings favour Triton's matrix products. On a real device, cuBLAS may win.
    if "CUDA_STAND_IN" in os.environ:
        assert b"triton_tem_fused" in library_of(warmpipe.Cache(tmp_path / "saved"), entry)
