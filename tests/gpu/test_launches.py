"""A step of a full-size model asks no more of the device than `torch.compile`'s does."""

import json
import os
import subprocess
import sys

import pytest

from support import scripts

pytestmark = [pytest.mark.gpu, pytest.mark.compiles, pytest.mark.wide]

BENCHMARK = scripts.TESTS.parent / "tools/benchmarks/launches.py"


def counts_of(way, folder):
    folder.mkdir()
    settings = {"CUDA_STAND_IN_COUNTS": folder, "TORCHINDUCTOR_CACHE_DIR": folder / "inductor"}
    command = [sys.executable, BENCHMARK, "flux", "--way", way]
    output = subprocess.check_output(command, env=scripts.environment(**settings))
    return json.loads(output.splitlines()[-1])


def test_flux(tmp_path):
    if "CUDA_STAND_IN" not in os.environ:
        pytest.skip("only the stand-in counts")
    ours, theirs = (counts_of(way, tmp_path / way) for way in ("warmpipe", "torch.compile"))
    assert (ours["waits"], ours["python"], ours["captured"]) == (0, [], True)
    for figure in ("launches", "bytes"):
        assert 0 < sum(ours[figure].values()) <= 1.02 * sum(theirs[figure].values())
