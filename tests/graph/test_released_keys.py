"""A plain model keeps its key from one release to the next, or every fleet would build again."""

import sys
from importlib.metadata import version

import pytest

from support import models
from warmpipe.graph.state.fingerprint import Fingerprint

RECORDED_WITH = {"torch": "2.13.0", "diffusers": "0.43.0", "peft": "0.22.0"}
pytestmark = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11)
    or any(version(name).split("+")[0] != wanted for name, wanted in RECORDED_WITH.items()),
    reason=f"the digests are those of Python 3.11 with {RECORDED_WITH}",
)


def unet_with_lora():
    pipe = models.stable_diffusion()
    pipe.load_lora_weights(models.lora(0))
    return pipe.unet


@pytest.mark.parametrize(
    ("build", "digest"),
    [
        (models.unet, "da69106ea15d8711"),
        (models.unconditional_unet, "aac9454e20740467"),
        (models.controlnet, "c2d4ba894dc4ba19"),
        (models.flux_transformer, "5b6749dbed3c74c4"),
        (unet_with_lora, "040202f0f5aedc36"),
        (lambda: models.vae().decoder, "1fe58ca6b24b354b"),
        (lambda: models.wan_vae().decoder, "5bdc8effdb880dfd"),
    ],
)
def test_the_structure_has_its_released_digest(build, digest):
    module = build()
    assert Fingerprint(module, module.forward).key.structure[:16] == digest
