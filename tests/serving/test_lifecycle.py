"""Copying, saving, sharing, patching, replacing and dropping what is attached."""

import copy
import functools
import gc
import inspect
import weakref

import diffusers
import pytest
import torch

import warmpipe
from support import models, scripts
from support.modules import inputs, net
from support.twins import Twins, distance

pytestmark = pytest.mark.compiles


@pytest.fixture
def tiny(shared_cache):
    twins = Twins(net, lambda module: module(*inputs()), cache_dir=shared_cache)
    twins.agree()
    return twins


def test_components_look_as_they_did_and_save_as_they_did(sd, tmp_path):
    for name in ("unet", "vae"):
        attached, plain = getattr(sd.target, name), getattr(sd.plain, name)
        assert type(attached) is type(plain)
        assert dict(attached.config) == dict(plain.config)
        assert list(attached.state_dict()) == list(plain.state_dict())
        assert inspect.signature(attached.forward) == inspect.signature(plain.forward)
    sd.target.save_pretrained(tmp_path)
    assert torch.equal(models.picture(type(sd.plain).from_pretrained(tmp_path)), sd.output)


def test_detach_leaves_every_attribute_as_it_was(shared_cache):
    def attributes():
        modules = (pipe, *pipe.unet.modules(), *pipe.vae.modules())
        return [{name: id(value) for name, value in vars(module).items()} for module in modules]

    pipe = models.stable_diffusion()
    expected = models.picture(pipe)
    before = attributes()[1:]
    with warmpipe.attach(pipe, cache_dir=shared_cache) as cached:
        models.picture(pipe)
    cached.detach()
    assert attributes()[1:] == before
    assert torch.equal(models.picture(pipe), expected)
    assert cached.stats.compiled_calls == 3
    with pytest.raises(warmpipe.UsageError, match="detached"):
        cached.warm("a cat")


def test_a_deep_copy_is_plain_and_uses_its_own_weights(sd, shared_cache):
    twin = copy.deepcopy(sd.target)
    twin.unet.load_state_dict(models.unet(1).state_dict())
    sd.plain.unet.load_state_dict(models.unet(1).state_dict())
    calls = sd.cached.stats.compiled_calls
    assert torch.equal(models.picture(twin), models.picture(sd.plain))
    assert sd.cached.stats.compiled_calls == calls
    cached = warmpipe.attach(twin, cache_dir=shared_cache, on_miss="raise")
    assert distance(models.picture(twin), models.picture(sd.plain)) < 1e-4
    assert cached.stats.compiled_calls == 3


def test_the_newest_attachment_serves_shared_components_until_it_is_detached(sd, shared_cache):
    other = diffusers.StableDiffusionPipeline.from_pipe(sd.target)
    with warmpipe.attach(other, cache_dir=shared_cache) as second:
        assert distance(models.picture(sd.target), sd.output) < 1e-4
        assert (sd.cached.stats.compiled_calls, second.stats.compiled_calls) == (3, 3)
    assert distance(models.picture(other), sd.output) < 1e-4
    assert (sd.cached.stats.compiled_calls, second.stats.compiled_calls) == (6, 3)


def test_a_replaced_component_is_served_and_the_old_one_let_go(sd, warnings_logged):
    old = sd.target.unet
    for name in ("unet", "vae"):
        sd.do(lambda pipe, name=name: setattr(pipe, name, getattr(models, name)(seed=1)))
        rise = sd.agree()
        assert (rise.compiled_calls, rise.compiles) == (3, 0)
    assert "forward" not in vars(old)
    sd.target.unet = torch.compile(sd.target.unet)
    assert "unet went through torch.compile" in warnings_logged()[-1]


def test_a_dropped_pipeline_frees_its_memory_while_the_handle_lives(shared_cache):
    pipe = models.stable_diffusion()
    cached = warmpipe.attach(pipe, cache_dir=shared_cache)
    models.picture(pipe)
    weights = [weakref.ref(model.conv_in.weight) for model in (pipe.unet, pipe.vae.decoder)]
    del pipe
    gc.collect()
    assert [weight() for weight in weights] == [None, None]
    assert cached.stats.compiled_calls == 3


def test_replaced_weights_are_freed_at_once(tiny):
    old = weakref.ref(tiny.target.conv.weight), weakref.ref(tiny.target.offset)
    tiny.target.conv.weight = torch.nn.Parameter(torch.ones(4, 3, 3, 3))
    tiny.target.offset = torch.ones(4, 1, 1)
    assert [tensor() for tensor in old] == [None, None]


def test_a_target_that_only_the_handle_holds_can_be_warmed(tiny, shared_cache):
    cached = warmpipe.attach(net(), cache_dir=shared_cache)
    gc.collect()
    for _ in range(2):
        cached.warm(*inputs())
        gc.collect()
    assert cached.stats.loads == 1


def test_forward_wrapped_deleted_replaced_and_restored(tiny):
    def wrap(module):
        inner = module.forward
        module.forward = functools.wraps(inner)(lambda *args: -inner(*args))

    tiny.do(wrap)
    tiny.same_graph()
    tiny.do(lambda module: delattr(module, "forward"))
    tiny.same_graph()
    saved = {module: module.forward for module in (tiny.plain, tiny.target)}
    tiny.do(lambda m: setattr(m, "forward", lambda sample, timestep: m.conv(sample).tanh()))
    tiny.other_graphs()
    tiny.do(lambda module: module.conv.bias.add_(1))  # The patch reaches it through its closure.
    tiny.same_graph()
    tiny.do(lambda module: setattr(module, "forward", saved[module]))
    tiny.same_graph()
    tiny.cached.detach()
    assert "forward" not in vars(tiny.target)


@pytest.mark.wide
def test_torch_compile_around_the_whole_call(sd):
    def denoise(sample, timestep, text):
        return sd.target.unet(sample * 2, timestep, text, return_dict=False)[0].cos()

    whole = torch.compile(denoise, backend="aot_eager")
    sample, timestep, text = models.unet_inputs()
    for _ in range(2):
        with torch.no_grad():
            expected = sd.plain.unet(sample * 2, timestep, text).sample.cos()
            assert distance(whole(sample, timestep, text), expected) < 1e-4
        sd.do(lambda pipe: pipe.unet.conv_out.bias.data.add_(1))
    assert (sd.cached.stats.compiled_calls, sd.cached.stats.eager_calls) == (3 + 2, 0)
    assert (
        distance(
            torch.compile(models.picture, backend="eager")(sd.target), models.picture(sd.plain)
        )
        < 1e-4
    )


def test_the_last_detach_leaves_the_class_of_pipelines_as_it_was(tmp_path):
    script = """
        import diffusers
        from support import models
        plain = diffusers.DiffusionPipeline.__setattr__
        pipes, found = [models.ddpm(), models.ddpm()], []
        for cached in [warmpipe.attach(pipe, cache_dir=sys.argv[1]) for pipe in pipes]:
            cached.detach()
            found.append(diffusers.DiffusionPipeline.__setattr__ is plain)
        report(found=found)
    """
    assert scripts.run(script, tmp_path)["found"] == [False, True]


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_normed_layers_weight_is_renewed_by_each_call(tmp_path):
    def make():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.utils.weight_norm(torch.nn.Conv2d(3, 2, 1))).eval()

    twins = Twins(make, lambda module: module(inputs()[0]), cache_dir=tmp_path)
    twins.agree()
    twins.do(lambda module: module[0].weight_g.data.mul_(2))
    twins.same_graph()
    torch.testing.assert_close(twins.target[0].weight, twins.plain[0].weight)
