"""A plain model keeps its key from one release to the next, or every fleet would build again."""

from importlib.metadata import version

import pytest

from support import models, quantized
from warmpipe.graph.fingerprint.fingerprint import Fingerprint
from warmpipe.integrations.conventions import CONVENTIONS

RECORDED_WITH = {"diffusers": "0.43.0", "peft": "0.22.0", "torchao": "0.18.0"}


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
        (lambda: quantized.branches("int8").layers[0], "677bfa134da9e219"),
    ],
)
def test_the_structure_has_its_released_digest(build, digest):
    installed = {name: version(name) for name in RECORDED_WITH}
    assert installed == RECORDED_WITH, "record what the released code gives for these versions"
    module = build()
    assert Fingerprint(module, module.forward, CONVENTIONS).key.structure[:16] == digest
