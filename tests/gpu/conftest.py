import os

import pytest
import torch

from warmpipe.system.toolchain import cuda_header_folders

if "CUDA_STAND_IN" in os.environ:  # Each worker gets devices of its own, which it may fill.
    os.environ["CUDA_STAND_IN_LEDGER"] += f"-{os.getpid()}"


@pytest.fixture(scope="module", autouse=True)
def no_toolkit_and_no_gradients():
    """Builds must do with the headers that came with torch, also where a toolkit is installed."""
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        if cuda_header_folders():
            patch.setenv("CUDA_HOME", "/nonexistent")
        yield
