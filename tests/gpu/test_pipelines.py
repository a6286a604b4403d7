"""Half-precision pipelines agree with eager code, and then start with no compiler."""

import pytest

from support.gpu import build_and_start_again

pytestmark = [pytest.mark.gpu, pytest.mark.compiles, pytest.mark.wide]


def test_channels_last_stable_diffusion(tmp_path):
    entries, _ = build_and_start_again("channels_last_sd", tmp_path, mode="default", tolerance=0.01)
    assert [(entry.device, entry.dtype) for entry in entries] == [("cuda", "float16")] * 2


def test_circular_padding_under_cuda_graphs(tmp_path):
    _, served = build_and_start_again(
        "circular_sd", tmp_path, mode="reduce-overhead", tolerance=0.01
    )
    assert (served["captures"], served["replayed_calls"], served["uncaptured_calls"]) == (2, 4, 0)


def test_controlnet_under_model_offload(tmp_path):
    options = {"mode": "reduce-overhead", "tolerance": 0.01}
    entries, served = build_and_start_again("offloaded_controlnet", tmp_path, **options)
    assert {entry.device for entry in entries} == {"cuda"}
    assert served["uncaptured_calls"] == served["compiled_calls"] == 2 * (2 + 2 + 1)
    assert "unet runs compiled, without a CUDA graph: its weights are offloaded" in served["log"]
