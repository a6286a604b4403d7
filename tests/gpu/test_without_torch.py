"""`cachectl check --lock` asks the driver what torch would say of each GPU."""

import pytest

from warmpipe.graph.device import without_torch
from warmpipe.graph.device.machine import local_machines

pytestmark = pytest.mark.gpu


def test_the_gpus_are_known_without_torch():
    gpus = local_machines()[1:]
    assert gpus
    assert without_torch.machines("cuda") == gpus
