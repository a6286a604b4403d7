"""What the oldest libraries that are tested do differently. docs/settings.md tells users."""

import diffusers
import torch

IS_OLDEST_TORCH = torch.__version__ < "2.9"
IS_OLDEST_DIFFUSERS = diffusers.__version__.startswith("0.35.")


def stray_output(capfd):
    """What was written to standard error. torch 2.8 itself logs each error of an operator."""
    text = capfd.readouterr().err
    return "" if IS_OLDEST_TORCH and "Exception in aoti_torch" in text else text
