import gc

import pytest

from support import models
from support.twins import Twins


@pytest.fixture
def sd(shared_cache):
    """Stable Diffusion twins that have made one picture."""
    twins = Twins(models.stable_diffusion, models.picture, cache_dir=shared_cache)
    twins.agree()
    return twins


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()
