"""A plan sets a pipeline up as the hand-written script does, so both look for the same graphs."""

import gc
import importlib
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from diffusers import DiffusionPipeline, PipelineQuantizationConfig, hooks
from safetensors.torch import save_file

from support import models
from warmpipe import UsageError
from warmpipe.integrations.plan_terms import QUANTIZATIONS, STEP_CACHES
from warmpipe.plan import running
from warmpipe.plan.job import Technique
from warmpipe.plan.job_options import expand
from warmpipe.plan.loading import quantized_loading
from warmpipe.plan.loading.pipelines import load_pipeline
from warmpipe.plan.pipeline_calls import call_arguments

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    models.flux(double=2, single=2).save_pretrained(folder / "flux")
    models.stable_diffusion().save_pretrained(folder / "sd")
    embeddings = {k: v for k, v in models.embedded_prompt().items() if torch.is_tensor(v)}
    save_file(embeddings, folder / "text.safetensors")
    return folder


def load(folder, **options):
    absent = ("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2")
    options |= dict.fromkeys(absent if folder.name == "flux" else ())
    return DiffusionPipeline.from_pretrained(folder, **options)


def planned(saved, model="flux", **table):
    (job,) = expand({"model": str(saved / model), "device": "cpu", **table}, saved)
    return load_pipeline(job.source), job


def set_up(pipe):
    """Each module's class, hooks and weights."""

    def of(module):
        registry = getattr(module, "_diffusers_hook", None)
        weights = [(type(w), w.dtype, w.shape) for w in module.parameters(recurse=False)]
        hooked = [*registry.hooks] if registry else [], hasattr(module, "_hf_hook")
        return type(module), hooked, weights, getattr(module, "compute_dtype", None)

    modules = {k: v for k, v in pipe.components.items() if isinstance(v, torch.nn.Module)}
    return {
        path: of(m) for k, model in modules.items() for path, m in model.named_modules(prefix=k)
    }


def assert_alike(planned_pipe, script_pipe, saved, model="flux", dtype=torch.float32):
    plain = load(saved / model, dtype=dtype)
    assert set_up(planned_pipe) == set_up(script_pipe) != set_up(plain)
    arguments = models.embedded_prompt() if model == "flux" else {}
    arguments = {k: v.to(dtype) if torch.is_tensor(v) else v for k, v in arguments.items()}
    pictures = [
        models.picture(pipe, num_inference_steps=4, **arguments)
        for pipe in (planned_pipe, script_pipe)
    ]
    assert torch.equal(*pictures)


def torchao(owner, name, **options):
    return owner.TorchAoConfig(
        getattr(importlib.import_module("torchao.quantization"), name)(), **options
    )


@pytest.mark.parametrize(
    ("choice", "config"),
    [
        ("torchao-int8", lambda: torchao(diffusers, "Int8WeightOnlyConfig")),
        (
            "torchao-float8:modules_to_not_convert=[proj_out]",
            lambda: torchao(
                diffusers, "Float8WeightOnlyConfig", modules_to_not_convert=["proj_out"]
            ),
        ),
        (
            "torchao-int8-activations",
            lambda: torchao(diffusers, "Int8DynamicActivationInt8WeightConfig"),
        ),
        ("quanto-int8", lambda: diffusers.QuantoConfig("int8")),
    ],
)
def test_quantization(saved, choice, config):
    quantization = PipelineQuantizationConfig(quant_mapping={"transformer": config()})
    # In bfloat16, quanto's own kernel crashes on such narrow layers if the CPU has AVX-512.
    dtype = torch.float32 if "quanto" in choice else torch.bfloat16
    script = load(saved / "flux", quantization_config=quantization, dtype=dtype)
    pipe, _ = planned(saved, quantization=choice, dtype=str(dtype))
    assert_alike(pipe, script, saved, dtype=dtype)


def test_a_text_encoder_is_quantized_by_its_own_library(saved):
    configs = {"text_encoder": torchao(transformers, "Int8WeightOnlyConfig")}
    quantization = PipelineQuantizationConfig(quant_mapping=configs)
    script = load(saved / "sd", quantization_config=quantization)
    choice = {"name": "torchao-int8", "components": "text_encoder"}
    assert_alike(planned(saved, "sd", quantization=choice)[0], script, saved, "sd")


@pytest.mark.parametrize("cls", [diffusers.FluxTransformer2DModel, transformers.T5EncoderModel])
def test_every_scheme_has_a_config(cls):
    """diffusers loads some of them only where there is a GPU."""
    made = {n: quantized_loading._config(Technique(n), cls, torch.bfloat16) for n in QUANTIZATIONS}
    owner = diffusers if cls is diffusers.FluxTransformer2DModel else transformers
    assert (
        made["bitsandbytes-nf4"].to_dict()
        == owner.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        ).to_dict()
    )
    assert made["quanto-float8"].to_dict() == owner.QuantoConfig("float8").to_dict()


def test_a_gguf_file(saved):
    import gguf

    writer = gguf.GGUFWriter(saved / "flux.gguf", "flux")
    for name, weight in models.flux_transformer(2, 2).state_dict().items():
        fits = weight.dim() == 2 and weight.shape[1] % 32 == 0
        kind = gguf.GGMLQuantizationType["Q8_0" if fits else "F32"]
        writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    transformer = diffusers.FluxTransformer2DModel.from_single_file(
        str(saved / "flux.gguf"),
        quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=torch.bfloat16),
        config=str(saved / "flux/transformer"),
        dtype=torch.bfloat16,
    )
    script = load(saved / "flux", transformer=transformer, dtype=torch.bfloat16)
    pipe, _ = planned(saved, quantization="flux.gguf", dtype="bf16")
    assert_alike(pipe, script, saved, dtype=torch.bfloat16)


def test_casting_with_offload_to_disk(saved, tmp_path):
    script = load(saved / "flux")
    script.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    script.transformer.enable_group_offload(
        CPU, num_blocks_per_group=2, offload_to_disk_path=str(tmp_path)
    )
    pipe, _ = planned(saved, layerwise_casting=True, offload="disk:blocks=2")
    assert_alike(pipe, script, saved)

    hook = pipe.transformer._diffusers_hook.hooks["group_offloading"]
    folder = Path(hook.config.offload_to_disk_path)
    assert sorted(f.name for f in folder.iterdir()) == sorted(f.name for f in tmp_path.iterdir())
    del pipe, hook
    gc.collect()
    assert not folder.exists()


@pytest.mark.parametrize(
    ("choice", "enable"),
    [
        ("model", lambda pipe: pipe.enable_model_cpu_offload(device="cpu")),
        ("group", lambda pipe: pipe.unet.enable_group_offload(CPU, num_blocks_per_group=1)),
        (
            "group:components=all",
            lambda pipe: pipe.enable_group_offload(CPU, num_blocks_per_group=1),
        ),
    ],
)
def test_offload(saved, choice, enable):
    enable(script := load(saved / "sd"))
    assert_alike(planned(saved, "sd", offload=choice)[0], script, saved, "sd")


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("first-block", {"threshold": 10.0}),
        ("pyramid-attention", {"spatial_attention_block_skip_range": 2}),
        ("faster", {"is_guidance_distilled": True, "tensor_format": "BCHW"}),
        ("mag", {"mag_ratios": [1.0, 1.0, 1.0, 1.0], "num_inference_steps": 4}),
        ("taylorseer", {"disable_cache_before_step": 1, "taylor_factors_dtype": "float32"}),
    ],
)
def test_step_caches(saved, name, parameters):
    script = load(saved / "flux")
    given = {k: torch.float32 if v == "float32" else v for k, v in parameters.items()}
    if name in ("pyramid-attention", "faster"):
        given["current_timestep_callback"] = lambda: script.current_timestep
    script.transformer.enable_cache(getattr(hooks, STEP_CACHES[name])(**given))
    assert_alike(planned(saved, step_cache={"name": name, **parameters})[0], script, saved)


def test_a_factorys_pipeline_is_set_up_too():
    table = {"factory": "support.models:flux", "device": "cpu", "offload": "group"}
    (job,) = expand(table | {"layerwise_casting": "e5m2:skip_modules_pattern=norm"})
    script = models.flux()
    script.transformer.enable_layerwise_casting(torch.float8_e5m2, skip_modules_pattern=("norm",))
    script.transformer.enable_group_offload(CPU, num_blocks_per_group=1)
    assert set_up(load_pipeline(job.source)) == set_up(script) != set_up(models.flux())


def test_plans_know_all_of_diffusers_step_caches():
    code = diffusers.CacheMixin.enable_cache.__code__
    assert {name for name in code.co_names if name.endswith("Config")} == {*STEP_CACHES.values()}


def test_tensors_take_the_place_of_the_prompt(saved):
    table = {"tensors": "text.safetensors", "size": "16x16", "call": {"num_inference_steps": 1}}
    pipe, job = planned(saved, dtype="bf16", layerwise_casting="float8", **table)
    arguments = call_arguments(pipe, job)
    assert arguments["prompt"] is None
    expected = models.embedded_prompt()["prompt_embeds"].bfloat16()
    assert torch.equal(arguments["prompt_embeds"], expected)
    assert pipe(**arguments).images[0].size == (16, 16)


def test_other_tensors_leave_the_prompt_and_keep_whole_numbers(saved):
    given = {"latents": torch.ones(1, 4, 8, 8).half(), "timesteps": torch.tensor([9, 3])}
    given |= {f"ip_adapter_image_embeds.{n}": torch.full((2, 1, 8), n / 2) for n in range(2)}
    save_file(given, saved / "more.safetensors")
    arguments = call_arguments(*planned(saved, "sd", tensors="more.safetensors"))
    assert arguments["prompt"]
    assert (arguments["latents"].dtype, arguments["timesteps"].dtype) == (
        torch.float32,
        torch.int64,
    )
    assert [float(each.mean()) for each in arguments["ip_adapter_image_embeds"]] == [0, 0.5]


def test_components_are_those_that_are_looked_for(saved, tmp_path):
    table = {"model": str(saved / "sd"), "device": "cpu", "call": {"num_inference_steps": 1}}
    (outcome,) = running.check(expand(table | {"components": ["vae.decoder"]}), tmp_path)
    assert {str(problem).split()[4] for problem in outcome.problems} == {"vae.decoder"}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"step_cache": "first-block:treshold=1"}, "Did you mean 'threshold'"),
        ({"step_cache": {"name": "first-block", "threshold": "0,1"}}, "Write it like 0.05"),
        ({"step_cache": "mag"}, "mag_ratios` must be provided"),
        ({"step_cache": "faster:attention_weight_callback=f"}, "needs a factory"),
        ({"step_cache": "taylorseer:taylor_factors_dtype=big"}, "Name a dtype"),
        ({"step_cache": "first-block", "model": "sd"}, "UNet2DConditionModel has no enable_cache"),
        ({"quantization": "quanto-int8:components=transformers"}, "Did you mean 'transformer'"),
        ({"quantization": "bnb-nf4:bnb_4bit_double_quant=true"}, "'bnb_4bit_use_double_quant'"),
        ({"offload": "group:components=unet"}, "no component 'unet'. It has"),
        ({"tensors": "prompt_embed=text.safetensors:prompt_embeds"}, "mean 'prompt_embeds'"),
    ],
)
def test_a_mistake_is_named(saved, table, message):
    with pytest.raises(UsageError, match=message):
        call_arguments(*planned(saved, **table))
