"""A small Anima pipeline. diffusers has that family only as a modular pipeline."""

import diffusers
import torch
import transformers

from support import models

CALL = {"prompt": "a cat", "height": 16, "width": 16, "num_inference_steps": 2}


def transformer(seed=0):
    return models.seeded(
        diffusers.CosmosTransformer3DModel,
        seed,
        in_channels=4,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=12,
        num_layers=1,
        text_embed_dim=8,
        adaln_lora_dim=4,
        max_size=[1, 16, 16],  # Lists, as in a config that is read from a file.
        patch_size=[1, 2, 2],
        rope_scale=[2.0, 1.0, 1.0],
        concat_padding_mask=False,  # That needs torchvision.
        extra_pos_embed_type=None,
    )


def anima():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    text = transformers.Qwen3Config(vocab_size=54, **sizes, **heads)
    widths = {"source_dim": 8, "target_dim": 8, "model_dim": 8, "num_attention_heads": 2}
    lengths = {"num_layers": 1, "target_vocab_size": 54, "min_sequence_length": 16}
    levels = {"dim_mult": [1, 1], "temperal_downsample": [False], "num_res_blocks": 1}
    scaling = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    pipe = diffusers.AnimaAutoBlocks().init_pipeline()
    pipe.update_components(
        transformer=transformer(),
        vae=models.seeded(diffusers.AutoencoderKLQwenImage, 0, 4, 4, **levels, **scaling),
        text_encoder=models.seeded(transformers.Qwen3Model, 0, text),
        text_conditioner=models.seeded(diffusers.AnimaTextConditioner, 0, **widths, **lengths),
        tokenizer=models.tokenizer(),
        t5_tokenizer=models.tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    return pipe


def load(folder):
    pipe = diffusers.ModularPipeline.from_pretrained(str(folder))
    pipe.load_components()
    return pipe


def picture(pipe, **arguments):
    generator = torch.Generator().manual_seed(0)
    return pipe(**CALL | arguments, generator=generator, output_type="pt", output="images")
