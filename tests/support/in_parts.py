"""A small Flux pipeline that is set up so that it is served in parts."""

import functools

import torch

from support import models
from support.layers import share_in_graphs
from support.twins import Twins

STEPS = 8
run_flux = functools.partial(models.picture, num_inference_steps=STEPS, **models.embedded_prompt())


def flux():
    return models.flux(double=2, single=3)


def offload(pipe, **options):
    options = {"offload_type": "block_level", "num_blocks_per_group": 2} | options
    pipe.transformer.enable_group_offload(torch.device("cpu"), **options)


def flux_twins(set_up, cache, **options):
    def make():
        set_up(pipe := flux())
        return pipe

    return Twins(make, run_flux, cache_dir=cache, components=["transformer"], **options)


def assert_mostly_compiled(twins, run, least=0.5):
    assert share_in_graphs(lambda: run(twins.target), lambda: run(twins.plain)) > least
