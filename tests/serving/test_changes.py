"""Whatever is done to an attached pipeline, it gives what a plain one would."""

import accelerate
import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0

from support import models
from support.twins import Twins, distance
from support.versions import IS_OLDEST_DIFFUSERS

pytestmark = pytest.mark.compiles


def test_weights_change_and_nothing_is_compiled(sd):
    sd.do(lambda pipe: pipe.unet.conv_out.bias.data.add_(0.5))
    sd.same_graph()
    sd.do(lambda pipe: pipe.unet.load_state_dict(models.unet(1).state_dict()))
    sd.same_graph()
    sd.do(lambda pipe: pipe.unet.load_state_dict(models.unet(2).state_dict(), assign=True))
    sd.same_graph()
    sd.do(lambda pipe: pipe.unet.to(torch.float8_e5m2).to(torch.float32))
    sd.same_graph()


def test_a_change_in_the_middle_of_a_run(sd):
    def edit(pipe, step, timestep, tensors):
        pipe.unet.conv_out.weight = torch.nn.Parameter(pipe.unet.conv_out.weight * -50)
        return tensors

    sd.same_graph(callback_on_step_end=edit)


def test_lora_from_loading_to_unloading(sd):
    plain = sd.output
    sd.do(lambda pipe: pipe.load_lora_weights(models.lora(1), adapter_name="a"))
    sd.other_graphs()
    with_a = sd.output
    sd.do(lambda pipe: pipe.set_adapters("a", 0.5))
    sd.same_graph()
    sd.do(
        lambda pipe: (
            pipe.load_lora_weights(models.lora(2), adapter_name="b"),
            pipe.set_adapters("b"),
        )
    )
    sd.same_graph()
    sd.do(lambda pipe: pipe.set_adapters("a"))
    sd.same_graph()
    assert torch.equal(sd.output, with_a)
    sd.do(lambda pipe: pipe.load_lora_weights(models.lora(3), adapter_name="a", hotswap=True))
    sd.same_graph()

    sd.do(lambda pipe: pipe.disable_lora())
    sd.other_graphs()
    assert torch.equal(sd.output, plain)
    sd.do(lambda pipe: (pipe.enable_lora(), pipe.fuse_lora()))
    sd.other_graphs()
    sd.do(lambda pipe: (pipe.unfuse_lora(), pipe.set_adapters("b")))
    sd.same_graph()
    sd.do(lambda pipe: pipe.unload_lora_weights())
    sd.same_graph(moved=not IS_OLDEST_DIFFUSERS)
    assert distance(sd.output, plain) < 1e-5

    sd.do(lambda pipe: pipe.load_lora_weights(models.lora(4), adapter_name="any other name"))
    sd.same_graph()
    sd.do(lambda pipe: (pipe.fuse_lora(lora_scale=0.5), pipe.unload_lora_weights()))
    sd.same_graph()


@pytest.mark.wide
def test_lora_scale_and_adapter_weights_are_run_time_inputs(sd):
    def load_two(pipe):
        for seed, name in enumerate("ab"):
            pipe.load_lora_weights(models.lora(seed), adapter_name=name)
        pipe.set_adapters(["a", "b"], [0.8, 0.3])

    sd.do(load_two)
    sd.other_graphs(cross_attention_kwargs={"scale": 0.7})
    sd.same_graph(cross_attention_kwargs={"scale": 0.2})
    sd.do(lambda pipe: pipe.set_adapters(["a", "b"], [0.1, 1.5]))
    sd.same_graph(cross_attention_kwargs={"scale": 0.2})
    # With a scale of 0, diffusers resets the adapters' weights: a side effect that must survive.
    sd.agree(cross_attention_kwargs={"scale": 0.0}, eager=True)
    sd.same_graph(cross_attention_kwargs={"scale": 0.2})


def set_padding(mode):
    def change(pipe):
        for module in pipe.unet.modules():
            if isinstance(module, torch.nn.Conv2d):
                module.padding_mode = mode

    return change


class Blunt(AttnProcessor):
    def __init__(self):
        self.settings = {"strength": 3}

    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs) * self.settings["strength"]


def patch_block(pipe):
    original = pipe.unet.up_blocks[0].forward
    pipe.unet.up_blocks[0].forward = lambda *args, **kwargs: original(*args, **kwargs).flip(-1)


@pytest.mark.parametrize(
    ("change", "undo"),
    [
        (set_padding("circular"), set_padding("zeros")),
        pytest.param(
            lambda p: p.enable_freeu(s1=0.5, s2=0.2, b1=1.5, b2=1.6),
            lambda p: p.disable_freeu(),
            marks=pytest.mark.wide,
        ),
        pytest.param(
            lambda pipe: pipe.unet.set_attn_processor(Blunt()),
            lambda pipe: pipe.unet.set_attn_processor(AttnProcessor2_0()),
            marks=pytest.mark.wide,
        ),
        (patch_block, lambda pipe: delattr(pipe.unet.up_blocks[0], "forward")),
    ],
    ids=["circular padding", "FreeU", "processor", "patched method"],
)
def test_a_change_gets_its_own_graph_and_undoing_it_brings_the_first_back(sd, change, undo):
    sd.do(change)
    sd.other_graphs()
    sd.do(undo)
    sd.same_graph()


def test_circular_padding_before_attaching(shared_cache):
    def make():
        pipe = models.stable_diffusion()
        set_padding("circular")(pipe)
        return pipe

    twins = Twins(make, models.picture, cache_dir=shared_cache)
    twins.output = models.picture(models.stable_diffusion())
    twins.other_graphs(2)


@pytest.mark.wide
def test_ip_adapter_and_its_scale(sd):
    torch.manual_seed(0)
    image = {"ip_adapter_image_embeds": [torch.randn(2, 1, models.WIDTH)]}
    sd.do(lambda pipe: pipe.load_ip_adapter(models.ip_adapter(), "", "", image_encoder_folder=None))
    sd.other_graphs(**image)
    sd.do(lambda pipe: pipe.set_ip_adapter_scale(0.3))
    sd.same_graph(**image)
    sd.do(lambda pipe: pipe.set_ip_adapter_scale(0.0))  # The processor branches on this one.
    sd.other_graphs(**image)
    sd.do(lambda pipe: pipe.unload_ip_adapter())
    sd.same_graph(moved=False)


def test_vae_slicing_and_tiling(shared_cache):
    def decode(vae, batch=1, width=8):
        torch.manual_seed(0)
        return vae.decode(torch.randn(batch, 4, 8, width)).sample

    twins = Twins(models.vae, decode, cache_dir=shared_cache)
    twins.other_graphs()
    twins.do(lambda vae: vae.enable_slicing())
    assert twins.agree(batch=3).compiled_calls == 3
    twins.do(lambda vae: (vae.enable_tiling(), setattr(vae, "tile_overlap_factor", 0)))
    twins.output = decode(models.vae(), width=16).detach()
    twins.same_graph(width=16)


def test_a_hook_on_the_component_itself_runs_around_the_graph(sd):
    sd.do(lambda pipe: pipe.unet.register_forward_hook(lambda module, args, out: (out[0] * 2,)))
    sd.same_graph()


@pytest.mark.wide
def test_guidance_off_and_a_longer_prompt(sd):
    sd.other_graphs(guidance_scale=1.0)
    long = torch.randn(1, 154, models.WIDTH)
    sd.other_graphs(prompt=None, prompt_embeds=long, guidance_scale=1.0)
    sd.same_graph()


def test_float_timesteps_share_the_int64_graph_and_are_not_truncated(sd):
    euler = diffusers.EulerDiscreteScheduler
    sd.do(lambda pipe: setattr(pipe, "scheduler", euler(timestep_spacing="linspace")))
    sd.same_graph(num_inference_steps=5)
    assert (sd.plain.scheduler.timesteps % 1).any()


def test_model_offload_added_after_attach_and_reinstalled_after_each_call(sd):
    sd.do(lambda pipe: pipe.enable_model_cpu_offload(device="cpu"))
    for seed in (1, 2, 3):
        sd.same_graph(seed=seed)
    assert hasattr(sd.target.unet, "_hf_hook")
    sd.cached.detach()
    assert torch.equal(models.picture(sd.target, seed=3), sd.output)


def test_model_offload_added_before_attach(sd, shared_cache):
    def make():
        pipe = models.stable_diffusion()
        pipe.enable_model_cpu_offload(device="cpu")
        return pipe

    twins = Twins(make, models.picture, cache_dir=shared_cache, on_miss="raise")
    assert [twins.agree(seed=seed).compiled_calls for seed in (1, 2, 3)] == [3, 3, 3]


CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda pipe: accelerate.cpu_offload(pipe.unet, CPU), "sequential offload"),
        (lambda pipe: pipe.unet.train(), "training mode"),
    ],
    ids=["sequential", "training"],
)
def test_runs_eagerly_with_the_reason(sd, change, reason, warnings_logged):
    sd.do(change)
    sd.agree(eager=True, seed=1)
    assert any("unet runs eagerly" in text and reason in text for text in warnings_logged())
