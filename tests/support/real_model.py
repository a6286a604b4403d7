"""The one published model that the tests use. Run as a script, this fetches it."""

import os
import subprocess
import sys
import time

NAME = "google/ddpm-cifar10-32"
FILES = [
    "model_index.json",
    "config.json",
    "scheduler_config.json",
    "diffusion_pytorch_model.safetensors",
]

_DOWNLOAD = f"""
import os, huggingface_hub
folder = huggingface_hub.snapshot_download({NAME!r}, allow_patterns={FILES})
assert set(os.listdir(folder)) >= set({FILES})
"""


def fetch():
    """Makes the model load offline, so that one bad answer of the Hub fails no test."""
    for offline, pause in [(1, 0), (0, 0), (0, 5), (0, 30)]:
        time.sleep(pause)
        environment = os.environ | {"HF_HUB_OFFLINE": str(offline)}
        command = [sys.executable, "-c", _DOWNLOAD]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode == 0:
            return NAME
    raise RuntimeError(f"{NAME} could not be downloaded: {done.stderr}")


if __name__ == "__main__":
    fetch()
