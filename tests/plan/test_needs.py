"""A plan gives the graphs that the recorded calls asked for, or `build` names the call."""

import contextlib
import fnmatch
import functools
import logging
import random
import tomllib

import diffusers
import numpy
import peft
import pytest
import torch
from diffusers import callbacks
from diffusers.models import attention_processor, embeddings
from PIL import Image

import warmpipe
from support import models, scripts
from support.entries import make_entry
from support.recording import check, record, records_in
from support.versions import IS_OLDEST_DIFFUSERS
from warmpipe.graph.device import switches
from warmpipe.integrations.recording import patterns
from warmpipe.plan import replay
from warmpipe.plan.job_options import expand
from warmpipe.plan.loading.pipelines import load_pipeline
from warmpipe.serving.calls.component import ServedComponent
from warmpipe.serving.calls.needs import Asked
from warmpipe.serving.options import AttachOptions

WHITE = Image.new("RGB", (16, 16), "white")
LATENT = {"output_type": "latent"}
FLUX = {"name": "flux"}
EMBEDS = {"ip_adapter_image_embeds": [torch.ones(2, 1, models.WIDTH)], **LATENT}


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "warmpipe")


def euler(pipe):
    pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config)


def cast(pipe):
    pipe.transformer.enable_layerwise_casting(storage_dtype=torch.float8_e4m3fn)


def cache_and_offload(pipe):
    pipe.transformer.enable_group_offload(torch.device("cpu"), num_blocks_per_group=2)
    pipe.transformer.enable_cache(diffusers.hooks.FirstBlockCacheConfig(threshold=0.3))


def lora(pipe):
    pipe.load_lora_weights(models.lora(0), adapter_name="style")
    pipe.set_adapters("style", 0.7)


def two_loras(pipe):
    lora(pipe)
    partly = {name: weight for name, weight in models.lora(1, 4).items() if "attn1" in name}
    pipe.load_lora_weights(partly, adapter_name="detail")
    pipe.set_adapters(["detail", "style"], [0.5, 0.0])


def one_of_two_loras(pipe):
    two_loras(pipe)
    pipe.set_adapters("detail")


def hot_swapped(pipe):
    pipe.enable_lora_hotswap(target_rank=8)
    pipe.load_lora_weights(models.lora(0), adapter_name="style")
    if not IS_OLDEST_DIFFUSERS:  # Its peft undoes the padding, unless the model is attached.
        pipe.load_lora_weights(models.lora(1, 4), adapter_name="style", hotswap=True)


def converted_lora(pipe):
    lora(pipe)
    pipe.unet.to(memory_format=torch.channels_last)


def fused_lora(pipe):
    lora(pipe)
    pipe.fuse_lora()


def disabled_lora(pipe):
    lora(pipe)
    pipe.disable_lora()


def dora(pipe):
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["to_q"], use_dora=True)
    pipe.transformer.add_adapter(config)
    pipe.transformer.eval()


def ip_adapter(pipe):
    pipe.load_ip_adapter(models.ip_adapter(), "", "", image_encoder_folder=None)
    pipe.set_ip_adapter_scale(0.4242)


def flux_ip_adapter(pipe):
    model = pipe.transformer
    inner, text = model.inner_dim, model.config.joint_attention_dim
    layers = {f"0.to_{part}_ip.weight": torch.ones(inner, text) for part in "kv"}
    layers |= {f"0.to_{part}_ip.bias": torch.ones(inner) for part in "kv"}
    projection = {"proj.weight": torch.ones(4 * text, 8), "proj.bias": torch.ones(4 * text)}
    projection |= {"norm.weight": torch.ones(text), "norm.bias": torch.ones(text)}
    model._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": layers}])
    pipe.prepare_ip_adapter_image_embeds = lambda *_: [torch.ones(1, 1, 8)]


def other_vae(pipe):
    pipe.vae = models.vae(1, layers_per_block=2)


def with_controlnets(count):
    nets = [models.controlnet(seed) for seed in range(count)]
    cls = diffusers.StableDiffusionControlNetPipeline
    return {"cls": cls, "unet": models.deep_unet(), "controlnet": nets if count > 1 else nets[0]}


def halve(pipe, step, timestep, tensors):
    """A callback of the user's own, which turns guidance off."""
    pipe._guidance_scale = 0.0
    return {"prompt_embeds": tensors["prompt_embeds"][-1:]}


class OwnPipeline(diffusers.StableDiffusionPipeline):
    def __call__(self, style="plain", sharp=False, **arguments):
        return super().__call__(**arguments, height=8, width=24)


def case(change=None, arguments=None, loading=None, *, graphs, **options):
    return loading or {}, change, arguments or {}, options, graphs


IMG2IMG = {"cls": diffusers.StableDiffusionImg2ImgPipeline}
CUT_OFF = callbacks.SDCFGCutoffCallback(cutoff_step_ratio=0.4)
IP_CUT_OFF = callbacks.IPAdapterScaleCutoffCallback(cutoff_step_ratio=0.4)
OWN_CUT_OFF = {
    "callback_on_step_end": halve,
    "callback_on_step_end_tensor_inputs": ["prompt_embeds"],
}
TEXT = models.embedded_prompt()
VIDEO = {"height": 16, "width": 16, "num_frames": 5, "guidance_scale": 1.0}
VIDEO |= {"prompt": None, "prompt_embeds": TEXT["prompt_embeds"]}
CASES = {
    "batch": case(
        None, {"prompt": ["a"] * 2, "num_images_per_prompt": 2, "width": 24, "height": 8}, graphs=2
    ),
    "all": case(euler, {"guidance_scale": 0.0, **LATENT}, graphs=2, components="all"),
    "bfloat16": case(
        None, {"guidance_scale": 0.7}, {"dtype": torch.bfloat16}, graphs=2, channels_last=True
    ),
    "img2img": case(
        None, {"image": Image.new("RGB", (24, 16)), "strength": 0.6}, IMG2IMG, graphs=3
    ),
    "pictures": case(None, {"image": [WHITE] * 2, "prompt": ["a", "b"]}, IMG2IMG, graphs=3),
    "casting": case(cast, TEXT, FLUX, graphs=None, dynamic={"batch": (1, 4)}),
    "step cache": case(cache_and_offload, TEXT, FLUX, graphs=None),
    "regional": case(None, TEXT, FLUX, graphs=None, regional=True),
    "cut-off": case(None, {"callback_on_step_end": CUT_OFF, **LATENT}, graphs=2),
    "own callback": case(None, OWN_CUT_OFF | LATENT, graphs=2),
    "own class": case(None, {"sharp": True, **LATENT}, {"cls": OwnPipeline}, graphs=2),
    "lora": case(lora, {"cross_attention_kwargs": {"scale": 0.4242}, **LATENT}, graphs=1),
    "two loras": case(two_loras, LATENT, graphs=1),
    "one of two loras": case(one_of_two_loras, LATENT, graphs=1),
    "hot swap": case(hot_swapped, LATENT, graphs=1),
    "converted lora": case(converted_lora, LATENT, graphs=1),
    "lora, converted by attach": case(lora, LATENT, graphs=1, channels_last=True),
    "chunking": case(
        lambda pipe: pipe.transformer.enable_forward_chunking(),
        TEXT | LATENT,
        {"name": "sd3"},
        graphs=1,
    ),
    "pag": case(
        None,
        LATENT,
        {"cls": diffusers.StableDiffusionPAGPipeline, "pag_applied_layers": "down"},
        graphs=1,
    ),
    "cast whole": case(
        lambda pipe: pipe.to(torch.bfloat16), VIDEO | LATENT, {"name": "wan"}, graphs=1
    ),
    "fused lora": case(fused_lora, LATENT, graphs=1),
    "disabled lora": case(disabled_lora, LATENT, graphs=1),
    "dora": case(dora, TEXT | LATENT, FLUX, graphs=1),
    "ip-adapter": case(ip_adapter, EMBEDS, graphs=1),
    "its cut-off": case(ip_adapter, {"callback_on_step_end": IP_CUT_OFF, **EMBEDS}, graphs=2),
    "flux ip-adapter": case(
        flux_ip_adapter,
        TEXT | LATENT | {"ip_adapter_image": WHITE},
        FLUX,
        graphs=None,
    ),
    "controlnet": case(None, {"image": WHITE, **LATENT}, with_controlnets(1), graphs=2),
    "controlnets": case(None, {"image": [WHITE] * 2, **LATENT}, with_controlnets(2), graphs=None),
    "other vae": case(other_vae, graphs=2),
    "vae's dtype": case(lambda pipe: pipe.vae.float(), LATENT, {"dtype": torch.bfloat16}, graphs=1),
    "config": case(lambda pipe: pipe.vae.register_to_config(force_upcast=False), graphs=2),
    "its attribute": case(lambda pipe: setattr(pipe.vae.config, "force_upcast", False), graphs=2),
    "slicing": case(lambda pipe: pipe.vae.enable_slicing(), {"num_images_per_prompt": 2}, graphs=2),
    "tiling": case(lambda pipe: pipe.vae.enable_tiling(), {"width": 24, "height": 24}, graphs=None),
    "freeu": case(lambda pipe: pipe.enable_freeu(0.9, 0.2, 1.2, 1.4), LATENT, graphs=1),
    "fused": case(lambda pipe: pipe.fuse_qkv_projections(), graphs=2),
    "sliced attention": case(lambda pipe: pipe.enable_attention_slicing(), LATENT, graphs=1),
    "processor": case(lambda pipe: pipe.unet.set_default_attn_processor(), LATENT, graphs=1),
    "channels last": case(
        lambda pipe: pipe.unet.to(memory_format=torch.channels_last), LATENT, graphs=1
    ),
    "back end": case(
        lambda pipe: pipe.transformer.set_attention_backend("_native_math"),
        TEXT | LATENT,
        FLUX,
        graphs=1,
    ),
    "sdxl": case(None, None, {"name": "sdxl", "dtype": torch.float16}, graphs=2),
    "video": case(None, VIDEO, {"name": "wan"}, graphs=None),
}


@pytest.mark.parametrize(
    ("loading", "change", "arguments", "options", "graphs"), CASES.values(), ids=CASES
)
def test_an_ordinary_call_is_planned(loading, change, arguments, options, graphs, load, tmp_path):
    """`graphs` is how many the traffic needs. The plan builds no others."""
    pipe = load(**loading)
    with diffusers.attention_backend("native"):  # A model may set it for the whole process.
        if change:
            change(pipe)
        call = functools.partial(models.picture, pipe, **{"num_inference_steps": 3} | arguments)
        text = record(pipe, tmp_path / "cache", call, **options)
    (table,) = tomllib.loads(text)["build"]
    assert table["needs"] and "4242" not in text
    with diffusers.attention_backend("native"):
        missing, problems = check(text, tmp_path)
    assert problems == []
    assert missing == (graphs or missing) > 0


@contextlib.contextmanager
def lower_precision():
    before = switches.read("cpu")
    torch.set_float32_matmul_precision("high")
    yield
    switches.set_for_process(before, "cpu")


@pytest.mark.parametrize(
    "switched",
    [
        functools.partial(torch.autocast, "cpu"),
        lower_precision,
        functools.partial(diffusers.attention_backend, "_native_math"),
        functools.partial(torch.nn.attention.sdpa_kernel, torch.nn.attention.SDPBackend.MATH),
    ],
)
def test_a_switch_is_planned_and_put_back(switched, load, tmp_path):
    pipe = load()
    with switched():
        text = record(pipe, tmp_path / "cache", lambda: models.picture(pipe, **LATENT))
    assert "[build.switches]" in text
    assert check(text, tmp_path) == (1, [])
    assert switches.read("cpu") == {}
    assert "would not be served" in check(text.partition("[build.switches]")[0], tmp_path)[1][0]


def test_a_pipeline_that_is_made_of_anothers_components(load, tmp_path):
    options = {"requires_safety_checker": False, **load().components}
    pipe = diffusers.StableDiffusionImg2ImgPipeline(**options)
    text = record(pipe, tmp_path / "cache", lambda: models.picture(pipe, image=WHITE))
    assert check(text, tmp_path) == (3, [])


@pytest.mark.skipif(IS_OLDEST_DIFFUSERS, reason="it upcasts only a part of the VAE")
def test_an_ip_adapters_image_needs_no_encoder(load, tmp_path, monkeypatch):
    """The builder's pipeline can't make the call, so the VAE is cast for it as SDXL would."""
    pipe = load("sdxl", dtype=torch.float16)
    ip_adapter(pipe)
    embeds = [torch.ones(2, 1, models.WIDTH).half()]
    monkeypatch.setattr(pipe, "prepare_ip_adapter_image_embeds", lambda *_: embeds)
    text = record(pipe, tmp_path / "cache", lambda: models.picture(pipe, ip_adapter_image=WHITE))
    assert check(text, tmp_path) == (2, [])


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: embeddings.IPAdapterFullImageProjection(12, models.WIDTH), (2, 1, 3, 12)),
        (
            lambda: embeddings.IPAdapterPlusImageProjection(
                12, models.WIDTH, 24, heads=2, num_queries=3
            ),
            (2, 1, 5, 12),
        ),
    ],
)
def test_further_kinds_of_ip_adapter(make, shape, load, tmp_path):
    ip_adapter(pipe := load())
    pipe.unet.encoder_hid_proj = embeddings.MultiIPAdapterImageProjection([make()])
    embeds = {"ip_adapter_image_embeds": [torch.ones(shape)], **LATENT}
    text = record(pipe, tmp_path / "cache", lambda: models.picture(pipe, **embeds))
    assert check(text, tmp_path) == (1, [])


def test_a_lora_that_is_loaded_after_attach_has_converted_the_rest(load, tmp_path):
    pipe = load()
    text = record(
        pipe, tmp_path / "cache", lambda: [lora(pipe), models.picture(pipe)], channels_last=True
    )
    assert check(text, tmp_path) == (2, [])


def test_a_shared_component_is_planned_as_the_attachment_that_serves_it(load, tmp_path):
    other = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipe := load())

    def call():
        options = {"on_miss": "eager", "mode": "max-autotune-no-cudagraphs"}
        with warmpipe.attach(other, cache_dir=tmp_path / "cache", **options):
            models.picture(pipe, **LATENT)

    text = record(pipe, tmp_path / "cache", call)
    assert check(text, tmp_path) == (1, [])
    assert "would not be served" in check(text.replace("\nmode =", "\n# mode ="), tmp_path)[1][0]


@pytest.mark.parametrize(
    ("change", "revision", "weights", "is_served"),
    [
        (None, None, True, True),
        (None, None, False, False),
        (lora, None, True, False),
        (lora, "v2", False, True),
    ],
)
def test_a_program_that_shares_no_revisions_needs_its_own(
    change, revision, weights, is_served, load, tmp_path
):
    pipe, options = load(), {"share_revisions": False, "revision": revision}
    if change:
        change(pipe)
    text = record(pipe, tmp_path / "cache", lambda: models.picture(pipe, **LATENT), **options)
    problems = check(text, tmp_path, weights=weights)[1]
    assert ["share_revisions=False" in each for each in problems] == ([] if is_served else [True])


def test_components_in_other_places_than_the_index_says(tmp_path):
    models.stable_diffusion().save_pretrained(home := tmp_path / "sd")
    models.controlnet().save_pretrained(home / "controlnet")
    models.stable_diffusion(unet=models.deep_unet()).save_pretrained(tmp_path / "other/sd")
    parts = {
        "controlnet": diffusers.ControlNetModel.from_pretrained(home, subfolder="controlnet"),
        "unet": diffusers.UNet2DConditionModel.from_pretrained(tmp_path / "other/sd/unet"),
        **dict.fromkeys(("safety_checker", "feature_extractor")),
    }
    pipe = diffusers.StableDiffusionControlNetPipeline.from_pretrained(home, **parts)
    text = record(pipe, tmp_path / "cache", lambda: models.picture(pipe, image=WHITE, **LATENT))
    assert check(text, tmp_path) == (2, [])


def test_a_scale_from_numpy_is_not_recorded(load, tmp_path):
    ip_adapter(pipe := load())
    pipe.set_ip_adapter_scale(numpy.float64(0.4242))
    text = record(pipe, tmp_path / "cache", lambda: models.picture(pipe, **EMBEDS))
    assert "[[build]]" in text and "4242" not in text


def circular(pipe):
    pipe.unet.conv_in.padding_mode = "circular"


@pytest.mark.parametrize(
    "mending",
    ["setup = ['unet.conv_in.padding_mode = \"circular\"']", f'prepare = "{__name__}:circular"'],
)
def test_a_change_that_the_record_lacks_fails_the_build_until_it_is_added(mending, load, tmp_path):
    circular(pipe := load())
    text = record(pipe, tmp_path / "cache", lambda: models.picture(pipe))
    (problem,) = check(text, tmp_path)[1]
    assert problem.startswith("the recorded call unet(float32[2, 4, 8, 8], int64[()], ")
    assert "the program's unet is not the one" in problem
    assert check(text.replace("[[build]]", f"[[build]]\n{mending}"), tmp_path) == (2, [])


def test_a_call_that_fails_on_the_builder_meets_no_need(load, tmp_path, monkeypatch):
    pipe = load()
    text = record(pipe, tmp_path / "cache", lambda: models.picture(pipe, **LATENT))
    monkeypatch.setattr(ServedComponent, "_run_eagerly", lambda *_: 1 / 0)
    (problem,) = check(text, tmp_path)[1]
    assert "would not be served: making that call with made-up values failed" in problem


def test_an_argument_without_a_shape_does_not_fail_the_call():
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    with (asked := Asked()).calling(
        "net", AttachOptions(), torch.nn.Identity.forward, (nested,), {}
    ):
        asked.refuse(warmpipe.CompileError("it is not a dense tensor"))
    assert asked.refusals == {"net": "it is not a dense tensor"}


def test_needs_of_other_versions_only_warn(load, tmp_path, caplog):
    circular(pipe := load())
    text = record(pipe, tmp_path / "cache", lambda: models.picture(pipe, **LATENT))
    caplog.set_level(logging.WARNING, "warmpipe")
    assert check(text.replace(diffusers.__version__, "0.1.0"), tmp_path) == (1, [])
    assert "can't check the recorded call unet(" in caplog.text
    assert "diffusers 0.1.0" in caplog.text


def test_a_table_may_get_more_sizes_and_dtypes(load, tmp_path):
    pipe = load()
    text = record(pipe, tmp_path / "cache", lambda: models.picture(pipe, **LATENT))
    more = 'dtype = ["bfloat16", "float32"]\nsize = ["16x16", "8x8"]'
    assert check(text.replace('dtype = "float32"', more), tmp_path)[1] == []


class Sharper(attention_processor.AttnProcessor2_0):
    pass


def watch(module, arguments, output):
    return output


def own_processor(pipe):
    pipe.unet.set_attn_processor(Sharper())


def own_hook(pipe):
    pipe.unet.conv_in.register_forward_hook(watch)


def test_the_users_own_class_is_named_with_advice_that_works(load, tmp_path):
    own_processor(pipe := load())
    text = record(pipe, tmp_path / "cache", lambda: models.picture(pipe, **LATENT))
    assert "build" not in tomllib.loads(text)
    assert "# - its unet has code that is not diffusers' own: Sharper\n" in text
    start, _, table = text.partition("# [[build]]\n")
    table = "".join(line.removeprefix("# ") for line in table.splitlines(keepends=True))
    mended = f'{start}[[build]]\nprepare = "{__name__}:own_processor"\n{table}'
    assert check(mended, tmp_path) == (1, [])


def test_a_hook_is_named_with_advice_that_works(load, tmp_path):
    own_hook(pipe := load())
    text = record(pipe, tmp_path / "cache", lambda: models.picture(pipe, **LATENT))
    (problem,) = check(text, tmp_path)[1]
    assert "(there, conv_in has a forward hook" in problem
    mended = text.replace("[[build]]", f'[[build]]\nprepare = "{__name__}:own_hook"')
    missing, problems = check(mended, tmp_path)
    assert missing > 1 and problems == []


def test_a_call_that_no_graph_can_serve_is_named(load, tmp_path):
    (pipe := load()).unet.train()
    record(pipe, tmp_path / "cache", lambda: models.picture(pipe))
    (found,) = records_in(tmp_path / "cache")
    assert found.obstacles == [
        "no graph can serve its unet: the module is in training mode. Call .eval() on it"
    ]


def test_a_graph_for_only_one_scale_is_no_answer_to_a_record():
    def require(condition, value):
        key = make_entry(conditions=[condition])[0].key
        replay.require_any_scale([key], {"gain": value})

    require(["!=", "gain", 1.0], 0.61)
    require(["==", "gain", 0.7], 0.7)
    with pytest.raises(warmpipe.WarmpipeError, match=r"one value of gain.*that value for 0.61"):
        require(["==", ["*", "gain", 2], 1.22], 0.61)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("unet.save_pretrained('x')", "A step may call add_lora"),
        ("unet.__class__ = 1", "Write each step like"),
        ("vae.use_tiling = __import__('os').abort()", "Write its values as in Python"),
        ("vae.use_tiling = " + "[" * 5000, "Write its values as in Python"),
        ("vae.use_tiling = " + "-" * 30000 + "1", "Write its values as in Python"),
        ("vae.use_tiling = \N{LEFT DOUBLE QUOTATION MARK}on", "Write its values as in Python"),
        ("vae = 1", "Give a component as its class"),
        ("vae = DiffusionPipeline()", "diffusers has no model"),
        ("vae.use_tilling = True", "Did you mean 'use_tiling'"),
        ("vea.enable_tiling()", "has no component 'vea'"),
        ("unet.*.attn1.processor = deprecate()", "no processor or projection"),
        ("unet.add_lora(['*.to_x'], r=2)", "no submodule matches"),
        ("unet.add_lora(['*.to_q'], megatron_core='os')", "no option 'megatron_core'"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_step_is_refused(step, message, saved):
    with pytest.raises(warmpipe.UsageError, match=message):
        (job,) = expand({"model": str(saved("stable_diffusion")), "setup": [step]})
        load_pipeline(job.source, weights=False)


def test_a_step_may_take_a_components_config_from_a_folder(saved, tmp_path):
    models.controlnet().save_pretrained(tmp_path)
    (tmp_path / "diffusion_pytorch_model.safetensors").unlink()
    table = {
        "model": str(saved("stable_diffusion")),
        "pipeline": "StableDiffusionControlNetPipeline",
    }
    (job,) = expand(table | {"setup": f"controlnet = ControlNetModel({str(tmp_path)!r})"})
    made, real = load_pipeline(job.source).controlnet, models.controlnet()
    assert [each.shape for each in made.parameters()] == [each.shape for each in real.parameters()]


@pytest.mark.parametrize("seed", range(20))
def test_patterns_match_exactly_the_chosen_submodules(seed):
    rng, paths = random.Random(seed), [path for path, _ in models.deep_unet().named_modules()][1:]
    kind = rng.choice(["to_q", "attn2", "up_blocks", ""])
    chosen = [path for path in paths if kind in path and rng.random() < rng.choice([0.5, 1])]
    found = patterns.covering(chosen, paths)
    assert {path for pattern in found for path in fnmatch.filter(paths, pattern)} == {*chosen}
    assert patterns.covering([path for path in paths if path.endswith(".to_q")], paths) == [
        "*.to_q"
    ]


@pytest.mark.compiles
@pytest.mark.wide
@pytest.mark.parametrize("sides", [(64, 128, 192), (16, 24, 40)])
def test_many_sizes_are_served_by_a_dynamic_graph(sides, load, tmp_path):
    pipe, cache = load(), tmp_path / "cache"
    sizes = [{"width": width, "height": height} for width in sides for height in sides[:2]]

    def traffic():
        return [models.picture(pipe, **size, **LATENT) for size in sizes]

    record(pipe, cache, traffic)
    (tmp_path / "plan.toml").write_text(
        text := scripts.cachectl("plan", "--cache-dir", cache).stdout
    )
    (table,) = tomllib.loads(text)["build"]
    ranges = {"width": [64, 192, 64], "height": [64, 128, 64]}
    assert table["dynamic"] == (ranges if sides[0] == 64 else True)
    built = scripts.cachectl("build", "--plan", tmp_path / "plan.toml", "--cache-dir", cache)
    assert "1 graph ready" in built.stderr
    plain = traffic()
    with warmpipe.attach(pipe, cache_dir=cache, on_miss="raise") as cached:
        torch.testing.assert_close(traffic(), plain, atol=1e-3, rtol=1e-3)
    assert cached.stats.compiled_calls == 2 * len(sizes)
