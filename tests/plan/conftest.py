import functools

import diffusers
import pytest

from support import models
from warmpipe.integrations.diffusers_versions import dtype_argument


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a small pipeline, by its name."""

    @functools.cache
    def folder(name):
        getattr(models, name)().save_pretrained(path := tmp_path_factory.mktemp(name))
        return path

    return folder


@pytest.fixture
def load(saved):
    def loaded(name="stable_diffusion", cls=diffusers.DiffusionPipeline, dtype=None, **more):
        index = cls.load_config(saved(name))
        absent = {part: None for part, entry in index.items() if entry == [None, None]}
        pipe = cls.from_pretrained(saved(name), **absent | more | dtype_argument(dtype))
        pipe.set_progress_bar_config(disable=True)
        return pipe

    return loaded
