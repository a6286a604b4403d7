"""Pipelines that cast their VAE around its calls, which moves its weights each time."""

import pytest

from support.gpu import build_and_start_again

pytestmark = [pytest.mark.gpu, pytest.mark.compiles]


@pytest.mark.parametrize(
    ("case", "dtypes"),
    [
        ("sdxl", {"unet": "float16", "vae.decoder": "float32"}),
        pytest.param(
            "svd",
            {"unet": "float16", "vae.encoder": "float32", "vae.decoder": "float16"},
            marks=pytest.mark.wide,
        ),
    ],
)
def test_saved_and_loaded(case, dtypes, tmp_path):
    entries, served = build_and_start_again(case, tmp_path, mode="reduce-overhead", tolerance=0.01)
    assert {entry.component: entry.dtype for entry in entries} == dtypes
    assert all(entry.force_upcast for entry in entries if entry.component != "unet")
    assert served["replayed_calls"] >= 3
    assert served["uncaptured_calls"] == 0
