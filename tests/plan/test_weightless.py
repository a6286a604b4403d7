"""`--no-weights` makes a model from its configs, and gives it the keys of the real one."""

import functools
import json
import os
import shutil

import diffusers
import pytest
import torch
import transformers

from support import models
from support.modules import inputs
from support.twins import Twins
from warmpipe import UsageError
from warmpipe.graph.fingerprint.fingerprint import Fingerprint
from warmpipe.integrations.components import members
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.integrations.hooks import own_forward
from warmpipe.plan import running
from warmpipe.plan.job_options import expand
from warmpipe.plan.loading.pipelines import load_pipeline

FLUX = {"size": "16x16", "shapes": {"prompt_embeds": "1x5x8", "pooled_prompt_embeds": "1x8"}}


def wan():
    """Its transformer and its text encoder each keep some layers in float32."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 8, "text_dim": 8}
    channels = {"in_channels": 4, "out_channels": 4, "freq_dim": 8, "rope_max_seq_len": 8}
    text = transformers.UMT5Config(vocab_size=54, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    return diffusers.WanPipeline(
        tokenizer=models.stable_diffusion().tokenizer,
        text_encoder=transformers.UMT5EncoderModel(text),
        transformer=diffusers.WanTransformer3DModel(num_layers=1, **sizes, **channels),
        vae=models.wan_vae(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


def load(folder, *, weights, **table):
    (job,) = expand({"model": str(folder), "device": "cpu", **table})
    return load_pipeline(job.source, weights=weights)


def remove_weights(folder):
    removed = [*map(os.remove, folder.rglob("*.safetensors"))]
    assert removed


def structures(pipe):
    described = {n: Fingerprint(m, own_forward(m), CONVENTIONS) for n, m in members(pipe).items()}
    return {name: (each.key, json.loads(each.structure)) for name, each in described.items()}


@pytest.mark.parametrize(
    "make", [models.sdxl, wan, pytest.param(models.sd3, marks=pytest.mark.wide)]
)
def test_the_keys_are_those_of_the_real_model(make, tmp_path):
    make().to(torch.float32).save_pretrained(tmp_path)
    tables = [{}, {"dtype": "fp32"}, {"dtype": "fp16"}, {"dtype": "bf16"}]
    tables.append({"dtype": "bf16", "layerwise_casting": "float8"})
    real = [structures(load(tmp_path, weights=True, **table)) for table in tables]
    assert real[1] != real[2] != real[3] != real[4]
    remove_weights(tmp_path)
    for table, expected in zip(tables, real, strict=True):
        made = structures(load(tmp_path, weights=False, **table))
        assert made.keys() == expected.keys()
        for name, (key, facts) in expected.items():
            assert made[name][1] == facts, (name, table)
            assert made[name][0] == key


def test_the_weights_differ_and_share_their_memory(tmp_path):
    models.flux(double=6, single=6).save_pretrained(tmp_path)
    remove_weights(tmp_path)
    state = torch.get_rng_state()
    weights = [*load(tmp_path, weights=False).transformer.parameters()]
    assert torch.equal(torch.get_rng_state(), state)
    assert len({tuple(weight.flatten()[:4].tolist()) for weight in weights}) == len(weights)
    assert all(weight.any() and weight.storage_offset() == 0 for weight in weights)
    words = {
        address
        for weight in weights
        for address in range(weight.data_ptr(), weight.data_ptr() + weight.nbytes, 4)
    }
    assert len(words) < sum(weight.numel() for weight in weights) / 3


def test_no_weight_file_is_asked_of_the_hub(ddpm_name, monkeypatch):
    import huggingface_hub

    asked, download = [], huggingface_hub.snapshot_download

    def spied(name, **options):
        asked.append(options["allow_patterns"])
        return download(name, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", spied)
    made, real = (load(ddpm_name, weights=weights) for weights in (False, True))
    files = ["unet/config.json", "a.safetensors", "a.bin", "a.ckpt", "a.gguf", "a.onnx", "a.pt"]
    assert [*huggingface_hub.utils.filter_repo_objects(files, allow_patterns=asked[0])] == files[:1]
    assert structures(made) == structures(real)
    assert made.unet.config._name_or_path == str(real.unet.config._name_or_path)
    with torch.no_grad():
        assert 0.01 < made.unet(*inputs(size=32)).sample.std() < 100


@pytest.mark.parametrize(
    ("table", "name"),
    [
        ({"factory": "support.models:ddpm"}, "the factory support.models:ddpm"),
        ({"model": "a/b", "quantization": "torchao-int8"}, "the quantization torchao-int8"),
        ({"model": "a/b", "offload": "disk"}, "offload to disk"),
    ],
)
def test_a_set_up_that_needs_weights_is_refused_by_name(table, name):
    with pytest.raises(UsageError, match=f"^{name} needs the real weights"):
        load_pipeline(expand(table)[0].source, weights=False)


@pytest.mark.parametrize("name", ["unet", "text_encoder"])
def test_a_model_that_is_saved_quantized_is_refused_by_name(name, tmp_path):
    models.stable_diffusion().save_pretrained(tmp_path)
    config = tmp_path / name / "config.json"
    quantized = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    config.write_text(json.dumps(json.loads(config.read_text()) | quantized))
    with pytest.raises(UsageError, match=f"^{name}, which is saved quantized, needs the real"):
        load(tmp_path, weights=False)


@pytest.mark.wide
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("make", "table", "arguments"),
    [
        (models.sdxl, {"dtype": "fp16"}, {}),
        (models.flux, FLUX, models.embedded_prompt()),
    ],
)
def test_graphs_built_without_weights_serve_the_real_model(make, table, arguments, tmp_path):
    make().save_pretrained(real := tmp_path / "real")
    remove_weights(configs := shutil.copytree(real, tmp_path / "configs"))
    jobs = expand({"model": str(configs), "device": "cpu", **table})
    (outcome,) = running.build(jobs, cache := tmp_path / "cache", retry=False, weights=False)
    assert (outcome.problems, len(outcome.compiled)) == ([], 2)
    assert running.check(jobs, cache, weights=False)[0].problems == []
    loaded = functools.partial(load, real, weights=True, **table)
    twins = Twins(loaded, models.picture, tolerance=0.01, cache_dir=cache, on_miss="raise")
    rise = twins.agree(**arguments)
    assert (rise.loads, rise.checks) == (2, 2)
