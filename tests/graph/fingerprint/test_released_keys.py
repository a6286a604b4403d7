"""A plain model keeps its key from one release to the next, or every fleet would build again."""

import pytest

from support import scripts

RELEASED_WITH = ("diffusers==0.43.0", "peft==0.22.0", "torchao==0.18.0")
RELEASED_DIGESTS = {
    "unet": "da69106ea15d8711",
    "unconditional unet": "aac9454e20740467",
    "controlnet": "c2d4ba894dc4ba19",
    "flux": "5b6749dbed3c74c4",
    "unet with a LoRA": "040202f0f5aedc36",
    "decoder": "1fe58ca6b24b354b",
    "video decoder": "5bdc8effdb880dfd",
    "quantized layer": "677bfa134da9e219",
}
DESCRIBING = """
    from support import models, quantized
    from warmpipe.graph.fingerprint.fingerprint import Fingerprint
    from warmpipe.integrations.conventions import CONVENTIONS

    def digest(module):
        return Fingerprint(module, module.forward, CONVENTIONS).key.structure[:16]

    with_lora = models.stable_diffusion()
    with_lora.load_lora_weights(models.lora(0))
    modules = {
        "unet": models.unet(),
        "unconditional unet": models.unconditional_unet(),
        "controlnet": models.controlnet(),
        "flux": models.flux_transformer(),
        "unet with a LoRA": with_lora.unet,
        "decoder": models.vae().decoder,
        "video decoder": models.wan_vae().decoder,
        "quantized layer": quantized.branches("int8").layers[0],
    }
    report(digests={name: digest(module) for name, module in modules.items()})
"""


@pytest.mark.wide
def test_structures_have_their_released_digests(tmp_path):
    """It installs the versions that the keys were released with."""
    released = scripts.with_packages(tmp_path, *RELEASED_WITH)
    assert scripts.run(DESCRIBING, **released)["digests"] == RELEASED_DIGESTS
